"""What the recipe's tables are made of."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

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
    """As `Field(pattern=...)`, which takes 18 ms to compile 64 Unicode letters in every process.

    Here that is left until a name is wrong, or is not ASCII.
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
Sources = Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]

Rules = Iterator[tuple[object, str, str, str]]
"""Each has whether it is broken, and the place, cause and fix to give then."""
IdleKeys = Iterator[tuple[str, str, object, str]]
"""Each has a table, some of its keys, whether they have no effect, and why."""


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)
