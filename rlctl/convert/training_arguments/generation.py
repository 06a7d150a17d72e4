"""Converts the generation batch of TRL's GRPO trainer, which ms-swift's extends, to a step's sizes."""

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments

PER_DEVICE, ACCUMULATION = "--per_device_train_batch_size", "--gradient_accumulation_steps"
_SIZE, _STEPS, _GROUP = "--generation_batch_size", "--steps_per_generation", "--num_generations"
_PROCESSES = "Check the number of processes"


def set_batch_sizes(
    flags: Arguments, recipe: RecipeBuilder, micro_batch: int, accumulation: int, group: int, iterations: int
) -> None:
    """Make a step of one generation batch and all its updates.

    The trainers' sizes count completions, and `micro_batch` is that of all processes together.
    """
    per_update = micro_batch * accumulation
    from_steps = micro_batch * flags.count(_STEPS, accumulation)
    generated = flags.count(_SIZE, from_steps)
    given = [flag for flag in (_SIZE, _STEPS) if flags.value(flag)]
    is_known = flags.refused.keys().isdisjoint(("NNODES", "NPROC_PER_NODE", PER_DEVICE, ACCUMULATION))
    if _STEPS in given and generated != from_steps:
        flags.refuse(_SIZE, f"{_STEPS} gives {from_steps}. {_PROCESSES}")
    if is_known and generated % group:
        culprit = _GROUP if flags.value(_GROUP) else (*given, PER_DEVICE)[0]
        why = f"{generated} completions are no whole number of groups of {group}"
        fix = _PROCESSES
        if flags.tool == "TRL" and not given:
            fix += f", or set {PER_DEVICE} {group}, as Unsloth does by itself"
        flags.refuse(culprit, f"{why}, in {flags.tool} either. {fix}")
    if generated % per_update and (per_update % generated or iterations > 1):
        why = f"updates of {per_update} completions do not line up with batches of {generated}"
        flags.refuse(given[0], why)
    elif generated < per_update:
        recipe.differs(
            f"an update's {per_update} completions are normalized together, not {generated} at a time."
        )
    sources = PER_DEVICE, ACCUMULATION, _SIZE, _STEPS
    completions = max(generated, per_update)
    why = f"{completions} completions"
    recipe.set("rollout.prompts_per_step", max(1, completions // group), *sources, why=why)
    recipe.set("rollout.samples_per_prompt", group, _GROUP)
    if generated >= 2 * per_update:
        recipe.set("train.updates_per_step", generated // per_update, *sources)
        recipe.differs(
            f"a mini-batch is consecutive completions, with its own mean. {flags.tool}'s split may differ."
        )
    if iterations > 1:
        recipe.set("train.epochs_per_step", iterations, "--num_iterations")


def set_eval_group(flags: Arguments, recipe: RecipeBuilder) -> None:
    if recipe.get("data.eval"):
        flag = flags.first_given("--num_generations_eval", _GROUP)
        recipe.copy("eval.samples_per_prompt", flags.count, flag, recipe.get("rollout.samples_per_prompt"))


def note_context_limit(flags: Arguments, recipe: RecipeBuilder, flag: str) -> None:
    """Point out a vLLM context that ends a completion before the completion's own limit does."""
    needed = recipe.get("data.max_prompt_tokens") + recipe.get("rollout.max_response_tokens")
    if (limit := flags.count(flag, needed)) < needed:
        recipe.differs(f"a completion is not cut short where it and its prompt reach {flag}, {limit} tokens.")
