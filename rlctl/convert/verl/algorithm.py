"""Converts verl's advantages, losses, critic and rollout correction to `[algorithm]`."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl import critic
from rlctl.convert.verl.prefixes import ACTOR

_ESTIMATOR = "algorithm.adv_estimator"
_DIVIDE_BY_STD = "algorithm.norm_adv_by_std_in_grpo"
_CRITIC_WARMUP = "trainer.critic_warmup"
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
_OTHER_LOSS_KEYS = ("clip_cov_*", "kl_cov_ratio", "ppo_kl_coef", "dro_beta")


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    estimator = flags.choice(_ESTIMATOR, "gae", _ESTIMATORS)
    if _ESTIMATOR in flags.refused:  # the default, GAE, would add refusals about a critic that nobody wants
        estimator = "grpo"
    if estimator == "gae":
        _ppo(flags, recipe)
    else:
        _group_advantages(flags, recipe, estimator)
    _policy_loss(flags, recipe)
    _kl(flags, recipe)
    _rollout_correction(flags, recipe)


def _group_advantages(flags: Flags, recipe: RecipeBuilder, estimator: str) -> None:
    recipe.set("algorithm.type", "grpo", _ESTIMATOR)
    if estimator != "reinforce++" and recipe.get("rollout.samples_per_prompt") == 1:
        recipe.set("algorithm.estimator", "reinforce", _ESTIMATOR, why="equivalent, with groups of 1")
    elif estimator == "grpo":
        variant = "grpo" if flags.boolean(_DIVIDE_BY_STD, True) else "dr_grpo"
        recipe.set("algorithm.estimator", variant, _ESTIMATOR, _DIVIDE_BY_STD)
    else:
        recipe.set("algorithm.estimator", estimator, _ESTIMATOR)
    if estimator == "reinforce++":
        flags.allow_only("algorithm.gamma", 1, common.NO_DISCOUNT)
    flags.skip("this estimator does not read it", _DIVIDE_BY_STD, "algorithm.gamma", "algorithm.lam")
    if flags.integer(_CRITIC_WARMUP, 0) > 1:
        flags.refuse(_CRITIC_WARMUP, "with no critic, it would only delay training")
    flags.allow_only("critic.enable", False, "rlctl has a critic only with GAE")
    flags.skip("there is no critic", "critic.*", _CRITIC_WARMUP)


def _ppo(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.set("algorithm.type", "ppo", _ESTIMATOR)
    recipe.copy("algorithm.gamma", flags.number, "algorithm.gamma", 1.0)
    recipe.copy("algorithm.gae_lambda", flags.number, "algorithm.lam", 1.0)
    recipe.copy("algorithm.value_clip", flags.number, "critic.cliprange_value", 0.5)
    recipe.copy("algorithm.critic_lr", flags.number, "critic.optim.lr", 1e-5)
    first_actor_step = flags.integer(_CRITIC_WARMUP, 0)
    if first_actor_step > 1:
        why = "verl trains the actor from that step on"
        recipe.set("algorithm.critic_warmup_steps", first_actor_step - 1, _CRITIC_WARMUP, why=why)
    flags.skip("GAE does not read it", _DIVIDE_BY_STD)
    flags.allow_only("critic.enable", True, "GAE needs the critic")
    critic.require_shared_settings(flags, recipe)
    recipe.differs("the value head starts at 0, whereas verl initializes it at random.")


def clip_range(flags: Flags, recipe: RecipeBuilder, group: str) -> list[tuple[float, str]]:
    """Return the low and high clip ratios with their flags. verl reads `clip_ratio` only for a null end."""
    shared = f"{group}.clip_ratio"
    ratio = flags.number(shared, 0.2)
    ends = []
    for flag in (f"{shared}_low", f"{shared}_high"):
        is_null = flag in flags.given and flags.value(flag) is None
        ends.append((ratio, shared) if is_null else (flags.number(flag, 0.2), flag))
    if ratio != 0.2 and not all(flag in flags.given for _, flag in ends):
        recipe.differs(f"{shared} is ignored, as it is in verl. To use {ratio}, set its _low and _high.")
    flags.skip("verl reads clip_ratio_low and clip_ratio_high instead", shared)
    return ends


def _policy_loss(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.copy_choice("algorithm.loss", f"{ACTOR}.policy_loss.loss_mode", "vanilla", _LOSSES)
    (low, low_flag), (high, high_flag) = clip_range(flags, recipe, ACTOR)
    recipe.set("algorithm.clip_low", min(low, 1.0), low_flag)  # a ratio is never below 0
    recipe.set("algorithm.clip_high", high, high_flag)
    if recipe.get("algorithm.loss") == "clip":
        recipe.copy("algorithm.dual_clip", flags.number, f"{ACTOR}.clip_ratio_c", 3.0)
    flags.skip("this loss has no dual clip", f"{ACTOR}.clip_ratio_c")
    flags.skip(
        "only other losses read it",
        f"{ACTOR}.tau_*",
        *(f"{ACTOR}.policy_loss.{name}" for name in _OTHER_LOSS_KEYS),
    )
    scale = f"{ACTOR}.loss_scale_factor"
    recipe.copy_choice("algorithm.aggregation", f"{ACTOR}.loss_agg_mode", "token-mean", _AGGREGATIONS)
    if recipe.get("algorithm.aggregation") == "constant":
        flags.allow_only(
            scale, recipe.get("rollout.max_response_tokens"), "rlctl divides by the length limit"
        )
        if flags.value(scale) is None:
            recipe.differs("the loss is divided by max_response_tokens, whereas verl takes the padded width.")
    else:
        flags.skip("this aggregation does not read it", scale)
    recipe.copy("algorithm.entropy_coef", flags.number, f"{ACTOR}.entropy_coeff", 0.0)


def _kl(flags: Flags, recipe: RecipeBuilder) -> None:
    places = {
        "loss": (f"{ACTOR}.use_kl_loss", f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type", "low_var_kl"),
        "reward": ("algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty", "kl"),
    }
    for place, (switch, coef, kind, default) in places.items():
        if not flags.boolean(switch, False) or flags.number(coef, 0.001) == 0:
            flags.skip(f"there is no KL term in the {place}", switch, coef, kind)
            continue
        if recipe.get("algorithm.kl_coef"):
            flags.refuse(switch, common.ONE_KL_TERM)
        recipe.copy("algorithm.kl_coef", flags.number, coef, 0.001)
        # A "+" keeps an estimator's value, and gives it the gradient of k2.
        straight_through = {
            f"{name}+": "k2" if place == "loss" else own for name, own in KL_ESTIMATORS.items()
        }
        recipe.copy_choice("algorithm.kl_estimator", kind, default, KL_ESTIMATORS | straight_through)
        recipe.set("algorithm.kl_in", place, switch)
        if recipe.get("model.base"):
            recipe.differs(
                "the KL term's reference includes the starting adapter, whereas verl's is the base model."
            )
    if recipe.get("algorithm.kl_in") == "reward":
        flags.allow_only("algorithm.kl_ctrl.type", "fixed", "rlctl's KL coefficient is fixed")
    for name in ("type", "horizon", "target_kl"):
        flags.skip("there is no adaptive KL controller", f"algorithm.kl_ctrl.{name}")


def _rollout_correction(flags: Flags, recipe: RecipeBuilder) -> None:
    level = "algorithm.rollout_correction.rollout_is"
    limit = f"{level}_threshold"
    if flags.value(level) is None:
        recipe.set("algorithm.correction", "none")
        flags.skip("there is no rollout correction", level, limit)
        return
    try:
        *low, high = map(float, flags.text(limit, "2").split("_", 1))
    except ValueError:
        flags.refuse(limit, "it takes a number, or LOW_HIGH")
        return
    recipe.set("algorithm.correction", "mask" if low else "truncate", level)
    recipe.copy_choice(
        "algorithm.correction_level", level, "token", {"token": "token", "sequence": "sequence"}
    )
    recipe.set("algorithm.correction_low", low[0] if low else None, limit)
    recipe.set("algorithm.correction_high", high, limit)


def dynamic_sampling(flags: Flags, recipe: RecipeBuilder) -> None:
    """Convert DAPO's group filter. Call this after distillation, which may change `algorithm.type`."""
    group = "algorithm.filter_groups"
    if not flags.boolean(f"{group}.enable", False):
        flags.skip("groups are not filtered", f"{group}.*")
        return
    if recipe.get("algorithm.type") != "grpo":
        flags.refuse(f"{group}.enable", "rlctl filters groups only with no critic and no teacher")
        return
    is_accuracy = dict.fromkeys(("reward", "score", "seq_reward", "seq_final_reward"), False) | {"acc": True}
    if flags.choice(f"{group}.metric", "reward", is_accuracy):
        recipe.differs("a group is dropped if its rewards are equal, whereas verl looks at `acc`.")
    limit = f"{group}.max_num_gen_batches"
    batches = flags.integer(limit, 0)
    rounds = common.MAX_RESAMPLE_ROUNDS
    if batches > 0:
        rounds = min(max(1, batches - 1), rounds)
    recipe.set("algorithm.resample_rounds", rounds, f"{group}.enable", limit, f"{group}.metric")
    flags.skip(common.ONLY_TUNES_SPEED, f"{group}.max_inflight_gen_batches")
