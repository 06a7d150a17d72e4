"""Miles's advantages, losses and reward as a recipe's `[algorithm]` and `[[reward]]`."""

from rlctl.convert import common
from rlctl.convert.draft import Draft
from rlctl.convert.flags import Flags
from rlctl.convert.miles import rest

_ESTIMATOR, _WHITENED = "--advantage-estimator", "--normalize-advantages"
_UNSCALED, _RAW = "--disable-grpo-std-normalization", "--disable-rewards-normalization"
_CRITICS = ("--gamma", "--lambd", "--value-clip", "--critic-*", "--num-critic-only-steps")
_KL_ESTIMATORS = {"k1": "k1", "k2": "k2", "k3": "k3", "low_var_kl": "k3"}


def convert(flags: Flags, draft: Draft) -> None:
    known = ("grpo", "gspo", "reinforce_plus_plus", "ppo")
    estimator = flags.choice(_ESTIMATOR, "grpo", {one: one for one in known})
    if estimator in ("grpo", "gspo"):
        _groups(flags, draft)
    else:
        if not flags.switch(_WHITENED, False):
            flags.refuse(_WHITENED, "rlctl always whitens this estimator's advantages, so give this flag")
        flags.skip("this estimator has no groups", _UNSCALED, _RAW)
        (_critic if estimator == "ppo" else _whitened_returns)(flags, draft)
    draft.set("algorithm.loss", "gspo" if estimator == "gspo" else "clip", _ESTIMATOR)
    _policy_loss(flags, draft)
    _kl(flags, draft, estimator)
    _resampling(flags, draft)
    _reward(flags, draft)


def _groups(flags: Flags, draft: Draft) -> None:
    draft.set("algorithm.type", "grpo", _ESTIMATOR)
    centred = "dr_grpo" if flags.switch(_UNSCALED, False) else "grpo"
    estimator = "reinforce" if flags.switch(_RAW, False) else centred
    draft.set("algorithm.estimator", estimator, _ESTIMATOR, _UNSCALED, _RAW)
    if estimator != "reinforce" and draft.get("rollout.samples_per_prompt") == 1:
        flags.refuse("--n-samples-per-prompt", "with 1, every advantage is 0, in Miles too. Give 2 or more")
    if _ESTIMATOR not in flags.refused:
        flags.insist(_WHITENED, False, "rlctl does not whiten a group's advantages again")
    flags.skip("there is no critic", *_CRITICS, _WHITENED)


def _whitened_returns(flags: Flags, draft: Draft) -> None:
    draft.set("algorithm.type", "grpo", _ESTIMATOR)
    draft.set("algorithm.estimator", "reinforce++", _ESTIMATOR, _WHITENED)
    flags.insist("--gamma", 1, "rlctl's reinforce++ has no discount")
    flags.skip("there is no critic", *_CRITICS)


def _critic(flags: Flags, draft: Draft) -> None:
    draft.set("algorithm.type", "ppo", _ESTIMATOR, _WHITENED)
    draft.set("algorithm.gamma", flags.number(flag := "--gamma", 1.0), flag)
    draft.set("algorithm.gae_lambda", flags.number(flag := "--lambd", 1.0), flag)
    draft.set("algorithm.value_clip", flags.number(flag := "--value-clip", 0.2), flag)
    draft.set("algorithm.critic_lr", flags.number(flag := "--critic-lr", draft.get("train.lr")), flag)
    draft.set("algorithm.critic_warmup_steps", flags.whole(flag := "--num-critic-only-steps", None), flag)
    flags.insist("--critic-load", None, "rlctl makes the critic from the starting model")
    flags.insist("--critic-lr-warmup-iters", 0, "the critic's rate is constant in rlctl")
    flags.skip(
        "the critic is on the actor's devices, and in its checkpoint", "--critic-num-*", "--critic-save"
    )
    draft.differs("the critic's output starts at 0, its rate is constant, and its squared error is halved.")


def _policy_loss(flags: Flags, draft: Draft) -> None:
    low, high = "--eps-clip", flags.first("--eps-clip-high", "--eps-clip")
    draft.set("algorithm.clip_low", min(flags.number(low, 0.2), 1.0), low)  # a ratio is never below 0
    draft.set("algorithm.clip_high", flags.number(high, 0.2), high)
    draft.set("algorithm.dual_clip", flags.number(flag := "--eps-clip-c", None), flag)
    by_token = flags.switch(flag := "--calculate-per-token-loss", False)
    draft.set("algorithm.aggregation", "token_mean" if by_token else "sequence_mean", flag)
    draft.set("algorithm.entropy_coef", flags.number(flag := "--entropy-coef", 0.0), flag)
    if flags.switch(flag := "--use-tis", False):
        draft.set("algorithm.correction", "truncate", flag)
        draft.set("algorithm.correction_high", flags.number(flag := "--tis-clip", 2.0), flag)
        flags.insist("--tis-clip-low", 0, "rlctl caps the weight only from above")
    else:
        draft.set("algorithm.correction", "none")
        flags.skip("there is no --use-tis", "--tis-clip", "--tis-clip-low")


def _kl(flags: Flags, draft: Draft, estimator: str) -> None:
    switch, in_loss, in_reward, kind = "--use-kl-loss", "--kl-loss-coef", "--kl-coef", "--kl-loss-type"
    if flags.number(in_reward, 0.0) and estimator in ("grpo", "gspo"):
        flags.refuse(
            in_reward, f"Miles's {estimator} leaves it out of the advantage. Use {switch} and {in_loss}"
        )
    coefs = {
        "loss": flags.number(in_loss, 0.0) if flags.switch(switch, False) else 0.0,
        "reward": flags.number(in_reward, 0.0),
    }
    if all(coefs.values()):
        flags.refuse(in_reward, "rlctl has a KL term in the loss or in the reward, and not in both")
    flags.skip("there is no KL term in the loss", switch, in_loss)
    flags.skip("there is no KL term in the reward", in_reward)
    if not (place := next((place for place, coef in coefs.items() if coef), None)):
        flags.skip("there is no KL term", kind, "--use-unbiased-kl", "--ref-update-interval")
        return
    sources = (in_loss, switch) if place == "loss" else (in_reward,)
    draft.set("algorithm.kl_coef", coefs[place], *sources)
    draft.set("algorithm.kl_estimator", flags.choice(kind, "k1", _KL_ESTIMATORS), kind)
    draft.set("algorithm.kl_in", place, sources[-1])
    if flags.text(kind, "") == "k3":
        draft.differs("k3 is held within 10, as Miles's low_var_kl is.")
    flags.insist("--use-unbiased-kl", False, "rlctl does not weigh the KL term by the ratio")
    flags.insist("--ref-update-interval", None, "rlctl's reference stays the starting model")
    if rest.is_fsdp(flags):
        flags.insist("--ref-load", draft.get("model.path"), "rlctl's reference is the starting model")


def _resampling(flags: Flags, draft: Draft) -> None:
    if not (name := flags.text(flag := "--dynamic-sampling-filter-path", None)):
        if flags.count(more := "--over-sampling-batch-size", 0) > draft.get("rollout.prompts_per_step"):
            flags.refuse(more, "Miles would keep the groups that end first, and rlctl waits for all")
    elif not name.endswith(".check_reward_nonzero_std") or draft.get("algorithm.type") != "grpo":
        flags.refuse(flag, "rlctl has only the filter check_reward_nonzero_std, and not with a critic")
    else:
        draft.set("algorithm.resample_rounds", common.MOST_ROUNDS, flag, why="Miles has no limit")
    flags.skip("rlctl samples as many prompts as a step has", "--over-sampling-batch-size")


def _reward(flags: Flags, draft: Draft) -> None:
    flag, own = "--rm-type", "--custom-rm-path"
    if own not in flags.given:
        flags.require(flag)
    flags.insist(own, None, f"give {flag} math, and then put your function in the recipe as a Python reward")
    signed = flags.choice(flag, "math", {"math": False, "deepscaler": False, "dapo": True})
    common.math_reward(draft, flag, signed=signed)
    common.require_a_baseline(flags, draft, flag)
    if flags.text(flag, "") == "deepscaler":
        draft.differs("a reply with no </think> can be right, where deepscaler gives it 0.")
    flags.insist("--reward-key", "score", "rlctl trains on the score")
    flags.skip("rlctl's reward is a number", "--reward-key", "--eval-reward-key")
