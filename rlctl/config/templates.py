"""The starter recipes that `rlctl init` writes. Their comments are the schema's descriptions."""

import textwrap
from typing import Any, Literal, get_args, get_origin

import tomlkit

from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.descriptions import described_fields
from rlctl.config.keys import REWARD_TYPES, TABLES
from rlctl.config.schema.teacher import Teacher
from rlctl.fields import Table

MARK = "<- yours"
_MARKED_KEYS = (
    *("model.path", "teacher.path", "data.train", "data.eval", "data.system", "data.response_key"),
    *("rollout.max_response_tokens", "reward.type"),
)


def starter_recipe(algorithm: str) -> str:
    settings = ALGORITHM_TYPES[algorithm]
    tables = {"model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "algorithm": {}} | settings.template
    tables["algorithm"] = {"type": algorithm} | tables["algorithm"]
    models: dict[str, type[Table]] = TABLES | {
        "algorithm": settings,
        "teacher": Teacher,
        "reward": REWARD_TYPES["math"],
    }
    lines = [
        f"# {settings.template_note}",
        f'# To make it your own, start with the lines marked "{MARK}".',
        "# `rlctl check FILE` shows the plan, and `rlctl submit FILE --follow` runs it.",
    ]
    for name, values in tables.items():
        lines += ["", f"[[{name}]]" if name in ("teacher", "reward") else f"[{name}]"]
        for key, value in values.items():
            lines += _comment(_description(models[name], key, value))
            mark = f"  # {MARK}" if f"{name}.{key}" in _MARKED_KEYS else ""
            lines.append(f"{key} = {_toml(value)}{mark}")
    return "\n".join(lines) + "\n"


def _description(model: type[Table], key: str, value: Any) -> str:
    if key == "type":
        others = f" The types are {', '.join(REWARD_TYPES)}." if model in REWARD_TYPES.values() else ""
        return f"{model.__doc__}{others}"
    field = described_fields(model)[key]
    description = f"{field.description}"
    if get_origin(field.annotation) is Literal:
        description += f" One of {', '.join(get_args(field.annotation))}."
    if not field.is_required() and field.default not in (value, None, []):
        description += f" Default: {_toml(field.default)}."
    return description


def _toml(value: Any) -> str:
    return str(tomlkit.item(value).as_string()).replace("e-0", "e-")


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(" ".join(text.split()), 108, break_on_hyphens=False)]
