"""The process that generates reasoning-gym's rows: requests on stdin, and a line of JSON for each row.

If a request fails, the last line of stderr has the cause and the fix.
"""

import dataclasses
import difflib
import json
import os
import random
import signal
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from reasoning_gym.factory import DATASETS

from rlctl.engine.sandbox import gym_scorer
from rlctl.errors import BadInput, describe
from rlctl.system.user_code import die_with_the_parent

_ROW_SECONDS = 120


class _TooSlow(BaseException):
    """Not an `Exception`, which generators catch to try again."""


def _require_known(task: str, settings: dict[str, str]) -> None:
    tasks = sorted(DATASETS.keys() - {"composite"})  # a list with data.weights mixes tasks
    if task not in tasks:
        similar = difflib.get_close_matches(task[:80], tasks, n=1)
        fix = f"Did you mean {similar[0]}?" if similar else f"The tasks are: {', '.join(tasks)}."
        raise BadInput(task, "there is no such task", fix)
    keys = [field.name for field in dataclasses.fields(DATASETS[task][1])]
    for key in settings:
        if key not in keys:
            raise BadInput(task, f"the task has no setting {key!r:.80}", f"It has: {', '.join(keys)}.")


def _seed_global_generators(seed: int) -> None:
    """Seed what some tasks use beside their own generator."""
    random.seed(seed)
    np.random.seed(seed)


def _plain(value: Any) -> Any:
    """Convert metadata to the nearest JSON values, for templates, `eval.group_by` and Python rewards."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _rows(task: str, settings: dict[str, str], seed: int, size: int) -> Iterator[dict[str, Any]]:
    _require_known(task, settings)
    _seed_global_generators(seed)
    dataset = gym_scorer.create_dataset(task, settings, seed, size)
    for index in range(size):
        signal.alarm(_ROW_SECONDS)
        _seed_global_generators(seed + index)
        entry = dataset[index]
        problem = {"task": task, "settings": settings, "entry": gym_scorer.tagged(entry)}
        yield _plain(entry) | {"data_source": task, "reasoning_gym": json.dumps(problem)}


def _give_up(*_: object) -> None:
    raise _TooSlow


def main() -> None:
    die_with_the_parent()
    signal.signal(signal.SIGALRM, _give_up)
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some generators print
        try:
            for request in json.load(sys.stdin):
                for row in _rows(*request):
                    print(json.dumps(row), file=output)
        except BadInput as error:
            sys.exit(json.dumps([error.cause, error.fix]))
        except _TooSlow:
            sys.exit(json.dumps([f"one row took over {_ROW_SECONDS} seconds", "Make the task smaller."]))
        except Exception as error:  # a task checks its settings with `assert`
            sys.exit(json.dumps([describe(error)[:300], "Change the task's settings, or its seed."]))


if __name__ == "__main__":
    main()
