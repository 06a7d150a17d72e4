"""What rlctl says about a key of a recipe that the schema refuses."""

import difflib
import re
from typing import Any

from pydantic import ValidationError

from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.recipe import Recipe
from rlctl.config.schema.guard import Guard
from rlctl.config.schema.teacher import Teacher
from rlctl.config.schema.tool import Tool
from rlctl.fields import Table, tables_by_type
from rlctl.rewards.registry import Reward

REWARD_TYPES, TOOL_TYPES = tables_by_type(Reward), tables_by_type(Tool)
_TYPES: dict[str, dict[str, Any]] = {"reward": REWARD_TYPES, "algorithm": ALGORITHM_TYPES, "tool": TOOL_TYPES}
_LISTS: dict[str, type[Table] | None] = {"guard": Guard, "teacher": Teacher, "reward": None, "tool": None}
TABLES: dict[str, type[Table]] = {
    name: field.annotation
    for name, field in Recipe.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Table)
}
_KEYS = [
    *Recipe.model_fields,
    *(f"{name}.{key}" for name in TABLES for key in TABLES[name].model_fields),
    *{f"algorithm.{key}": None for table in ALGORITHM_TYPES.values() for key in table.model_fields},
]
_REQUIRED = {"model": 'Add a [model] table with path = "...".'}
# What other trainers call rlctl's keys, where spelling alone would not find them.
_OTHER_NAMES = {
    "learning_rate": "train.lr",
    "max_steps": "train.steps",
    "num_generations": "rollout.samples_per_prompt",
    "max_new_tokens": "rollout.max_response_tokens",
    "max_tokens": "rollout.max_response_tokens",
}


def explain(error: ValidationError) -> tuple[str, str, str]:
    """The key, cause and fix of the first fault. A misspelt key comes before the one it leaves missing."""
    faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    fault, kind = faults[0], faults[0]["type"]
    parts = [str(part) for part in fault["loc"]]
    depth = 2 + (parts[0] in _LISTS)
    table, tagged = _LISTS.get(parts[0]) or TABLES.get(parts[0], Recipe), False
    if parts[0] in _TYPES and len(parts) > depth:  # pydantic puts the type among the keys
        table, tagged = _TYPES[parts[0]][parts.pop(depth - 1)], True
    if kind == "extra_forbidden":
        return ".".join(parts), *_unknown(parts, table)
    key = ".".join(parts[:depth])
    if kind == "missing":
        return key, "this is required", _REQUIRED.get(key, f"Add {parts[-1]} = ... to the table.")
    if kind in ("union_tag_invalid", "union_tag_not_found"):
        given = fault["input"].get("type") if isinstance(fault["input"], dict) else None
        cause = "this is required" if given is None else f"{given!r:.80} is no {parts[0]} type"
        return f"{key}.type", cause, f"Use one of: {', '.join(_TYPES[parts[0]])}."
    if key in _LISTS:
        return key, "expected a list of tables", f"Write [[{key}]], with two brackets."
    if kind in ("model_type", "model_attributes_type"):
        return (
            key,
            f"expected a table, got {fault['input']!r:.80}",
            f"Write [{parts[0]}], and its keys below.",
        )
    wishes = [one["msg"] for one in faults if one["loc"][: depth + tagged] == fault["loc"][: depth + tagged]]
    wish = " or ".join(dict.fromkeys(re.sub(r"^\w+ should ", "", message) for message in wishes))
    field = table.model_fields.get(key.rpartition(".")[2])
    meaning = " ".join((field.description or "").split()) if field else ""
    is_quoted = isinstance(fault["input"], str) and re.fullmatch(
        r"[-+]?\d[\d.e+-]*|true|false", fault["input"]
    )
    fix = "Write it without quotes." if is_quoted and "valid" in wish else "Change the value."
    return key, f"it should {wish}, but is {fault['input']!r:.80}", f"{fix} {meaning}".strip()


def _unknown(parts: list[str], table: type[Table]) -> tuple[str, str]:
    *parents, name = parts
    listed, owners = parts[0] in _LISTS, [t for t, one in ALGORITHM_TYPES.items() if name in one.model_fields]
    if parents == ["algorithm"] and owners:
        return "this algorithm has no such key", f"Remove it. It belongs to {', '.join(owners)}."
    if difflib.get_close_matches(name, ["extends"], 1, 0.8):
        return "there is no such key here", 'Write extends = "..." at the top of the file, before any table.'
    if name in ("top_k", "top_p", "min_p"):
        return (
            "rlctl samples from the whole distribution: cutting it would make every step off-policy",
            "Remove the key. Lower rollout.temperature for less varied replies.",
        )
    is_slip = difflib.get_close_matches(name, table.model_fields, 1, 0.85)  # such as step for steps
    if not is_slip and (elsewhere := [key for key in _KEYS if key.rpartition(".")[2] == name and not listed]):
        if name in _LISTS:
            return "this is a table of its own", f"Write [[{name}]], and its keys below."
        homes = [f"[{key.partition('.')[0]}]" if "." in key else "the top of the file" for key in elsewhere]
        return "this key belongs elsewhere", f"Move it to {' or '.join(homes)}: {', '.join(elsewhere)}."
    close = [".".join([*parents, key]) for key in difflib.get_close_matches(name, table.model_fields, 1, 0.5)]
    if name in _OTHER_NAMES and not listed:
        close = [_OTHER_NAMES[name]]
    fix = f"Did you mean {close[0]}?" if close else f"The keys here are: {', '.join(table.model_fields)}."
    return "there is no such key", fix


def wants_text(key: str) -> bool:
    """Whether a key takes only text, so that `--set name=007` stays as typed."""
    parts = key.split(".")
    if parts[:2] == ["env", "set"]:
        return len(parts) == 3
    if parts[0] in _LISTS:
        texts = ("name", "pattern", "path", "function", "revision", "label", "model", "prompt", "class_name")
        return len(parts) == 3 and parts[2] in texts
    return key in ("name", "model.path", "model.revision", "data.system") or bool(
        re.fullmatch(r"data\.\w+_key|algorithm\.(\w+_template|cache|process_reward|seed_tasks)", key)
        or re.fullmatch(r"tracking\.(tensorboard|wandb_project|wandb_entity)", key)
    )
