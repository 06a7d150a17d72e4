"""The user's reward function: copying it into a run, loading it, and reading what it returns."""

import asyncio
import importlib.util
import inspect
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlctl.engine.rewards.graders import Case, Grade, Grader
from rlctl.recipe_rewards import PythonReward
from rlctl.text import whole_words


def load(reward: PythonReward) -> Grader:
    path = Path(reward.path)
    sys.path.insert(0, str(path.parent))
    # Its own name where that is free, so that a file called math.py does not replace the library.
    name = path.stem if path.stem not in sys.modules else "rlctl_user_reward"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path.name} is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function = getattr(module, reward.function, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise ImportError(
            f"{path.name} has no function {reward.function!r}; it has: {', '.join(own) or 'none'}"
        )
    loop = asyncio.new_event_loop()  # one for all calls, so that the function can keep a client

    def grade(case: Case) -> Grade:
        result = function(solution_str=case.response, **case.truth._asdict(), **reward.kwargs)
        return _read(loop.run_until_complete(result) if inspect.isawaitable(result) else result)

    return grade


def _read(result: Any) -> Grade:
    """A number, a (number, metadata) pair, or a dict with `score`. Other finite numbers are logged."""
    value = result
    extras: Mapping[Any, Any] = {}
    if isinstance(result, Mapping):
        value, extras = result.get("score"), {key: inner for key, inner in result.items() if key != "score"}
    elif isinstance(result, tuple | list) and len(result) in (1, 2):
        value, extras = result[0], result[-1] if isinstance(result[-1], Mapping) else {}
    if (number := _finite(value)) is None:
        shown = whole_words(repr(result), 200)
        cause = f"it returned {shown}, and not a finite number or a dict with one as 'score'"
        return Grade(0.0, {}, cause)
    numbers = {str(key).encode(errors="replace").decode(): _finite(inner) for key, inner in extras.items()}
    feedback, answer = extras.get("feedback"), extras.get("pred")
    return Grade(
        number,
        {key: inner for key, inner in numbers.items() if inner is not None},
        feedback=feedback.encode(errors="replace").decode() if isinstance(feedback, str) else None,
        answer=str(answer).encode(errors="replace").decode()
        if answer is not None
        else ""
        if "pred" in extras
        else None,
    )


def _finite(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
