"""Converts ms-swift's batch arithmetic and sampling flags to `[rollout]` and the sizes in `[train]`."""

import math

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.swift import model
from rlctl.convert.swift.launch import ROW_SPLITTERS, Launch
from rlctl.convert.training_arguments import generation
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.training_arguments.generation import ACCUMULATION, PER_DEVICE

_DEFAULT_BATCH_SIZE = 16


def convert(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    per_device = flags.count(PER_DEVICE, 1)
    micro_batch = per_device * launch.processes
    default = 1 if launch.kind == "grpo" else math.ceil(_DEFAULT_BATCH_SIZE / micro_batch)
    accumulation = flags.count(ACCUMULATION, default)
    why = f"per device x processes x accumulation is {per_device} x {launch.processes} x {accumulation}"
    if launch.generates:
        _generation_batch(flags, recipe, launch, micro_batch, accumulation)
        _sampling(flags, recipe)
        return
    sharing = math.prod(flags.count(name, 1) for name in ROW_SPLITTERS)
    if launch.processes % sharing:
        flags.refuse(
            flags.first_given(*ROW_SPLITTERS), f"it does not divide the {launch.processes} processes"
        )
    size = max(1, micro_batch * accumulation // sharing)
    recipe.set("train.batch_size", size, PER_DEVICE, ACCUMULATION, *ROW_SPLITTERS, why=why)


def _generation_batch(
    flags: Arguments, recipe: RecipeBuilder, launch: Launch, micro_batch: int, accumulation: int
) -> None:
    if launch.kind == "gkd":
        generation.set_batch_sizes(flags, recipe, micro_batch, accumulation, group=1, iterations=1)
        recipe.set("rollout.samples_per_prompt", 1, why="GKD does not read --num_generations")
        return
    group, iterations = flags.count("--num_generations", 8), flags.count("--num_iterations", 1)
    generation.set_batch_sizes(flags, recipe, micro_batch, accumulation, group, iterations)
    generation.set_eval_group(flags, recipe)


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
    common.note_truncation(recipe, "ms-swift always uses the full distribution.")
    recipe.set("rollout.stop", flags.texts("--stop_words") or None, "--stop_words")
    flags.allow_only("--repetition_penalty", 1, "rlctl samples with no repetition penalty")
    flags.allow_only("--structured_outputs_regex", None, "rlctl has no constrained decoding")
    flags.allow_only("--deepspeed_autotp_size", 1, "its batches are not converted for a run that samples")
