"""Looks up a recipe's keys in the schema, so that no loader lists the keys of an algorithm or a reward."""

from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.recipe import Recipe
from rlctl.config.schema.guard import Guard
from rlctl.config.schema.teacher import Teacher
from rlctl.config.schema.tool import Tool
from rlctl.fields import IsPath, Table, tables_by_type
from rlctl.rewards.registry import Reward

REWARD_TYPES = tables_by_type(Reward)
TOOL_TYPES = tables_by_type(Tool)
TYPED_TABLES: dict[str, dict[str, Any]] = {
    "reward": REWARD_TYPES,
    "algorithm": ALGORITHM_TYPES,
    "tool": TOOL_TYPES,
}
"""For each table whose key `type` decides its other keys, the class of each type."""
TABLES: dict[str, type[Table]] = {
    name: field.annotation
    for name, field in Recipe.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Table)
}
"""The tables that occur once and have no `type`."""
TABLE_LISTS: dict[str, type[Table] | None] = {
    "guard": Guard,
    "teacher": Teacher,
    "reward": None,
    "tool": None,
}
"""The tables that are written with two brackets. The class is None where `type` decides it."""


def find_field(table: str, key: str, table_type: object = None) -> FieldInfo | None:
    """Return the field of a key in the table with this name and `type`, or None if there is no such key.

    A file may inherit `type`, or `--set` may change it later. So if this type lacks the key, the first type
    that has the key counts.
    """
    if table in TYPED_TABLES:
        types = TYPED_TABLES[table]
        candidates = [types.get(str(table_type)), *types.values()]
    else:
        candidates = [TABLES.get(table) or TABLE_LISTS.get(table)]
    for candidate in candidates:
        if candidate and key in candidate.model_fields:
            field: FieldInfo = candidate.model_fields[key]
            return field
    return None


def path_marker(table: str, key: str, table_type: object = None) -> IsPath | None:
    """Return the `IsPath` marker of a key's type, or None if the key does not take paths."""
    field = find_field(table, key, table_type)
    if field is None:
        return None
    metadata = list(field.metadata)
    for member in get_args(field.annotation):  # pydantic leaves the metadata inside `X | None`
        metadata += getattr(member, "__metadata__", ())
    return next((marker for marker in metadata if isinstance(marker, IsPath)), None)


def takes_only_text(parts: list[str], table_type: object = None) -> bool:
    """Whether the dotted key with these parts takes nothing but a string."""
    field, inner_keys = field_of_dotted_key(parts, table_type)
    if field is None:
        return False
    annotation: Any = field.annotation
    for _ in inner_keys:
        if get_origin(annotation) is not dict:
            return False
        annotation = get_args(annotation)[1]
    return set(_alternatives(annotation)) - {NoneType} == {str}


def field_of_dotted_key(parts: list[str], table_type: object = None) -> tuple[FieldInfo | None, list[str]]:
    """Return the field that a key such as `reward.0.kwargs.x` is in, and the parts after that field."""
    table, *rest = parts
    if table in TABLE_LISTS:
        rest = rest[1:]
    if not rest:
        return Recipe.model_fields.get(table), []
    return find_field(table, rest[0], table_type), rest[1:]


def _alternatives(annotation: Any) -> Iterator[Any]:
    """Yield the members of a union, or a type that is no union, without their constraints."""
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    else:
        yield annotation
