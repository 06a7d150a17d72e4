"""Runs a plug-in step, and checks the advantages, state and metrics that it leaves."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

import torch

from rlctl.engine.algorithms.context import Rollout
from rlctl.engine.algorithms.experience import Experience, set_advantages
from rlctl.engine.algorithms.plugins.api import Run
from rlctl.engine.algorithms.plugins.functions import PluginFunction
from rlctl.engine.algorithms.rollouts import flatten, require_a_score
from rlctl.system.user_code import finite, format_user_error

_MAX_STATE_BYTES = 2**24


async def run_plugin_step(function: PluginFunction, run: Run) -> tuple[Experience, Any]:
    """Return what the step sampled and chose, and its state for the next step."""
    try:
        result = await _call(function, run)
    finally:
        # A lost worker, or a reward that always fails, is the cause, whatever the plug-in made of it.
        if run._failures:
            raise run._failures[0]
        groups = [[rollout for rollout, _ in group] for call in run._calls for group in call.groups or []]
        if groups:
            require_a_score(flatten(groups), run.step)
    state = _through_json(function, run.state)
    if not groups or any(call.groups is None for call in run._calls):
        raise function.error("a step must call run.sample(prompts), and await each such call")
    return Experience(groups, _chosen_rollouts(function, run), _metrics(function, result)), state


async def _call(function: PluginFunction, run: Run) -> Any:
    coroutine = function(run=run)
    try:
        with function.reporting_errors():
            return await coroutine
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise function.error(f"it awaited a task that it had cancelled: {format_user_error(error)}") from None


def _through_json(function: PluginFunction, state: Any) -> Any:
    """Return the state as a checkpoint would, so that a resumed run sees what an unbroken run does."""
    try:
        text = json.dumps(state, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise function.error(f"run.state must be JSON, to be saved ({error})") from None
    if len(text) > _MAX_STATE_BYTES:
        raise function.error("run.state may be at most 16 MiB of JSON")
    stored = json.loads(text)
    if stored != state:  # the key 7 would come back as "7", and never be found
        raise function.error("run.state must be JSON, to be saved: its keys are text, and it has no tuples")
    return stored


def _chosen_rollouts(function: PluginFunction, run: Run) -> list[Rollout]:
    """Copy the advantages that the plug-in set, and return the rollouts that have one."""
    chosen = []
    for call in run._calls:
        for rollout, completion in (pair for group in call.groups or [] for pair in group):
            if completion.advantage is None:
                continue
            if call.greedy:
                raise function.error("a greedy completion got an advantage, but is no sample of the policy")
            advantage = finite(completion.advantage)
            if advantage is None:
                raise function.error(f"an advantage is {completion.advantage!r:.80}, and not a finite number")
            set_advantages([rollout], [torch.tensor(advantage, dtype=torch.float64)])
            chosen.append(rollout)
    return chosen


def _metrics(function: PluginFunction, result: Any) -> dict[str, float]:
    if result is not None and not isinstance(result, Mapping):
        raise function.error(f"it returned {result!r:.80}, and not a dict of metrics or None")
    with function.reporting_errors():
        values = {name: float(value) for name, value in (result or {}).items()}
    return {function.metric_name(name): value for name, value in values.items()}
