"""`reasoning-gym:NAME?KEY=VALUE&...`: rows that one of reasoning-gym's tasks generates."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from rlctl.engine.data.cells import parse_structure
from rlctl.engine.data.readers.rows import DataSource
from rlctl.errors import BadInput
from rlctl.rewards.types import Truth
from rlctl.system.environment import python

PREFIX = "reasoning-gym:"
MAX_ROWS = 100_000
_EVAL_SEEDS = 2**30
"""A task makes row N from its seed plus N, so evaluation rows start where no training row can reach."""
_DEFAULT_ROWS, _DEFAULT_EVAL_ROWS = 1000, 100
_FORM = f"Write {PREFIX}NAME, or {PREFIX}NAME?size=500&seed=1&KEY=VALUE with each key once."


class Request(NamedTuple):
    task: str
    settings: dict[str, str]
    """The task's own settings, as they were written."""
    seed: int
    size: int


def parse(key: str, entry: str) -> Request:
    """Parse an item of the recipe key `key`."""
    task, _, query = entry.removeprefix(PREFIX).partition("?")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    settings = {name.strip(): text.strip() for name, _, text in pairs}
    if len(settings) < len(pairs) or not all(settings.values()):
        raise BadInput(key, f"the settings of {entry} are not KEY=VALUE pairs", _FORM)

    def take(name: str, default: int, lowest: int, highest: int) -> int:
        text = settings.pop(name, str(default))
        if not (text.isdecimal() and len(text) < 20 and lowest <= int(text) <= highest):
            raise BadInput(key, f"{name} in {entry} is no number from {lowest} to {highest:,}", "Change it.")
        return int(text)

    is_eval = key == "data.eval"
    size = take("size", _DEFAULT_EVAL_ROWS if is_eval else _DEFAULT_ROWS, 1, MAX_ROWS)
    seed = take("seed", 0, 0, _EVAL_SEEDS - MAX_ROWS)
    return Request(task.strip(), settings, seed + _EVAL_SEEDS if is_eval else seed, size)


def require_installed(place: str) -> None:
    if not importlib.util.find_spec("reasoning_gym"):
        fix = (
            f"Run `{sys.executable} -m pip install reasoning-gym`, or install rlctl's `reasoning-gym` extra."
        )
        raise BadInput(place, "reasoning-gym is not installed", fix)


def generate(key: str, entries: Sequence[str]) -> dict[str, DataSource]:
    """Return the source of each entry that names a task. One process generates them all."""
    requests = {entry: parse(key, entry) for entry in entries if entry.startswith(PREFIX)}
    if not requests:
        return {}
    require_installed(key)
    # Some tasks iterate over sets of strings, and a process's hash seed is fixed when it starts.
    variables = {"PYTHONHASHSEED": "0", "TZ": "UTC", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    process = subprocess.run(
        python("rlctl.engine.data.sources.gym_process"),
        input=json.dumps(list(requests.values())).encode(),
        capture_output=True,
        env=os.environ | variables,
        check=False,
    )
    lines = process.stdout.splitlines()
    sources = {}
    for entry, request in requests.items():
        rows, lines = lines[: request.size], lines[request.size :]
        if len(rows) < request.size:
            raise _failure(key, entry, process)
        sources[entry] = DataSource(f"{entry} (evaluation)" if key == "data.eval" else entry, generated=rows)
        if request.task == "game_of_life_halting":
            sources[entry].add_note(
                "the scorer of reasoning-gym 0.1.25 gives any answer 1: use the reward exact"
            )
    return sources


def problem_of(truth: Truth) -> str | None:
    """Return the JSON that a row's scorer needs, or None if the row is not from reasoning-gym.

    A file of saved rows names the task in its metadata, and is scored with the task's default settings.
    """
    extra = truth.extra_info if isinstance(truth.extra_info, dict) else {}
    if isinstance(problem := extra.get("reasoning_gym"), str):
        return problem
    metadata = extra.get("metadata")
    if isinstance(metadata, str):
        metadata = parse_structure(metadata)
    if not isinstance(metadata, dict) or not isinstance(task := metadata.get("source_dataset"), str):
        return None
    answer = None if truth.ground_truth is None else str(truth.ground_truth)
    entry = {"answer": answer, "metadata": metadata}
    return json.dumps({"task": task, "settings": {}, "entry": entry, "is_saved": True}, default=str)


def require_problem(place: str, truth: Truth) -> None:
    if problem_of(truth) is None:
        fix = "Limit that reward with its `sources`. A saved row needs its `answer` and its `metadata`."
        raise BadInput(place, "the reward reasoning-gym cannot score it, since it names no task", fix)


def _failure(key: str, entry: str, process: subprocess.CompletedProcess[bytes]) -> BadInput:
    last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    try:
        cause, fix = json.loads(last_line)
    except (ValueError, TypeError):
        cause = f"its generator ended with status {process.returncode}: {last_line:.300}"
        fix = "Check the task's settings, and reasoning-gym's installation."
    return BadInput(key, f"{entry}: {cause}", fix)
