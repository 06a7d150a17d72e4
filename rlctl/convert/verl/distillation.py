"""Converts verl's on-policy distillation to a recipe's teachers and divergence."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl import resources
from rlctl.convert.verl.algorithm import KL_ESTIMATORS, clip_range
from rlctl.convert.verl.prefixes import ACTOR, ROLLOUT

_ENABLED = "distillation.enabled"
_LOSS = "distillation.distillation_loss"
_TEACHERS = "distillation.teacher_models"
_GPUS_PER_NODE = "distillation.n_gpus_per_node"
_NODES = "distillation.nnodes"
_NO_LIMIT = 1e30


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    if not flags.boolean(_ENABLED, False):
        flags.skip("distillation is not enabled", "distillation.*")
        return
    uses_rewards = flags.boolean(f"{_LOSS}.use_task_rewards", True)
    if recipe.get("algorithm.type") == "ppo":
        flags.refuse("algorithm.adv_estimator", "rlctl's distillation has no critic. Use grpo")
        flags.read.update(flags.matching("distillation.*"))
        return
    recipe.set("algorithm.type", "distill", _ENABLED)
    recipe.set("algorithm.task_rewards", uses_rewards, f"{_LOSS}.use_task_rewards")
    coef = f"{_LOSS}.distillation_loss_coef"
    if uses_rewards:
        recipe.copy("algorithm.distill_coef", flags.number, coef, 1.0)
    else:  # verl then drops the actor's whole loss
        unused = "estimator", "kl_coef", "kl_estimator", "kl_in", "entropy_coef"
        sources = recipe.remove(*(f"algorithm.{key}" for key in unused))
        flags.skip("with no task rewards, verl does not read it", coef, *sources)
    _divergence(flags, recipe)
    _teachers(flags, recipe)


def _divergence(flags: Flags, recipe: RecipeBuilder) -> None:
    divergences = KL_ESTIMATORS | {"forward_kl_topk": "top_k_kl"}
    recipe.copy_choice("algorithm.divergence", f"{_LOSS}.loss_mode", "k3", divergences)
    limit = flags.number(f"{_LOSS}.loss_max_clamp", _NO_LIMIT)
    why = "verl has no limit" if limit == _NO_LIMIT else ""
    recipe.set("algorithm.max_divergence", limit, f"{_LOSS}.loss_max_clamp", why=why)
    if recipe.get("algorithm.divergence") == "top_k_kl":
        recipe.copy("algorithm.top_k", flags.count, f"{_LOSS}.topk", 32)
        recipe.copy("algorithm.min_logprob", flags.number, f"{_LOSS}.log_prob_min_clamp", -_NO_LIMIT)
        recipe.differs("a token's top-k divergence may be negative, whereas verl clamps it at 0.")
    flags.skip("only forward_kl_topk reads it", f"{_LOSS}.topk", f"{_LOSS}.log_prob_min_clamp")
    recipe.copy("algorithm.policy_gradient", flags.boolean, f"{_LOSS}.use_policy_gradient", False)
    has_several_updates = recipe.get("train.updates_per_step") > 1 or recipe.get("train.epochs_per_step")
    if recipe.get("algorithm.policy_gradient") and has_several_updates:
        _shared_policy_loss(flags, recipe)
    flags.skip("the distillation loss clips no ratio", f"{_LOSS}.clip_ratio*", f"{_LOSS}.policy_loss_mode")


def _shared_policy_loss(flags: Flags, recipe: RecipeBuilder) -> None:
    """Require that verl's task and distillation losses agree, because rlctl's share their settings."""
    shared = "rlctl's task loss and distillation loss share it"
    flags.allow_only(f"{_LOSS}.policy_loss_mode", "vanilla", "it is converted only with the clipped loss")
    for key, (value, flag) in zip(("clip_low", "clip_high"), clip_range(flags, recipe, _LOSS), strict=True):
        if recipe.get("algorithm.task_rewards") and value != recipe.get(f"algorithm.{key}"):
            flags.refuse(flag, f"it is {value}, which differs from the actor's value, but {shared}")
        elif not recipe.get("algorithm.task_rewards"):
            recipe.set(f"algorithm.{key}", value, flag)
        flags.skip("it is the same as the actor's", flag)
    flags.allow_only(f"{ACTOR}.policy_loss.loss_mode", "vanilla", f"verl distills with vanilla, and {shared}")
    flags.allow_only(f"{ACTOR}.clip_ratio_c", 3, f"verl distills with 3, and {shared}")


def _teachers(flags: Flags, recipe: RecipeBuilder) -> None:
    """Convert the teachers. As in verl, the entry `teacher_model` counts only if there is no other."""
    entries = dict.fromkeys(flag.split(".")[2] for flag in flags.matching(f"{_TEACHERS}.*"))
    names = [name for name in entries if name != "teacher_model"] or ["teacher_model"]
    if names != ["teacher_model"]:
        flags.skip("verl drops this entry when there are others", f"{_TEACHERS}.teacher_model.*")
    for index, name in enumerate(names):
        _teacher(flags, recipe, f"{_TEACHERS}.{name}", f"teacher.{index}", is_routed=len(names) > 1)


def _teacher(flags: Flags, recipe: RecipeBuilder, group: str, table: str, *, is_routed: bool) -> None:
    path = f"{group}.model_path"
    flags.require(path)
    recipe.copy(f"{table}.path", flags.text, path)
    if recipe.get("model.trust_remote_code") and flags.text(path, None) == recipe.get("model.path"):
        recipe.set(f"{table}.trust_remote_code", True, why="it is the student's model")
    if is_routed:
        flags.require(f"{group}.key")
        recipe.copy(f"{table}.key", flags.text, f"{group}.key")
        recipe.copy("data.teacher_key", flags.text, "distillation.teacher_key", "data_source")
    flags.skip("a single teacher gets every row, as in verl", f"{group}.key", "distillation.teacher_key")
    engine_flag = flags.first_given(f"{group}.inference.name", f"{ROLLOUT}.name")
    resources.inference_engine(flags, recipe, f"{group}.inference", table, engine_flag)
    replicas = f"{group}.num_replicas"
    if is_routed:
        devices = flags.count(replicas, 1) * (recipe.get(f"{table}.tensor_parallel") or 1)
        common.set_device_pool(recipe, table, devices, replicas)
    else:
        devices = flags.count(_GPUS_PER_NODE, 8) * max(1, flags.integer(_NODES, 1))
        common.set_device_pool(recipe, table, devices, _GPUS_PER_NODE, _NODES)
    flags.skip("it follows from the teachers' devices", replicas, _GPUS_PER_NODE, _NODES)
    flags.skip("a teacher scores at temperature 1", f"{group}.inference.temperature")
