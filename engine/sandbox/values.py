"""Serializes plain data as JSON. Reading builds only the types listed here, so a value carries no code."""

import builtins
import collections
import datetime
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_LISTS: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset, collections.deque)}
_MAPS: dict[str, Any] = {cls.__name__: cls for cls in (collections.Counter, collections.OrderedDict, dict)}
_BY_PARTS: dict[Any, Callable[[Any], list[Any]]] = {
    complex: lambda value: [value.real, value.imag],
    range: lambda value: [value.start, value.stop, value.step],
    slice: lambda value: [value.start, value.stop, value.step],
    bytes: lambda value: [list(value)],
    bytearray: lambda value: [list(value)],
    Fraction: lambda value: [value.numerator, value.denominator],
    Decimal: lambda value: [str(value)],
    datetime.datetime: lambda value: [*value.timetuple()[:6], value.microsecond],
    datetime.date: lambda value: [value.year, value.month, value.day],
    datetime.timedelta: lambda value: [value.days, value.seconds, value.microseconds],
}
_CONSTRUCTORS = {kind.__name__: kind for kind in _BY_PARTS}
_TYPES = {
    cls.__name__: cls for cls in (type(None), bool, int, float, str, dict, *_LISTS.values(), *_BY_PARTS)
}
_JSON_INTEGERS = 2**63


def write(value: Any, fallback: Callable[[Any], list[Any]]) -> Any:
    """Encode a value. A subclass is encoded as its base class, and `fallback` encodes all other objects."""

    def each(items: Any) -> list[Any]:
        return [write(item, fallback) for item in items]

    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return value if abs(value) < _JSON_INTEGERS else ["int", hex(value)]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", type(value).__name__, value._fields, each(value)]
    for name, kind in _LISTS.items():
        if isinstance(value, kind):
            return [name, each(value)]
    for name, kind in _MAPS.items():
        if isinstance(value, kind):
            return [name, each(value.keys()), each(value.values())]
    if type(value) in _BY_PARTS and not getattr(value, "tzinfo", None):
        return [type(value).__name__, each(_BY_PARTS[type(value)](value))]
    if isinstance(value, type) and _TYPES.get(value.__name__) is value:
        return ["type", value.__name__]
    if isinstance(value, type) and issubclass(value, Exception):
        base = next(cls for cls in value.__mro__ if cls.__module__ == "builtins")
        return ["error", value.__module__, value.__name__, base.__name__]
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        content = write(value.tolist(), fallback)
        return ["array", content] if isinstance(value, numpy.ndarray) else content
    return fallback(value)


def read(data: Any, fallback: Callable[[list[Any]], Any]) -> Any:
    def each(items: list[Any]) -> list[Any]:
        return [read(item, fallback) for item in items]

    match data:
        case None | bool() | int() | float() | str():
            return data
        case ["int", digits]:
            return int(digits, 16)
        case ["namedtuple", name, fields, items]:
            return collections.namedtuple(name, fields, rename=True)(*each(items))
        case [name, items] if name in _LISTS:
            return _LISTS[name](each(items))
        case [name, keys, items] if name in _MAPS:
            return _MAPS[name](dict(zip(each(keys), each(items), strict=True)))
        case [name, parts] if name in _CONSTRUCTORS:
            return _CONSTRUCTORS[name](*each(parts))
        case ["type", name]:
            return _TYPES[name]
        case ["error", module, name, base]:
            return _error_class(module, name, base)
        case ["array", content]:
            import numpy

            return numpy.array(read(content, fallback))
    return fallback(data)


_errors: dict[tuple[str, str], type] = {}


def _error_class(module: str, name: str, base: str) -> type:
    """Return the standard exception class if it has been imported, and otherwise a class of the same name."""
    standard = sys.modules.get(module) if module.partition(".")[0] in sys.stdlib_module_names else None
    kind: type = getattr(standard, name, None) or getattr(builtins, base)
    if not issubclass(kind, Exception):
        raise TypeError(f"{name} is no error")
    return kind if kind.__name__ == name else _errors.setdefault((name, base), type(name, (kind,), {}))
