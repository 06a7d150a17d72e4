"""Converts the prompts, the batch sizes and the sampling settings of `grpo` and `rloo`."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.trl.first_row import first_row, set_chat_template
from rlctl.convert.trl.launch import count_processes

_MICRO_BATCH, _ACCUMULATION = "--per_device_train_batch_size", "--gradient_accumulation_steps"
_SIZE, _STEPS, _ITERATIONS = "--generation_batch_size", "--steps_per_generation", "--num_iterations"
_KWARGS = "--generation_kwargs"
# The names that transformers' `generate` and vLLM have for a key of `[rollout]`.
_GENERATION_KWARGS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "stop")},
    "stop_strings": "stop",
    "max_new_tokens": "max_response_tokens",
    "max_tokens": "max_response_tokens",
}
_TRUNCATION_OFF = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}


def convert(flags: Arguments, recipe: RecipeBuilder, command: str) -> None:
    _prompts(flags, recipe)
    _batch_sizes(flags, recipe, flags.count("--num_generations", 8 if command == "grpo" else 2))
    _sampling(flags, recipe)
    if recipe.get("data.eval"):
        flag = flags.first_given("--num_generations_eval", "--num_generations")
        recipe.copy("eval.samples_per_prompt", flags.count, flag, recipe.get("rollout.samples_per_prompt"))
    flags.skip(common.NO_EVALUATION, "--num_generations_eval")


def _prompts(flags: Arguments, recipe: RecipeBuilder) -> None:
    recipe.set("data.prompt_key", "prompt")
    set_chat_template(recipe, first_row(recipe), "prompt")
    kwargs = flags.mapping("--chat_template_kwargs")
    if not recipe.get("data.chat_template"):
        recipe.set("data.template_kwargs", kwargs or None, "--chat_template_kwargs")
    limit = flags.count("--max_prompt_length", None)  # only older versions of TRL, and Unsloth, have it
    why = "" if limit else "TRL has no limit"
    recipe.set("data.max_prompt_tokens", limit or common.UNLIMITED, "--max_prompt_length", why=why)
    if limit:
        recipe.differs(f"a prompt of over {limit} tokens is dropped and counted, and not truncated.")
    recipe.copy("data.shuffle", flags.boolean, "--shuffle_dataset", True)


def _batch_sizes(flags: Arguments, recipe: RecipeBuilder, group: int) -> None:
    """Convert TRL's sizes, which count completions. A step is one generation batch and all its updates."""
    micro_batch = flags.count(_MICRO_BATCH, 8) * count_processes(recipe)
    per_update = micro_batch * flags.count(_ACCUMULATION, 1)
    from_steps = micro_batch * flags.count(_STEPS, per_update // micro_batch)
    generated = flags.count(_SIZE, from_steps)
    iterations = flags.count(_ITERATIONS, 1)
    culprit = next((flag for flag in (_SIZE, _STEPS) if flags.value(flag)), _MICRO_BATCH)
    if flags.value(_STEPS) and generated != from_steps:
        flags.refuse(_SIZE, f"{_STEPS} gives {from_steps}. If TRL used several devices, add --num_processes")
    if generated % group:
        why = f"{generated} completions are no whole number of groups of {group}"
        flags.refuse(culprit, f"{why}. If TRL used several devices, add --num_processes")
    if generated % per_update and (per_update % generated or iterations > 1):
        flags.refuse(
            culprit, f"updates of {per_update} completions do not line up with batches of {generated}"
        )
    elif generated < per_update:
        recipe.differs(
            f"an update's {per_update} completions are normalized together, not {generated} at a time."
        )
    sources = _MICRO_BATCH, _ACCUMULATION, _SIZE, _STEPS
    completions = max(generated, per_update)
    why = f"{completions} completions"
    recipe.set("rollout.prompts_per_step", max(1, completions // group), *sources, why=why)
    recipe.set("rollout.samples_per_prompt", group, "--num_generations")
    if generated >= 2 * per_update:
        recipe.set("train.updates_per_step", generated // per_update, *sources)
        recipe.differs(
            "a mini-batch is consecutive completions, with its own denominator. TRL shuffles them."
        )
    if iterations > 1:
        recipe.set("train.epochs_per_step", iterations, _ITERATIONS)


def _sampling(flags: Arguments, recipe: RecipeBuilder) -> None:
    length = "--max_completion_length"
    if length in flags.given:
        flags.require(length, "rlctl needs a limit")
    recipe.copy("rollout.max_response_tokens", flags.count, length, 512)
    recipe.copy("rollout.temperature", flags.number, "--temperature", 1.0)
    for key, off in _TRUNCATION_OFF.items():
        value = max(0, flags.integer("--top_k", 0)) if key == "top_k" else flags.number(f"--{key}", off)
        if value != off:
            recipe.set(f"rollout.{key}", value, f"--{key}")
    for name, value in flags.mapping(_KWARGS).items():
        if name in _GENERATION_KWARGS:
            recipe.set(f"rollout.{_GENERATION_KWARGS[name]}", value, _KWARGS)
        else:
            flags.refuse(_KWARGS, f"rlctl has no equivalent of {name}")
    is_truncated = any(
        recipe.get(f"rollout.{key}") not in (None, off) for key, off in _TRUNCATION_OFF.items()
    )
    if is_truncated and not flags.boolean("--use_vllm", False):
        recipe.differs("a token is trained under the truncated distribution that it was sampled from.")
