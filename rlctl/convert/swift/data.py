"""Converts how ms-swift turns a row into tokens: its columns, the system prompt, the template and limits."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.swift.launch import Launch
from rlctl.convert.training_arguments.arguments import Arguments, read_text
from rlctl.errors import BadInput

_PROMPT_COLUMNS = ("query", "messages", "prompt", "question", "problem")
_COLUMN_KEYS = {"solution": "answer_key", "response": "response_key", "rejected_response": "rejected_key"}
_OWN_TEMPLATE = "rlctl renders prompts with the model's chat template"
# These have a column of messages that ends with the solution, which rlctl would refuse as a prompt.
_SOLVED_PROBLEMS = ("hf:AI-MO/NuminaMath-TIR:train", "hf:AI-MO/NuminaMath-CoT:train")


def convert(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    _columns(flags, recipe, launch)
    _system(flags, recipe)
    _template(flags, recipe, launch)
    _length_limit(flags, recipe, launch)
    shufflers = (
        ["--dataset_shuffle"]
        if launch.kind == "grpo"
        else ["--dataset_shuffle", "--train_dataloader_shuffle"]
    )
    if not any([flags.boolean(name, True) for name in shufflers]):  # noqa: C419 (each flag must be read)
        recipe.set("data.shuffle", False, *shufflers)
    flags.skip("the rows are shuffled", "--dataset_shuffle", "--train_dataloader_shuffle")


def _columns(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    if launch.generates and recipe.get("data.train") in _SOLVED_PROBLEMS:
        recipe.set("data.prompt_key", "problem", "--dataset")
    read = {"grpo": ["solution"], "gkd": [], "sft": ["response"], "dpo": ["response", "rejected_response"]}
    for column, name in flags.mapping("--columns").items():
        if name in _PROMPT_COLUMNS:
            recipe.set("data.prompt_key", column, "--columns")
        elif name in read[launch.kind]:
            recipe.set(f"data.{_COLUMN_KEYS[name]}", column, "--columns")
        elif name not in list(_COLUMN_KEYS):
            flags.refuse("--columns", f"rlctl cannot rename {column}. Rename the column in the file")


def _system(flags: Arguments, recipe: RecipeBuilder) -> None:
    system = flags.text("--system", None)
    if system and system.endswith(".txt"):
        try:
            recipe.set("data.system", read_text(system).replace("\r\n", "\n"), "--system")
        except BadInput as error:
            flags.refuse("--system", f"{error.place}: {error.cause}. {error.fix}")
    elif system:
        recipe.set("data.system", system.replace("\\n", "\n"), "--system")


def _template(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    if not flags.boolean("--use_chat_template", True):
        recipe.set("data.chat_template", "none", "--use_chat_template")
    if template := flags.text("--template", None):
        if template in ("default", "dummy", "empty"):
            flags.refuse("--template", f"{_OWN_TEMPLATE}. Leave it out, and set data.chat_template")
        recipe.differs(f"{_OWN_TEMPLATE}, and not with ms-swift's {template}.")
    flags.skip(_OWN_TEMPLATE, "--template", "--template_backend", "--agent_template")
    switches = ("--enable_thinking", "--preserve_thinking")
    kwargs = {name[2:]: value for name in switches if (value := flags.boolean(name, None)) is not None}
    recipe.set("data.template_kwargs", kwargs or None, *switches)
    trained_turns = "default" if launch.kind == "sft" else "last_round"
    scales = flags.text("--loss_scale", trained_turns).split("+")
    allowed = {"default", "last_round"} if launch.generates else {trained_turns}
    if not set(scales) <= {*allowed, "ignore_empty_think"}:
        flags.refuse("--loss_scale", f'rlctl has only {trained_turns}. A turn with "loss": false is left out')
    elif "ignore_empty_think" in scales and not launch.generates:
        recipe.differs("an empty think block is trained on, unless the prompt has it: see enable_thinking.")


def _length_limit(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    key = "data.max_prompt_tokens" if launch.generates else "data.max_example_tokens"
    limit = flags.count("--max_length", None)
    why = "" if limit else "ms-swift's limit is the model's context"
    recipe.set(key, limit or common.UNLIMITED, "--max_length", why=why)
    flags.allow_only("--truncation_strategy", "delete", "rlctl drops a row that is too long. Give delete")
    flags.skip("rlctl drops a row that is too long", "--truncation_strategy")
    if limit and launch.kind == "grpo" and flags.value("--truncation_strategy") is None:
        recipe.differs(f"a prompt of over {limit} tokens is dropped, whereas ms-swift cuts off its start.")
