"""Converts the prompts, the batch sizes and the sampling settings of `grpo` and `rloo`."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments import generation
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.trl.first_row import first_row, set_chat_template

_KWARGS = "--generation_kwargs"
# The names that transformers' `generate` and vLLM have for a key of `[rollout]`.
_GENERATION_KWARGS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "stop")},
    "stop_strings": "stop",
    "max_new_tokens": "max_response_tokens",
    "max_tokens": "max_response_tokens",
}
_IDLE_KWARGS = ("use_cache", "cache_implementation", "disable_compile", "pad_token_id")
_USUAL_KWARGS = (("do_sample", True), ("repetition_penalty", 1), ("num_beams", 1))
_TRUNCATION_OFF = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}


def convert(flags: Arguments, recipe: RecipeBuilder, command: str, processes: int) -> None:
    _prompts(flags, recipe)
    generation.set_batch_sizes(
        flags,
        recipe,
        micro_batch=flags.count(generation.PER_DEVICE, 8) * processes,
        accumulation=flags.count(generation.ACCUMULATION, 1),
        group=flags.count("--num_generations", 8 if command == "grpo" else 2),
        iterations=flags.count("--num_iterations", 1),
    )
    _sampling(flags, recipe)
    generation.set_eval_group(flags, recipe)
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
            is_off = name == "top_k" and value == -1  # vLLM's way to write 0
            recipe.set(f"rollout.{_GENERATION_KWARGS[name]}", 0 if is_off else value, _KWARGS)
        elif name not in _IDLE_KWARGS and (name, value) not in _USUAL_KWARGS:
            flags.refuse(_KWARGS, f"rlctl has no equivalent of {name}")
    if flags.boolean("--use_vllm", False):
        generation.note_context_limit(flags, recipe, "--vllm_max_model_length")
    else:
        common.note_truncation(recipe, "Without vLLM, TRL uses the full distribution.")
