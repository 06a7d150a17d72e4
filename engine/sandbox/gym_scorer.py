"""Runs one of reasoning-gym's scorers inside the sandbox, since some of them `eval` the model's answer.

This file also runs on sandbox servers, so it imports only reasoning-gym and the standard library of Python
3.10.
"""

import contextlib
import dataclasses
import datetime
import json
import os
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any

READY = "ready\n"
"""What the scorer prints before it touches the answer, so that a later failure is the answer's."""
_Scorer = Callable[[str, dict[str, Any]], float]
_TAG = "$type"
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_NUMBERS: dict[str, Callable[[Any], Any]] = {"Fraction": Fraction, "Decimal": Decimal, "complex": complex}


def tagged(value: Any) -> Any:
    """Convert a task's entry to JSON values, with a tag on each value whose type JSON lacks."""
    kind = type(value).__name__
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: tagged(item) for key, item in value.items()}
        return {_TAG: "dict", "value": [[tagged(key), tagged(item)] for key, item in value.items()]}
    if isinstance(value, list):
        return [tagged(item) for item in value]
    if kind in _COLLECTIONS:
        return {_TAG: kind, "value": [tagged(item) for item in value]}
    if kind in _NUMBERS:
        return {_TAG: kind, "value": str(value)}
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return tagged(value.tolist())
    return value if value is None or isinstance(value, str | int | float) else str(value)


def untagged(fields: dict[str, Any]) -> Any:
    """Undo `tagged` for one object. This is an `object_hook` for `json.loads`."""
    if _TAG not in fields:
        return fields
    return (_COLLECTIONS | _NUMBERS | {"dict": dict})[fields[_TAG]](fields["value"])


def create_dataset(task: str, settings: dict[str, str], seed: int, size: int) -> Any:
    """Create a task's dataset. Each setting is text, which is read as the type of its default."""
    from reasoning_gym import factory

    config = factory.DATASETS[task][1]()
    defaults = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    values = {key: _parse(key, text, defaults[key]) for key, text in settings.items()}
    return factory.create_dataset(task, seed=seed, size=size, **values)


def _parse(key: str, text: str, default: Any) -> Any:
    if isinstance(default, datetime.date | datetime.time):
        return type(default).fromisoformat(text)
    if isinstance(default, str):
        return text
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        value = text
    if isinstance(default, tuple) and isinstance(value, list):
        return tuple(value)
    is_number = isinstance(default, float) and type(value) is int
    if not (default is None or value is None or is_number or type(value) is type(default)):
        raise ValueError(f"{key} is {text}, and should be like {json.dumps(default, default=str)}")
    return value


@cache
def _scorer(task: str, settings: str) -> _Scorer:
    dataset = create_dataset(task, json.loads(settings), seed=0, size=1)
    # A bare `eval` sees the scorer's variables, so that `entry["answer"]` would be a right answer.
    vars(sys.modules[type(dataset).__module__])["eval"] = lambda source, *scopes: eval(
        source, *(scopes or [{}])
    )
    scorer: _Scorer = dataset.score_answer
    return scorer


def preload(tasks: list[tuple[str, dict[str, str]]]) -> None:
    """Do in the fork server what every score would otherwise repeat: imports take seconds."""
    import reasoning_gym  # noqa: F401
    import sympy

    sympy.simplify(sympy.parse_expr("(x + 1)**2 - sin(x)"))  # it imports much more on its first use
    for task, settings in tasks:
        with contextlib.suppress(Exception):  # each score then reports the error
            _scorer(task, json.dumps(settings))


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _restored(scorer: _Scorer, entry: dict[str, Any]) -> dict[str, Any]:
    """Return a saved entry in a form whose own answer is right. A file has lists where a task had tuples."""
    for form in (entry, _with_tuples(entry)):
        with contextlib.suppress(Exception):
            if entry["answer"] is None or scorer(entry["answer"], form) == 1:
                return form
    raise ValueError("the row's own answer is not right, so its metadata or the task's settings differ")


def main() -> None:
    """Read an answer and its problem from stdin, and print the score."""
    answer, problem = json.load(sys.stdin)
    problem = json.loads(problem, object_hook=untagged)
    scorer = _scorer(problem["task"], json.dumps(problem["settings"]))
    results = os.dup(1)
    os.dup2(2, 1)  # what an evaluated answer prints is no score
    entry = _restored(scorer, problem["entry"]) if problem.get("is_saved") else problem["entry"]
    os.write(results, READY.encode())
    os.write(results, repr(float(scorer(answer, entry))).encode())
    os._exit(0)  # an orderly exit, with this many modules, takes longer than most scorers
