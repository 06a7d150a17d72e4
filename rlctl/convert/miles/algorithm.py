"""Converts Miles's advantages, losses and reward to `[algorithm]` and `[[reward]]`."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.miles import unmapped

_ESTIMATOR = "--advantage-estimator"
_WHITENED = "--normalize-advantages"
_NO_STD = "--disable-grpo-std-normalization"
_NO_BASELINE = "--disable-rewards-normalization"
_CRITIC_FLAGS = ("--gamma", "--lambd", "--value-clip", "--critic-*", "--num-critic-only-steps")
_KL_ESTIMATORS = {"k1": "k1", "k2": "k2", "k3": "k3", "low_var_kl": "k3"}


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    known = ("grpo", "gspo", "reinforce_plus_plus", "ppo")
    estimator = flags.choice(_ESTIMATOR, "grpo", {name: name for name in known})
    if estimator in ("grpo", "gspo"):
        _group_advantages(flags, recipe)
    else:
        if not flags.boolean(_WHITENED, False):
            flags.refuse(_WHITENED, "rlctl always whitens this estimator's advantages, so give this flag")
        flags.skip("this estimator has no groups", _NO_STD, _NO_BASELINE)
        if estimator == "ppo":
            _ppo(flags, recipe)
        else:
            _reinforce_plus_plus(flags, recipe)
    recipe.set("algorithm.loss", "gspo" if estimator == "gspo" else "clip", _ESTIMATOR)
    _policy_loss(flags, recipe)
    _kl(flags, recipe, estimator)
    _dynamic_sampling(flags, recipe)
    _reward(flags, recipe)


def _group_advantages(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.set("algorithm.type", "grpo", _ESTIMATOR)
    centered = "dr_grpo" if flags.boolean(_NO_STD, False) else "grpo"
    estimator = "reinforce" if flags.boolean(_NO_BASELINE, False) else centered
    recipe.set("algorithm.estimator", estimator, _ESTIMATOR, _NO_STD, _NO_BASELINE)
    if estimator != "reinforce" and recipe.get("rollout.samples_per_prompt") == 1:
        flags.refuse("--n-samples-per-prompt", "with 1, every advantage is 0, in Miles too. Give 2 or more")
    if _ESTIMATOR not in flags.refused:
        flags.allow_only(_WHITENED, False, "rlctl does not whiten a group's advantages again")
    flags.skip("there is no critic", *_CRITIC_FLAGS, _WHITENED)


def _reinforce_plus_plus(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.set("algorithm.type", "grpo", _ESTIMATOR)
    recipe.set("algorithm.estimator", "reinforce++", _ESTIMATOR, _WHITENED)
    flags.allow_only("--gamma", 1, common.NO_DISCOUNT)
    flags.skip("there is no critic", *_CRITIC_FLAGS)


def _ppo(flags: Flags, recipe: RecipeBuilder) -> None:
    recipe.set("algorithm.type", "ppo", _ESTIMATOR, _WHITENED)
    recipe.copy("algorithm.gamma", flags.number, "--gamma", 1.0)
    recipe.copy("algorithm.gae_lambda", flags.number, "--lambd", 1.0)
    recipe.copy("algorithm.value_clip", flags.number, "--value-clip", 0.2)
    recipe.copy("algorithm.critic_lr", flags.number, "--critic-lr", recipe.get("train.lr"))
    recipe.copy("algorithm.critic_warmup_steps", flags.integer, "--num-critic-only-steps")
    flags.allow_only("--critic-load", None, "rlctl makes the critic from the starting model")
    flags.allow_only("--critic-lr-warmup-iters", 0, common.CONSTANT_CRITIC_LR)
    flags.skip("the critic shares the actor's devices and checkpoint", "--critic-num-*", "--critic-save")
    recipe.differs("the value head starts at 0, its learning rate is constant, and its MSE loss is halved.")


def _policy_loss(flags: Flags, recipe: RecipeBuilder) -> None:
    high = flags.first_given("--eps-clip-high", "--eps-clip")
    clip_low = min(flags.number("--eps-clip", 0.2), 1.0)  # a ratio is never below 0
    recipe.set("algorithm.clip_low", clip_low, "--eps-clip")
    recipe.copy("algorithm.clip_high", flags.number, high, 0.2)
    recipe.copy("algorithm.dual_clip", flags.number, "--eps-clip-c")
    per_token = "--calculate-per-token-loss"
    aggregation = "token_mean" if flags.boolean(per_token, False) else "sequence_mean"
    recipe.set("algorithm.aggregation", aggregation, per_token)
    recipe.copy("algorithm.entropy_coef", flags.number, "--entropy-coef", 0.0)
    if flags.boolean("--use-tis", False):
        recipe.set("algorithm.correction", "truncate", "--use-tis")
        recipe.copy("algorithm.correction_high", flags.number, "--tis-clip", 2.0)
        flags.allow_only("--tis-clip-low", 0, "rlctl clips the importance weight only from above")
    else:
        recipe.set("algorithm.correction", "none")
        flags.skip("there is no --use-tis", "--tis-clip", "--tis-clip-low")


def _kl(flags: Flags, recipe: RecipeBuilder, estimator: str) -> None:
    reward_coef = flags.number("--kl-coef", 0.0)
    if reward_coef and estimator in ("grpo", "gspo"):
        why = f"Miles's {estimator} leaves it out of the advantage. Use --use-kl-loss and --kl-loss-coef"
        flags.refuse("--kl-coef", why)
    loss_coef = flags.number("--kl-loss-coef", 0.0) if flags.boolean("--use-kl-loss", False) else 0.0
    if loss_coef and reward_coef:
        flags.refuse("--kl-coef", common.ONE_KL_TERM)
    flags.skip("there is no KL term in the loss", "--use-kl-loss", "--kl-loss-coef")
    flags.skip("there is no KL term in the reward", "--kl-coef")
    if not (loss_coef or reward_coef):
        flags.skip("there is no KL term", "--kl-loss-type", "--use-unbiased-kl", "--ref-update-interval")
        return
    sources = ("--kl-loss-coef", "--use-kl-loss") if loss_coef else ("--kl-coef",)
    recipe.set("algorithm.kl_coef", loss_coef or reward_coef, *sources)
    recipe.copy_choice("algorithm.kl_estimator", "--kl-loss-type", "k1", _KL_ESTIMATORS)
    recipe.set("algorithm.kl_in", "loss" if loss_coef else "reward", sources[-1])
    if loss_coef and flags.boolean("--use-unbiased-kl", False):
        _unbiased_kl(flags, recipe)
    elif flags.text("--kl-loss-type", "") == "k3":
        recipe.differs("k3 is clamped to 10, as Miles's low_var_kl is.")
    flags.allow_only(
        "--use-unbiased-kl", bool(loss_coef), "rlctl weights only a KL term in the loss by the ratio"
    )
    flags.allow_only("--ref-update-interval", None, "rlctl's reference stays the starting model")
    if unmapped.is_fsdp(flags):
        flags.allow_only("--ref-load", recipe.get("model.path"), "rlctl's reference is the starting model")


def _unbiased_kl(flags: Flags, recipe: RecipeBuilder) -> None:
    if recipe.get("algorithm.kl_estimator") != "k3":
        flags.refuse("--use-unbiased-kl", "rlctl weights only k3 by the ratio")
    recipe.set("algorithm.kl_estimator", "k3_unbiased", "--kl-loss-type", "--use-unbiased-kl")
    if flags.text("--kl-loss-type", "") == "low_var_kl":
        recipe.differs("the KL term is not clamped to 10, whereas Miles's low_var_kl is.")


def _dynamic_sampling(flags: Flags, recipe: RecipeBuilder) -> None:
    flag = "--dynamic-sampling-filter-path"
    oversampling = "--over-sampling-batch-size"
    function = flags.text(flag, None)
    if not function:
        if flags.count(oversampling, 0) > recipe.get("rollout.prompts_per_step"):
            flags.refuse(oversampling, "Miles would keep the groups that end first, and rlctl waits for all")
    elif not function.endswith(".check_reward_nonzero_std") or recipe.get("algorithm.type") != "grpo":
        flags.refuse(flag, "rlctl has only the filter check_reward_nonzero_std, and only without a critic")
    else:
        recipe.set("algorithm.resample_rounds", common.MAX_RESAMPLE_ROUNDS, flag, why="Miles has no limit")
    flags.skip("rlctl samples as many prompts as a step has", oversampling)


def _reward(flags: Flags, recipe: RecipeBuilder) -> None:
    if "--custom-rm-path" not in flags.given:
        flags.require("--rm-type")
    advice = "give --rm-type math, and then put your function in the recipe as a Python reward"
    flags.allow_only("--custom-rm-path", None, advice)
    signed = flags.choice("--rm-type", "math", {"math": False, "deepscaler": False, "dapo": True})
    common.set_math_reward(recipe, "--rm-type", signed=signed)
    common.require_baseline(flags, recipe, "--rm-type")
    if flags.text("--rm-type", "") == "deepscaler":
        recipe.differs("a completion with no </think> can be right, whereas deepscaler gives it 0.")
    flags.allow_only("--reward-key", "score", "rlctl trains on the score")
    flags.skip("rlctl's reward is a number", "--reward-key", "--eval-reward-key")
