"""TRL's flags that map to no recipe key: those that are refused, and those that are not needed."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments import unmapped
from rlctl.convert.training_arguments.arguments import Arguments

_FIXED = (
    ("--repetition_penalty", 1, "rlctl has no repetition penalty"),
    ("--vllm_structured_outputs_regex", None, "rlctl has no constrained decoding"),
    ("--multi_objective_aggregation", "sum_then_normalize", "rlctl sums the rewards before it normalizes"),
    ("--top_entropy_quantile", 1, "rlctl trains on every token. A plug-in's loss can mask some"),
    ("--off_policy_mask_threshold", None, "rlctl has no such mask. A plug-in's loss can add it"),
    ("--use_adaptive_entropy", False, "rlctl's entropy coefficient is constant"),
    ("--normalize_advantages", False, "rlctl's rloo does not normalize its advantages"),
    ("--reward_clip_range", None, "rlctl does not clip rewards. Clip them in the reward function"),
)
_UNNEEDED = {
    "rlctl's own sampler is exactly on-policy. For a server, see rollout.engine": "--use_vllm --vllm_*",
    common.ONLY_TUNES_SPEED: """
        --attn_implementation --pad_to_multiple_of --padding_free --pad_token --cache_implementation
        --ds3_gather_for_generation --use_transformers_* --transformers_continuous_batching_config
        --dataset_num_proc --ignore_bias_buffers""",
    common.RUN_KEEPS_LOGS: """
        --log_completions* --log_multimodal --log_unique_prompts --num_completions_to_print""",
    "it only changes how the logits are rounded": "--cast_lm_head_to_fp32",
    "rlctl has no dropout": "--disable_dropout",
    "the reference model is never updated": "--sync_ref_model --ref_model_*",
    "only other losses read it": "--sapo_* --vespo_*",
    "the entropy coefficient is constant": "--entropy_coef_* --entropy_target",
    "TRL's commands have no tools": "--max_tool_calling_iterations",
}


def convert(flags: Arguments, recipe: RecipeBuilder) -> None:
    if recipe.get("algorithm.kl_coef") or recipe.get("algorithm.beta"):
        flags.allow_only("--sync_ref_model", False, "rlctl's reference model stays the starting model")
    common.check_unmapped(flags, _FIXED, _UNNEEDED)
    unmapped.convert(flags, recipe)
