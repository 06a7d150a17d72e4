"""Converts the rows, the batch size and the loss of `sft` and `dpo`."""

from typing import Any

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments import losses
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.trl.first_row import first_row, set_chat_template

_ASSISTANT_ONLY, _COMPLETION_ONLY = "--assistant_only_loss", "--completion_only_loss"
_ONLY_COMPLETIONS = "rlctl trains only on completions"


def convert(flags: Arguments, recipe: RecipeBuilder, command: str, processes: int) -> None:
    recipe.set("algorithm.type", command, why=f"trl {command}")
    sizes = "--per_device_train_batch_size", "--gradient_accumulation_steps"
    batch_size = flags.count(sizes[0], 8) * flags.count(sizes[1], 1) * processes
    recipe.set("train.batch_size", batch_size, *sizes)
    _length_limit(flags, recipe)
    if flags.boolean("--activation_offloading", False):
        recipe.set("train.offload", ["activations"], "--activation_offloading")
    (_sft if command == "sft" else _dpo)(flags, recipe, first_row(recipe))


def _length_limit(flags: Arguments, recipe: RecipeBuilder) -> None:
    flag = flags.first_given("--max_length", "--max_seq_length")
    limit = flags.count(flag, None if flag in flags.given else 1024)
    recipe.set("data.max_example_tokens", limit or common.UNLIMITED, flag)
    if limit:
        recipe.differs(f"a row of over {limit} tokens is dropped and counted, and not truncated.")
    flags.skip("rlctl never truncates a row", "--truncation_mode", "--max_prompt_length")


def _sft(flags: Arguments, recipe: RecipeBuilder, row: dict[str, Any] | None) -> None:
    set_chat_template(recipe, row, "prompt")
    _check_trained_tokens(flags, recipe, row)
    if row and "prompt" in row:
        recipe.set("data.prompt_key", "prompt")
        recipe.set("data.response_key", "completion")
    template = flags.text("--chat_template_path", None)
    if template and not template.endswith((".jinja", ".j2")):
        flags.refuse("--chat_template_path", "rlctl takes a Jinja file, and adds no other model's tokens")
    elif not recipe.get("data.chat_template"):
        recipe.set("data.chat_template", template, "--chat_template_path")
    flags.choice("--loss_type", "nll", {"nll": None, "chunked_nll": None})
    why = "it makes a batch of more rows. Leave it out, and raise the batch size: rlctl never pads"
    flags.allow_only("--packing", False, why)
    flags.allow_only("--eos_token", None, "rlctl ends a completion with the model's own token")
    if flags.mapping("--dataset_kwargs").get("skip_prepare_dataset"):
        flags.refuse("--dataset_kwargs", "rlctl tokenizes the rows itself")
    flags.skip("nothing is packed", "--packing_strategy", "--eval_packing")
    flags.skip("the rows are shuffled for each epoch, as they are in TRL", "--shuffle_dataset")


def _check_trained_tokens(flags: Arguments, recipe: RecipeBuilder, row: dict[str, Any] | None) -> None:
    """Refuse rows of which TRL trains on the prompt too."""
    flags.allow_only(_COMPLETION_ONLY, True, f"{_ONLY_COMPLETIONS}, and never on prompts")
    is_masked = flags.boolean(_ASSISTANT_ONLY, False)
    text_column = flags.text("--dataset_text_field", "text")
    if row is None:
        if not is_masked:
            recipe.differs(f"{_ONLY_COMPLETIONS}. In rows of `messages`, TRL also trains on the other turns.")
    elif row.keys().isdisjoint(("prompt", "messages", "conversations")):
        why = (
            f"{_ONLY_COMPLETIONS}, so rows need `messages`, or `prompt` and `completion`, not `{text_column}`"
        )
        flags.refuse("--dataset_text_field", why)
    elif "prompt" not in row and not is_masked:
        flags.refuse(
            _ASSISTANT_ONLY, f"without it, TRL trains on every turn, and {_ONLY_COMPLETIONS}. Add it"
        )
    flags.skip(_ONLY_COMPLETIONS, _ASSISTANT_ONLY, _COMPLETION_ONLY, "--dataset_text_field")


def _dpo(flags: Arguments, recipe: RecipeBuilder, row: dict[str, Any] | None) -> None:
    set_chat_template(recipe, row, "chosen")
    losses.set_dpo_loss(flags, recipe)
    flags.allow_only("--use_weighting", False, "rlctl's DPO weights all pairs equally")
    flags.allow_only("--f_divergence_type", "reverse_kl", "rlctl's DPO has only the reverse KL divergence")
    others = "--label_smoothing", "--discopop_tau", "--f_alpha_divergence_coef"
    flags.skip("only other losses read it", *others)
    flags.skip(common.ONLY_TUNES_SPEED, "--precompute_ref_*")
