"""Turns pydantic's validation errors into a key, a cause and a fix."""

import re
from difflib import get_close_matches

from pydantic import ValidationError

from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.descriptions import described_fields
from rlctl.config.keys import TABLE_LISTS, TABLES, TYPED_TABLES
from rlctl.config.recipe import Recipe
from rlctl.fields import Table

_KEYS = [
    *Recipe.model_fields,
    *(f"{name}.{key}" for name in TABLES for key in TABLES[name].model_fields),
    *dict.fromkeys(f"algorithm.{key}" for table in ALGORITHM_TYPES.values() for key in table.model_fields),
]
# What other trainers call rlctl's keys, where spelling alone would not find them.
_OTHER_NAMES = {
    "learning_rate": "train.lr",
    "max_steps": "train.steps",
    "num_generations": "rollout.samples_per_prompt",
    "max_new_tokens": "rollout.max_response_tokens",
    "max_tokens": "rollout.max_response_tokens",
    "max_completion_length": "rollout.max_response_tokens",
    "stop_strings": "rollout.stop",
    "num_train_epochs": "train.epochs",
    "lr_scheduler_type": "train.schedule",
    "save_steps": "checkpoint.every_steps",
    "eval_steps": "eval.every_steps",
    "max_prompt_length": "data.max_prompt_tokens",
    "r": "lora.rank",
    "load_in_4bit": 'model.quantization = "nf4"',
    "load_in_8bit": 'model.quantization = "int8"',
}
_NUMBER_OR_BOOL = re.compile(r"[-+]?\d[\d.e+-]*|true|false")


def explain(error: ValidationError) -> tuple[str, str, str]:
    """Return the key, cause and fix of the first fault. A misspelled key comes before a missing one."""
    faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    kind, location, given = faults[0]["type"], faults[0]["loc"], faults[0]["input"]
    parts = [str(part) for part in location]
    name = parts[0]
    depth = 3 if name in TABLE_LISTS else 2
    table = TABLE_LISTS.get(name) or TABLES.get(name, Recipe)
    key_location = location[:depth]
    if name in TYPED_TABLES and len(parts) > depth:  # pydantic puts the type among the keys
        table = TYPED_TABLES[name][parts.pop(depth - 1)]
        key_location = location[: depth + 1]
    if kind == "extra_forbidden":
        return ".".join(parts), *_explain_unknown_key(parts, table)

    key = ".".join(parts[:depth])
    if kind == "missing" and key == "model":
        return key, "this is required", 'Add a [model] table with path = "...".'
    if kind == "missing":
        return key, "this is required", f"Add {parts[-1]} = ... to the table."
    if kind in ("union_tag_invalid", "union_tag_not_found"):
        tag = given.get("type") if isinstance(given, dict) else None
        cause = "this is required" if tag is None else f"there is no {name} type {tag!r:.80}"
        return f"{key}.type", cause, f"Use one of: {', '.join(TYPED_TABLES[name])}."
    if key in TABLE_LISTS:
        return key, "expected a list of tables", f"Write [[{key}]], with two brackets."
    if kind in ("model_type", "model_attributes_type"):
        return key, f"expected a table, got {given!r:.80}", f"Write [{name}], and its keys below."

    # Each member of a union reports a fault of its own.
    messages = [fault["msg"] for fault in faults if fault["loc"][: len(key_location)] == key_location]
    expected = " or ".join(dict.fromkeys(re.sub(r"^\w+ should ", "", message) for message in messages))
    field = described_fields(table).get(key.rpartition(".")[2])
    description = " ".join((field.description or "").split()) if field else ""
    is_quoted = isinstance(given, str) and _NUMBER_OR_BOOL.fullmatch(given)
    fix = "Write it without quotes." if is_quoted and "valid" in expected else "Change the value."
    return key, f"it should {expected}, but is {given!r:.80}", f"{fix} {description}".strip()


def _explain_unknown_key(parts: list[str], table: type[Table]) -> tuple[str, str]:
    *parents, name = parts
    is_in_list = parts[0] in TABLE_LISTS
    owners = [algorithm for algorithm, settings in ALGORITHM_TYPES.items() if name in settings.model_fields]
    if parts == ["algorithm", "beta"] and "kl_coef" in table.model_fields:  # TRL's name
        return "this algorithm has no such key", "Did you mean algorithm.kl_coef, the KL term's weight?"
    if parents == ["algorithm"] and owners:
        return "this algorithm has no such key", f"Remove it. It belongs to {', '.join(owners)}."
    if get_close_matches(name, ["extends"], cutoff=0.8):
        return "there is no such key here", 'Write extends = "..." at the top of the file, before any table.'
    is_typo = get_close_matches(name, table.model_fields, cutoff=0.85)  # such as step for steps
    elsewhere = [key for key in _KEYS if key.rpartition(".")[2] == name]
    if elsewhere and not is_typo and not is_in_list:
        if name in TABLE_LISTS:
            return "this is a table of its own", f"Write [[{name}]], and its keys below."
        places = [f"[{key.partition('.')[0]}]" if "." in key else "the top of the file" for key in elsewhere]
        return "this key belongs elsewhere", f"Move it to {' or '.join(places)}: {', '.join(elsewhere)}."
    if name in _OTHER_NAMES and not is_in_list:
        fix = f"Did you mean {_OTHER_NAMES[name]}?"
    elif similar := get_close_matches(name, table.model_fields, cutoff=0.5):
        fix = f"Did you mean {'.'.join([*parents, similar[0]])}?"
    else:
        fix = f"The keys here are: {', '.join(table.model_fields)}."
    return "there is no such key", fix
