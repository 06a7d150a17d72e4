"""The keys that place a run on devices and lay it out over them. No checkpoint depends on these keys."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

_POOL_KEYS = "devices_per_node|tensor_parallel|pipeline_parallel|expert_parallel|memory_share"
_LAYOUT_KEY = re.compile(
    r"resources\.\w+"
    r"|train\.(sharding|context_parallel|expert_parallel|offload)"
    rf"|(rollout|(teacher|reward)\.\d+)\.({_POOL_KEYS})"
)


def is_layout_key(key: str) -> bool:
    return bool(_LAYOUT_KEY.fullmatch(key))


def sets_layout(override: str) -> bool:
    """Tell whether the key of a `KEY=VALUE` is a layout key."""
    return is_layout_key(override.partition("=")[0].strip())


def layout_of(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the layout keys that a recipe's table has, with their values."""
    return {key: value for key, value in _entries(table) if is_layout_key(key)}


def _entries(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, section in table.items():
        if isinstance(section, list):
            yield from _entries({f"{name}.{index}": item for index, item in enumerate(section)})
        elif isinstance(section, dict):
            yield from ((f"{name}.{key}", value) for key, value in section.items())


def with_layout(table: dict[str, Any], layout: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a recipe's table that has these values for some of its layout keys."""
    table = copy.deepcopy(table)
    for key, value in layout.items():
        name, *index, inner = key.split(".")
        section = table[name][int(index[0])] if index else table[name]
        section[inner] = value
    return table
