"""Rewards that need no process of their own. Starting two of those is a third of a tiny run's time."""

import json
import runpy
import textwrap
from pathlib import Path
from unittest import mock

from rlctl.engine.rewards.process_pool import ProcessPool
from rlctl.rewards import user_function
from rlctl.rewards.types import RewardInput, RewardOutput

_sources = set()
_start_in_a_process, _score_in_a_process = ProcessPool.start, ProcessPool.score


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


async def _start(pool):
    """Build a pure reward in this process, leaving `sys.path` and `sys.modules` alone."""
    if not _is_pure(pool._reward):
        await _start_in_a_process(pool)
        return
    with mock.patch.object(
        user_function, "load_callable", lambda path, name: runpy.run_path(str(path))[name]
    ):
        pool.pure_function = pool._reward.build(pool._max_response_tokens)
    pool.signature = user_function.signature_of(pool.pure_function)


async def _score(pool, samples):
    if not hasattr(pool, "pure_function"):
        return await _score_in_a_process(pool, samples)
    samples = [RewardInput.from_json(values) for values in _through_json(samples)]
    outputs = user_function.score_batch(pool.pure_function, samples)
    return [RewardOutput(*values) for values in _through_json(outputs)]


def in_this_process():
    """A context in which pools call the pure rewards directly. Any other reward still gets its processes."""
    return mock.patch.multiple(ProcessPool, start=_start, score=_score)
