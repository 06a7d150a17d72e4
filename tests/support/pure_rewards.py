"""Rewards that need no process of their own. Starting two of those is a third of a tiny run's time."""

import json
import runpy
import textwrap
from pathlib import Path
from unittest import mock

from rlctl.engine.rewards.pool import RewardPool
from rlctl.rewards import python
from rlctl.rewards.registry import build
from rlctl.rewards.types import RewardInput, RewardOutput, Truth

_sources = set()
_start_a_process = RewardPool._start


def pure(source):
    """Declare that a reward file keeps no state, has no side effect, and never raises or hangs."""
    _sources.add(textwrap.dedent(source))
    return source


def _is_pure(reward):
    if reward.type == "python":
        return reward.function == "compute_score" and Path(reward.path).read_text("latin-1") in _sources
    return reward.type in ("exact", "length")


def _through_json(value):
    return json.loads(json.dumps(value, default=str))


class _InThisProcess:
    """Answers as a reward process does, but leaves `sys.path` and `sys.modules` alone."""

    def __init__(self, reward, max_response_tokens):
        with mock.patch.object(python, "find", lambda path, name: runpy.run_path(str(path))[name]):
            self._grader = build(reward, max_response_tokens)

    async def ask(self, case, seconds):
        response, truth, *rest = _through_json(case)
        return RewardOutput(*_through_json(self._grader(RewardInput(response, Truth(*truth), *rest))))


async def _start(pool, index):
    reward = pool._rewards[index]
    if _is_pure(reward):
        return _InThisProcess(reward, pool._recipe.rollout.max_response_tokens)
    return await _start_a_process(pool, index)


def in_this_process():
    """A context in which pools call the pure rewards directly. Any other reward still gets its processes."""
    return mock.patch.object(RewardPool, "_start", _start)
