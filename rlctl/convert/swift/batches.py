"""Converts ms-swift's batch arithmetic and sampling flags to `[rollout]` and the sizes in `[train]`."""

import math

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.swift import model
from rlctl.convert.swift.launch import Launch
from rlctl.convert.training_arguments.arguments import Arguments

_PER_DEVICE = "--per_device_train_batch_size"
_ACCUMULATION = "--gradient_accumulation_steps"
_GENERATION_SIZE = "--generation_batch_size"
_GENERATION_STEPS = "--steps_per_generation"
_DEFAULT_BATCH_SIZE = 16


def convert(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    per_device = flags.count(_PER_DEVICE, 1)
    micro_batch = per_device * launch.processes
    default = 1 if launch.kind == "grpo" else math.ceil(_DEFAULT_BATCH_SIZE / micro_batch)
    accumulation = flags.count(_ACCUMULATION, default)
    why = f"per device x processes x accumulation is {per_device} x {launch.processes} x {accumulation}"
    if launch.generates:
        _generation_batch(flags, recipe, launch, micro_batch, accumulation, why)
        _sampling(flags, recipe)
        return
    splitters = ("--sequence_parallel_size", "--deepspeed_autotp_size")  # their processes share each row
    sharing = math.prod(flags.count(name, 1) for name in splitters)
    if launch.processes % sharing:
        flags.refuse(flags.first_given(*splitters), f"it does not divide the {launch.processes} processes")
    size = max(1, micro_batch * accumulation // sharing)
    recipe.set("train.batch_size", size, _PER_DEVICE, _ACCUMULATION, *splitters, why=why)


def _generation_batch(
    flags: Arguments, recipe: RecipeBuilder, launch: Launch, micro_batch: int, accumulation: int, why: str
) -> None:
    """Make a step of what ms-swift generates at once. Its batch sizes count completions, not prompts."""
    completions = flags.count(_GENERATION_SIZE, micro_batch * flags.count(_GENERATION_STEPS, accumulation))
    sizes = _GENERATION_SIZE, _GENERATION_STEPS
    if completions != micro_batch * flags.count(_GENERATION_STEPS, completions // micro_batch):
        flags.refuse(_GENERATION_SIZE, f"it must be {_GENERATION_STEPS} times {micro_batch}, in ms-swift too")
    per_update = micro_batch * accumulation
    if completions % per_update:
        cause = f"an update of {per_update} completions would span several steps of {completions}"
        flags.refuse(flags.first_given(*sizes), f"{cause}. Make a step a multiple of an update")
    group = flags.count("--num_generations", 8) if launch.kind == "grpo" else 1
    is_known = flags.refused.keys().isdisjoint(("NNODES", "NPROC_PER_NODE", _PER_DEVICE, _ACCUMULATION))
    if is_known and completions % group:
        cause = f"{group} does not divide a step's {completions} completions ({why}), in ms-swift either"
        flags.refuse("--num_generations", cause)
    prompts = max(1, completions // group)
    recipe.set("rollout.prompts_per_step", prompts, *sizes, _PER_DEVICE, _ACCUMULATION, why=why)
    recipe.set("train.updates_per_step", max(1, completions // per_update), *sizes, _ACCUMULATION)
    if launch.kind == "gkd":
        recipe.set("rollout.samples_per_prompt", 1)
        return
    recipe.set("rollout.samples_per_prompt", group, "--num_generations")
    recipe.copy("train.epochs_per_step", flags.count, "--num_iterations")
    if recipe.get("data.eval"):
        flag = flags.first_given("--num_generations_eval", "--num_generations")
        recipe.copy("eval.samples_per_prompt", flags.count, flag, group)


def _sampling(flags: Arguments, recipe: RecipeBuilder) -> None:
    limit = flags.first_given("--response_length", "--max_new_tokens", "--max_completion_length")
    recipe.copy("rollout.max_response_tokens", flags.count, limit, 512)
    recipe.copy("rollout.temperature", flags.number, "--temperature", 0.9)
    is_old = model.is_version_3(flags)
    for key, flag, value in (
        ("top_p", "--top_p", flags.number("--top_p", 0.9 if is_old else 1.0)),
        ("top_k", "--top_k", max(0, flags.integer("--top_k", 50 if is_old else 0))),
    ):
        why = "the default of ms-swift 3, which has --train_type" if flag not in flags.given else ""
        if is_old or flag in flags.given:
            recipe.set(f"rollout.{key}", value, flag, why=why)
    recipe.copy("rollout.min_p", flags.number, "--min_p")
    recipe.set("rollout.stop", flags.texts("--stop_words") or None, "--stop_words")
    flags.allow_only("--repetition_penalty", 1, "rlctl samples with no repetition penalty")
    flags.allow_only("--structured_outputs_regex", None, "rlctl has no constrained decoding")
    flags.allow_only("--deepspeed_autotp_size", 1, "its batches are not converted for a run that samples")
