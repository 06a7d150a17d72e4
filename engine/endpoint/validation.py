"""Validates the JSON objects of a request. Each field is honoured, has no effect, or is refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta

from rlctl.engine.endpoint.types import ApiError

MAX_MESSAGES = 32_768
_MAX_QUOTED_CHARS = 200

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
TokenLimit = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopP = Annotated[float, Meta(gt=0, le=1)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]


class Schema(msgspec.Struct, forbid_unknown_fields=True):
    """A JSON object, in which a null counts as absent.

    An object that has only the struct's fields is validated wholly inside msgspec, several times faster.
    So the struct also declares the fields without effect that clients send in every message.
    """

    ignored: ClassVar[frozenset[str]] = frozenset()
    """The fields that have no effect on the result."""
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """For each field that cannot be honoured, the values that ask for nothing."""
    nested: ClassVar[Mapping[str, type["Schema"]]] = {}
    """The schema of each field that holds an object or a list of objects."""


S = TypeVar("S", bound=Schema)


def parse(schema: type[S], value: Any, place: str) -> S:
    """Validate `value`, which is at `place` in the request. The place of the whole request is empty."""
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError:
        pass
    fields: dict[str, Any] = {}
    for name, field in _as_object(value, place).items():
        if field is None or name in schema.ignored:
            continue
        if name in schema.neutral:
            if field not in schema.neutral[name]:
                raise unsupported(_join(place, name), _fix(schema.neutral[name]))
        elif name in schema.nested:
            parse_nested = parse_each if isinstance(field, list) else parse
            fields[name] = parse_nested(schema.nested[name], field, _join(place, name))
        elif name in schema.__struct_fields__:
            fields[name] = field
        else:
            param = _join(place, name[:_MAX_QUOTED_CHARS])
            raise ApiError(f"Unknown parameter {param!r}. Remove it.", param=param, code="unknown_parameter")
    try:
        return msgspec.convert(fields, schema)
    except msgspec.ValidationError as error:
        raise _from_msgspec(error, place) from None


def parse_each(schema: type[S], values: list[Any], place: str) -> list[S]:
    try:
        return msgspec.convert(values, list[schema])  # type: ignore[valid-type]
    except msgspec.ValidationError:
        return [parse(schema, value, f"{place}[{index}]") for index, value in enumerate(values)]


def type_of(value: Any, place: str, supported: tuple[str, ...], default: str | None = None) -> str:
    """Return the `type` of an object, which must be among `supported`."""
    kind = _as_object(value, place).get("type") or default
    if not isinstance(kind, str):
        raise invalid(f"{place}.type", f"expected one of {', '.join(supported)}")
    if kind not in supported:
        raise unsupported(
            f"{place}.type", f"It is {kind[:_MAX_QUOTED_CHARS]!r}. Use only {', '.join(supported)}."
        )
    return kind


def unsupported(param: str, fix: str) -> ApiError:
    return ApiError(f"rlctl cannot honour {param!r}. {fix}", param=param, code="unsupported_parameter")


def invalid(param: str, cause: str) -> ApiError:
    return ApiError(f"Invalid {param!r}: {cause}.", param=param, code="invalid_value")


def _as_object(value: Any, place: str) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    raise invalid(place, "expected an object") if place else ApiError("The request must be a JSON object.")


def _join(place: str, name: str) -> str:
    return f"{place}.{name}" if place else name


def _fix(neutral: tuple[Any, ...]) -> str:
    if not neutral:
        return "Remove it."
    return f"Remove it, or set it to {msgspec.json.encode(neutral[0]).decode()}."


def _from_msgspec(error: msgspec.ValidationError, place: str) -> ApiError:
    """msgspec gives the field only in its message, as in "Expected `int`, got `str` - at `$.n`"."""
    text = str(error)
    if text.startswith("Object missing required field"):
        param = _join(place, text.split("`")[1])
        return ApiError(f"Missing parameter {param!r}.", param=param, code="missing_required_parameter")
    cause, _, path = text.rpartition(" - at `$.")
    cause = cause[:1].lower() + cause[1:_MAX_QUOTED_CHARS]
    return invalid(_join(place, path.rstrip("`")), cause)
