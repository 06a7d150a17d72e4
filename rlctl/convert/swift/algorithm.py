"""Converts ms-swift's GRPO, DPO and GKD to `[algorithm]`."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.swift import distillation, model
from rlctl.convert.swift.launch import Launch
from rlctl.convert.training_arguments import adapters, losses
from rlctl.convert.training_arguments.arguments import Arguments

_ESTIMATOR, _SCALE = "--advantage_estimator", "--scale_rewards"
# For each estimator, rlctl's name for it under each --scale_rewards. ms-swift's default comes first.
_ESTIMATORS = {
    "grpo": {"group": "grpo", "batch": "grpo_batch_std", "none": "dr_grpo"},
    "rloo": {"none": "rloo"},
    "reinforce_plus_plus": {"batch": "reinforce++_baseline", "group": "grpo", "none": "dr_grpo"},
}
_GRPO_FIXED: tuple[tuple[str, object, str], ...] = (
    ("--top_entropy_quantile", 1, "rlctl trains on every token"),
    ("--off_policy_sequence_mask_delta", None, "rlctl has no such mask"),
    ("--advantage_reweight", None, 'rlctl has no RLSD. See the algorithm "sdpo"'),
    ("--sdar_loss_coef", 0, 'rlctl has no SDAR. See the algorithm "sdpo"'),
    ("--chord_sft_dataset", [], "rlctl has no SFT term in GRPO's loss. See the recipe's [priming]"),
)
_DPO_FIXED = (
    ("--label_smoothing", 0, "rlctl's DPO has no label smoothing"),
    ("--rpo_alpha", 0, "rlctl's DPO has no SFT term"),
)


def convert(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    recipe.set(
        "algorithm.type", launch.kind, "--rlhf_type", why="`swift sft`" if launch.kind == "sft" else ""
    )
    if launch.kind == "sft":
        flags.allow_only("--loss_type", "cross_entropy", "rlctl's SFT has only the cross-entropy")
    elif launch.kind == "dpo":
        _dpo(flags, recipe)
    elif launch.kind == "gkd":
        distillation.gkd(flags, recipe)
    else:
        _advantages(flags, recipe)
        _policy_loss(flags, recipe)
        _kl(flags, recipe)
        _correction(flags, recipe)
        common.check_unmapped(flags, _GRPO_FIXED, {})
        distillation.teacher_advantage(flags, recipe)
    has_dropout = launch.kind in ("sft", "grpo")  # the other trainers turn it off
    adapters.note_dropout(flags, recipe, is_applied=has_dropout and model.uses_lora(flags))


def _dpo(flags: Arguments, recipe: RecipeBuilder) -> None:
    losses.set_dpo_loss(flags, recipe)
    common.check_unmapped(flags, _DPO_FIXED, {})
    _reference(flags)


def _reference(flags: Arguments) -> None:
    why = "rlctl's reference is the starting model"
    flags.allow_only("--ref_model", flags.value("--model"), why)
    flags.allow_only("--ref_model_revision", flags.value("--model_revision"), why)
    flags.allow_only("--sync_ref_model", False, why)
    if flags.texts("--ref_adapters") != flags.texts("--adapters"):
        flags.refuse("--ref_adapters", f"{why}, with its adapter. Give the same value as --adapters")
    flags.skip(why, "--ref_model*", "--ref_adapters")


def _advantages(flags: Arguments, recipe: RecipeBuilder) -> None:
    scalings = flags.choice(_ESTIMATOR, "grpo", _ESTIMATORS)
    estimator = flags.choice(_SCALE, next(iter(scalings)), scalings)
    recipe.set("algorithm.estimator", estimator, _ESTIMATOR, _SCALE)
    if estimator not in ("dr_grpo", "rloo"):
        recipe.set("algorithm.std_epsilon", losses.STD_EPSILON)
    if flags.boolean("--overlong_filter", False):
        recipe.set("algorithm.mask_truncated", True, "--overlong_filter")
    # ms-swift samples once more than it looks at.
    rounds = flags.count("--max_resample_times", 3) - 1
    if flags.boolean("--dynamic_sample", False) and rounds:
        recipe.set("algorithm.resample_rounds", rounds, "--dynamic_sample", "--max_resample_times")
        recipe.differs(
            "a step that finds too few groups with different rewards trains on those alone, whereas "
            "ms-swift returns to its first batch."
        )


def _policy_loss(flags: Arguments, recipe: RecipeBuilder) -> None:
    recipe.copy_choice("algorithm.aggregation", "--loss_type", "grpo", losses.AGGREGATIONS)
    loss_type = flags.text("--loss_type", "grpo")
    if loss_type in ("dapo", "cispo") and recipe.get("train.updates_per_step"):
        recipe.differs("the loss is divided by an update's tokens, and not by the whole step's.")
    if loss_type == "cispo":
        flags.require("--epsilon_high", "for cispo it caps the ratio itself, and the default is below 1")
    losses.set_policy_loss(flags, recipe, loss_type)


def _kl(flags: Arguments, recipe: RecipeBuilder) -> None:
    recipe.copy("algorithm.kl_coef", flags.number, "--beta", 0.04)
    if not recipe.get("algorithm.kl_coef"):
        flags.skip("there is no KL term", "--kl_in_reward", "--ref_*", "--sync_ref_model")
        return
    in_reward = flags.boolean("--kl_in_reward", flags.text(_ESTIMATOR, "grpo") != "grpo")
    recipe.set("algorithm.kl_in", "reward" if in_reward else "loss", "--kl_in_reward")
    recipe.set("algorithm.kl_estimator", "k1" if in_reward else "k3")
    _reference(flags)


def _correction(flags: Arguments, recipe: RecipeBuilder) -> None:
    mode, threshold = "--rollout_importance_sampling_mode", "--rollout_importance_sampling_threshold"
    if flags.value(mode) is None or not flags.boolean("--use_vllm", False):
        recipe.set("algorithm.correction", "none")
        flags.skip("ms-swift corrects only with both this mode and vLLM", mode, threshold)
        return
    # The sequence modes use the geometric mean of the ratios, where rlctl uses their product.
    modes = {"token_truncate": "truncate", "token_mask": "mask"}
    recipe.copy_choice("algorithm.correction", mode, "token_truncate", modes)
    recipe.copy("algorithm.correction_high", flags.number, threshold, 2.0)
    if recipe.get("algorithm.correction") == "mask":
        recipe.set("algorithm.correction_low", 0.0, mode)
    if recipe.get("algorithm.kl_in") == "loss":
        recipe.differs("the importance weight applies to the policy loss, and not also to the KL term.")
