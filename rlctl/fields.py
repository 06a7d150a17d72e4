"""The base class of the recipe's tables, and the types of their keys."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    WithJsonSchema,
)


def name_pattern(pattern: str) -> tuple[AfterValidator, WithJsonSchema]:
    """Constrain a string like `Field(pattern=...)`, but compile the pattern only when it is needed.

    pydantic takes 18 ms in every process to compile a pattern of 64 Unicode letters. A valid ASCII name never
    pays that.
    """

    def validate(name: str) -> str:
        if name.isascii() and re.fullmatch(pattern, name):
            return name
        return TypeAdapter[str](Annotated[str, Field(pattern=pattern)]).validate_python(name)

    return AfterValidator(validate), WithJsonSchema({"type": "string", "pattern": pattern})


Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1, le=2**31)]
Whole = Annotated[int, Field(ge=0, le=2**31)]
Window = Annotated[int, Field(ge=1, le=10_000)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, *name_pattern(r"^[\w.+-]{1,64}$")]
Argument = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Seconds = Annotated[float, Field(gt=0, le=86400)]
Url = Annotated[str, Field(pattern=r"^https?://[!-~]+$")]
LoneStringAsList = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
TextList = Annotated[list[Text], LoneStringAsList]

PathKind = Literal["file", "output", "command", "data", "model", "store"]


class IsPath(NamedTuple):
    """Marks a key's type as a path, which the loader makes absolute."""

    kind: PathKind
    """`output` is a folder that the run writes to, and `command` a list that begins with a program. `data`
    may also be a glob or a data set's name, and `model` a hub name or a run. Only these two may be URLs,
    and `store` must be a URL."""
    keywords: tuple[str, ...] = ()
    """The values that are not paths."""


FilePath = Annotated[Text, IsPath("file")]
OutputPath = Annotated[Text, IsPath("output")]
ModelPath = Annotated[Text, IsPath("model")]
StoreUrl = Annotated[Text, IsPath("store")]
DataPath = Annotated[Text, IsPath("data")]
DataPaths = Annotated[TextList, IsPath("data")]


class UnusedKeys(NamedTuple):
    """Keys of one table that have no effect in a recipe."""

    table: str
    keys: str
    """The names of the keys, separated by spaces."""
    reason: str


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


def tables_by_type(union: Any) -> dict[str, Any]:
    """Return the members of an annotated union of tables, by the value of their key `type`."""
    tables = get_args(get_args(union)[0])
    return {get_args(table.model_fields["type"].annotation)[0]: table for table in tables}


def has_duplicates(names: Collection[str]) -> bool:
    return len(set(names)) < len(names)
