"""verl's on-policy distillation as a recipe's teachers and divergence."""

from rlctl.convert import common
from rlctl.convert.draft import Draft
from rlctl.convert.flags import Flags
from rlctl.convert.verl import engines
from rlctl.convert.verl.algorithm import KL_ESTIMATORS, clip_range
from rlctl.convert.verl.rest import ACTOR, ROLLOUT

_ON = "distillation.enabled"
_LOSS = "distillation.distillation_loss"
_TEACHERS = "distillation.teacher_models"
_NO_LIMIT = 1e30


def convert(flags: Flags, draft: Draft) -> None:
    if not flags.switch(_ON, False):
        flags.skip("distillation is not enabled", "distillation.*")
        return
    rewarded = flags.switch(flag := f"{_LOSS}.use_task_rewards", True)
    if draft.get("algorithm.type") == "ppo":
        flags.refuse("algorithm.adv_estimator", "rlctl distils with no critic. Use grpo")
        flags.read.update(flags.matching("distillation.*"))
        return
    draft.set("algorithm.type", "distill", _ON)
    draft.set("algorithm.task_rewards", rewarded, flag)
    if rewarded:
        draft.set(
            "algorithm.distill_coef", flags.number(flag := f"{_LOSS}.distillation_loss_coef", 1.0), flag
        )
    else:  # verl then drops the whole of the actor's loss
        idle = "estimator", "kl_coef", "kl_estimator", "kl_in", "entropy_coef"
        why = "with no task rewards, verl does not read it"
        flags.skip(
            why, f"{_LOSS}.distillation_loss_coef", *draft.remove(*(f"algorithm.{key}" for key in idle))
        )
    _divergence(flags, draft)
    _teachers(flags, draft)


def _divergence(flags: Flags, draft: Draft) -> None:
    kind = flags.choice(flag := f"{_LOSS}.loss_mode", "k3", KL_ESTIMATORS | {"forward_kl_topk": "top_k_kl"})
    draft.set("algorithm.divergence", kind, flag)
    limit = flags.number(flag := f"{_LOSS}.loss_max_clamp", _NO_LIMIT)
    draft.set("algorithm.max_divergence", limit, flag, why="verl has no limit" * (limit == _NO_LIMIT))
    top, floor = f"{_LOSS}.topk", f"{_LOSS}.log_prob_min_clamp"
    if kind == "top_k_kl":
        draft.set("algorithm.top_k", flags.count(top, 32), top)
        draft.set("algorithm.min_logprob", flags.number(floor, -_NO_LIMIT), floor)
        draft.differs("a token's top-k divergence may be below 0, where verl raises it to 0.")
    flags.skip("only forward_kl_topk reads it", top, floor)
    draft.set("algorithm.policy_gradient", flags.switch(flag := f"{_LOSS}.use_policy_gradient", False), flag)
    if draft.get("algorithm.policy_gradient") and draft.get("train.updates_per_step") > 1:
        _one_policy_loss(flags, draft)
    flags.skip(
        "no ratio is clipped in the distillation loss", f"{_LOSS}.clip_ratio*", f"{_LOSS}.policy_loss_mode"
    )


def _one_policy_loss(flags: Flags, draft: Draft) -> None:
    """verl's two policy losses each have their own settings, and rlctl's share them."""
    shared = "rlctl's task loss and distillation loss share it"
    flags.insist(f"{_LOSS}.policy_loss_mode", "vanilla", "it is converted only with the clipped loss")
    for key, (value, flag) in zip(("clip_low", "clip_high"), clip_range(flags, draft, _LOSS), strict=True):
        if draft.get("algorithm.task_rewards") and value != draft.get(f"algorithm.{key}"):
            flags.refuse(flag, f"it is {value} and the actor's is not, but {shared}")
        elif not draft.get("algorithm.task_rewards"):
            draft.set(f"algorithm.{key}", value, flag)
        flags.skip("it is the same as the actor's", flag)
    flags.insist(f"{ACTOR}.policy_loss.loss_mode", "vanilla", f"verl distils with vanilla, and {shared}")
    flags.insist(f"{ACTOR}.clip_ratio_c", 3, f"verl distils with 3, and {shared}")


def _teachers(flags: Flags, draft: Draft) -> None:
    """The entry `teacher_model` counts only if there is no other."""
    named = dict.fromkeys(flag.split(".")[2] for flag in flags.matching(f"{_TEACHERS}.*"))
    names = [name for name in named if name != "teacher_model"] or ["teacher_model"]
    if names != ["teacher_model"]:
        flags.skip("verl drops this entry when there are others", f"{_TEACHERS}.teacher_model.*")
    for index, name in enumerate(names):
        own, table = f"{_TEACHERS}.{name}", f"teacher.{index}"
        flags.require(path := f"{own}.model_path")
        draft.set(f"{table}.path", flags.text(path, None), path)
        if draft.get("model.trust_remote_code") and flags.text(path, None) == draft.get("model.path"):
            draft.set(f"{table}.trust_remote_code", True, why="it is the student's model")
        if len(names) > 1:
            flags.require(key := f"{own}.key")
            draft.set(f"{table}.key", flags.text(key, None), key)
            draft.set("data.teacher_key", flags.text(flag := "distillation.teacher_key", "data_source"), flag)
        flags.skip("a lone teacher gets every row, as in verl", f"{own}.key", "distillation.teacher_key")
        engines.server(
            flags, draft, f"{own}.inference", table, flags.first(f"{own}.inference.name", f"{ROLLOUT}.name")
        )
        if len(names) > 1:
            width, sources = draft.get(f"{table}.tensor_parallel") or 1, [f"{own}.num_replicas"]
            devices = flags.count(sources[0], 1) * width
        else:
            sources = ["distillation.n_gpus_per_node", "distillation.nnodes"]
            devices = flags.count(sources[0], 8) * max(1, flags.whole(sources[1], 1))
        common.pool(draft, table, devices, *sources)
        flags.skip(
            "it follows from the teachers' devices",
            f"{own}.num_replicas",
            "distillation.n_gpus_per_node",
            "distillation.nnodes",
        )
        flags.skip("a teacher scores at temperature 1", f"{own}.inference.temperature")
