"""verl's advantages, losses, critic and distillation as a recipe's `[algorithm]`."""

from rlctl.convert import common
from rlctl.convert.draft import Draft
from rlctl.convert.flags import Flags
from rlctl.convert.verl.rest import ACTOR, MODEL

_ESTIMATOR = "algorithm.adv_estimator"
_ESTIMATORS = {"gae": "gae", "grpo": "grpo", "grpo_vectorized": "grpo", "rloo": "rloo"}
_ESTIMATORS |= {"rloo_vectorized": "rloo", "reinforce_plus_plus": "reinforce++"}
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "constant",
}
KL_ESTIMATORS = {
    "kl": "k1",
    "k1": "k1",
    "abs": "abs",
    "mse": "k2",
    "k2": "k2",
    "low_var_kl": "k3",
    "k3": "k3",
}
_LOSSES = {"vanilla": "clip", "gspo": "gspo", "cispo": "cispo"}


def convert(flags: Flags, draft: Draft) -> None:
    estimator = flags.choice(_ESTIMATOR, "gae", _ESTIMATORS)
    if _ESTIMATOR in flags.refused:  # so that a critic which nobody asked for is not judged too
        estimator = "grpo"
    if estimator == "gae":
        _critic(flags, draft)
    else:
        _groups(flags, draft, estimator)
    _policy_loss(flags, draft)
    _kl(flags, draft)
    _correction(flags, draft)


def _groups(flags: Flags, draft: Draft, estimator: str) -> None:
    draft.set("algorithm.type", "grpo", _ESTIMATOR)
    scaled = "algorithm.norm_adv_by_std_in_grpo"
    if estimator != "reinforce++" and draft.get("rollout.samples_per_prompt") == 1:
        draft.set(
            "algorithm.estimator", "reinforce", _ESTIMATOR, why="what it comes to with one sample a prompt"
        )
    elif estimator == "grpo":
        draft.set(
            "algorithm.estimator", "grpo" if flags.switch(scaled, True) else "dr_grpo", _ESTIMATOR, scaled
        )
    else:
        draft.set("algorithm.estimator", estimator, _ESTIMATOR)
    if estimator == "reinforce++":
        flags.insist("algorithm.gamma", 1, "rlctl's reinforce++ has no discount")
    flags.skip("this estimator does not read it", scaled, "algorithm.gamma", "algorithm.lam")
    if flags.whole(flag := "trainer.critic_warmup", 0) > 1:
        flags.refuse(flag, "with no critic, it would only hold training back")
    flags.insist("critic.enable", False, "rlctl has a critic only with GAE")
    flags.skip("there is no critic", "critic.*", flag)


def _critic(flags: Flags, draft: Draft) -> None:
    draft.set("algorithm.type", "ppo", _ESTIMATOR)
    draft.set("algorithm.gamma", flags.number(flag := "algorithm.gamma", 1.0), flag)
    draft.set("algorithm.gae_lambda", flags.number(flag := "algorithm.lam", 1.0), flag)
    draft.set("algorithm.value_clip", flags.number(flag := "critic.cliprange_value", 0.5), flag)
    draft.set("algorithm.critic_lr", flags.number(flag := "critic.optim.lr", 1e-5), flag)
    if (first := flags.whole(flag := "trainer.critic_warmup", 0)) > 1:
        draft.set(
            "algorithm.critic_warmup_steps", first - 1, flag, why="verl trains the actor from that step on"
        )
    flags.skip("GAE does not read it", "algorithm.norm_adv_by_std_in_grpo")
    flags.insist("critic.enable", True, "GAE needs the critic")
    mini = draft.get("rollout.prompts_per_step") // draft.get("train.updates_per_step")
    # Each is the actor's in rlctl. In verl it has the first value, unless it is given.
    for flag, default, actors in (
        ("critic.model.path", draft.get("model.path"), draft.get("model.path")),
        ("critic.model.lora_rank", 0, draft.get("lora.rank") or 0),
        ("critic.optim.weight_decay", 0.01, draft.get("train.weight_decay")),
        ("critic.optim.betas", [0.9, 0.999], draft.get("train.betas")),
        (flags.first("critic.optim.clip_grad", "critic.grad_clip"), 1.0, draft.get("train.max_grad_norm")),
        ("critic.ppo_mini_batch_size", mini, mini),
        ("critic.loss_agg_mode", *[flags.text(f"{ACTOR}.loss_agg_mode", "token-mean")] * 2),
    ):
        if (own := default if flags.value(flag) is None else flags.value(flag)) != actors:
            flags.refuse(flag, f"it is {own}, and rlctl's critic has the actor's, which is {actors}")
        flags.skip("the critic has the actor's", flag)
    constant = "the critic's rate is constant in rlctl"
    for name, value in (
        ("lr_warmup_steps_ratio", 0),
        ("lr_scheduler_type", "constant"),
        ("warmup_style", "constant"),
    ):
        flags.insist(f"critic.optim.{name}", value, constant)
    if flags.whole(flag := "critic.optim.lr_warmup_steps", -1) > 0:
        flags.refuse(flag, constant)
    flags.skip(f"{MODEL}'s holds for the critic too", "critic.model.trust_remote_code")
    draft.differs("the critic's output starts at 0, where verl's starts at random.")


def clip_range(flags: Flags, draft: Draft, group: str) -> list[tuple[float, str]]:
    """Each end of the range, with its flag. verl reads `clip_ratio` only for an end that is set to null."""
    both, ends = flags.number(shared := f"{group}.clip_ratio", 0.2), []
    for flag in (f"{shared}_low", f"{shared}_high"):
        is_null = flag in flags.given and flags.value(flag) is None
        ends.append((both, shared) if is_null else (flags.number(flag, 0.2), flag))
    if both != 0.2 and not all(flag in flags.given for _, flag in ends):
        draft.differs(f"{shared} is ignored, as verl ignores it. To have {both}, set its _low and _high.")
    flags.skip("verl reads clip_ratio_low and clip_ratio_high in its place", shared)
    return ends


def _policy_loss(flags: Flags, draft: Draft) -> None:
    draft.set(
        "algorithm.loss", flags.choice(flag := f"{ACTOR}.policy_loss.loss_mode", "vanilla", _LOSSES), flag
    )
    low, high = clip_range(flags, draft, ACTOR)
    draft.set("algorithm.clip_low", min(low[0], 1.0), low[1])  # a ratio is never below 0
    draft.set("algorithm.clip_high", *high)
    if draft.get("algorithm.loss") == "clip":
        draft.set("algorithm.dual_clip", flags.number(flag := f"{ACTOR}.clip_ratio_c", 3.0), flag)
    flags.skip("this loss has no dual clip", f"{ACTOR}.clip_ratio_c")
    mode, scale = f"{ACTOR}.loss_agg_mode", f"{ACTOR}.loss_scale_factor"
    draft.set("algorithm.aggregation", flags.choice(mode, "token-mean", _AGGREGATIONS), mode)
    if draft.get("algorithm.aggregation") == "constant":
        flags.insist(
            scale, draft.get("rollout.max_response_tokens"), "rlctl divides by the longest reply allowed"
        )
        if flags.value(scale) is None:
            draft.differs("the loss is divided by max_response_tokens, where verl takes the padded width.")
    else:
        flags.skip("this aggregation does not read it", scale)
    draft.set("algorithm.entropy_coef", flags.number(flag := f"{ACTOR}.entropy_coeff", 0.0), flag)


def _kl(flags: Flags, draft: Draft) -> None:
    places = {
        "loss": (f"{ACTOR}.use_kl_loss", f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type", "low_var_kl"),
        "reward": ("algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty", "kl"),
    }
    for place, (switch, coef, kind, usual) in places.items():
        if not flags.switch(switch, False) or flags.number(coef, 0.001) == 0:
            flags.skip(f"there is no KL term in the {place}", switch, coef, kind)
            continue
        if draft.get("algorithm.kl_coef"):
            flags.refuse(switch, "rlctl has a KL term in the loss or in the reward, and not in both")
        draft.set("algorithm.kl_coef", flags.number(coef, 0.001), coef)
        draft.set("algorithm.kl_estimator", flags.choice(kind, usual, KL_ESTIMATORS), kind)
        draft.set("algorithm.kl_in", place, switch)
    if draft.get("algorithm.kl_in") == "reward":
        flags.insist("algorithm.kl_ctrl.type", "fixed", "rlctl's KL coefficient is fixed")
    flags.skip(
        "no KL coefficient is adapted",
        *(f"algorithm.kl_ctrl.{one}" for one in ("type", "horizon", "target_kl")),
    )


def _correction(flags: Flags, draft: Draft) -> None:
    level, limit = (f"algorithm.rollout_correction.{name}" for name in ("rollout_is", "rollout_is_threshold"))
    if flags.value(level) is None:
        draft.set("algorithm.correction", "none")
        flags.skip("there is no sampler correction", level, limit)
        return
    try:
        *low, high = map(float, flags.text(limit, "2").split("_", 1))
    except ValueError:
        flags.refuse(limit, "it takes a number, or LOW_HIGH")
        return
    draft.set("algorithm.correction", "mask" if low else "truncate", level)
    levels = {"token": "token", "sequence": "sequence"}
    draft.set("algorithm.correction_level", flags.choice(level, "token", levels), level)
    draft.set("algorithm.correction_low", low[0] if low else None, limit)
    draft.set("algorithm.correction_high", high, limit)


def resampling(flags: Flags, draft: Draft) -> None:
    """DAPO's filter. It comes after distillation has had its say on the type."""
    group = "algorithm.filter_groups"
    if not flags.switch(switch := f"{group}.enable", False):
        flags.skip("groups are not filtered", f"{group}.*")
        return
    if draft.get("algorithm.type") != "grpo":
        flags.refuse(switch, "rlctl filters groups only with no critic and no teacher")
        return
    metrics = dict.fromkeys(("reward", "score", "seq_reward", "seq_final_reward"), False) | {"acc": True}
    if flags.choice(f"{group}.metric", "reward", metrics):
        draft.differs("a group is dropped if its rewards are equal, where verl looks at `acc`.")
    batches = flags.whole(most := f"{group}.max_num_gen_batches", 0)
    rounds = min(max(1, batches - 1), common.MOST_ROUNDS) if batches > 0 else common.MOST_ROUNDS
    draft.set("algorithm.resample_rounds", rounds, switch, most, f"{group}.metric")
    flags.skip(common.SPEED, f"{group}.max_inflight_gen_batches")
