"""GRPO with some of its parts replaced by the user's."""

import asyncio
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from rlctl.config.recipe import Recipe
from rlctl.config.schema.plugin import Plugin
from rlctl.engine.algorithms.advantages import assign
from rlctl.engine.algorithms.context import Groups, Rollout, StepOutput, TrainingContext
from rlctl.engine.algorithms.grpo import Grpo
from rlctl.engine.algorithms.plugins.api import Run, is_sampling, own_failures_first, sampled_in
from rlctl.engine.algorithms.plugins.parts import OwnSurrogate, Part, advantages_by, forget_modules, parts
from rlctl.engine.algorithms.rollouts import step_output
from rlctl.run.folder import RunFolder
from rlctl.system.user_code import blame, finite

_MOST_STATE = 2**24


class Plugged(Grpo):
    def __init__(self, folder: RunFolder, settings: Plugin) -> None:
        super().__init__(folder)
        forget_modules()  # after a trainer was replaced, the plug-in starts as in a new attempt
        named = parts(settings, folder.code)
        self._own_step, self._own_advantage = named.get("step"), named.get("advantage")
        if "loss" in named:
            self.surrogate = OwnSurrogate(named["loss"])

    async def step(self, context: TrainingContext, recipe: Recipe, step: int) -> StepOutput:
        if self._own_advantage:
            self.estimate = partial(advantages_by, self._own_advantage, recipe.rollout.samples_per_prompt)
        if not (part := self._own_step):
            return await super().step(context, recipe, step)
        run = Run(context, recipe, step, self.state.get("plugin", {}), partial(self.draw, recipe))
        with own_failures_first(run):
            result = await _result_of(part, run)
        self.state["plugin"] = _as_stored(part, run.state)
        groups, chosen = _replies(part, run)
        metrics = _metrics(part, result) | await self.learn(context, recipe, step, chosen)
        return step_output(groups, metrics | self.epoch)


async def _result_of(part: Part, run: Run) -> Any:
    coroutine = part(run=run)
    try:
        with part.blamed():
            return await coroutine
    except asyncio.CancelledError as error:
        if (ours := asyncio.current_task()) and ours.cancelling():
            raise
        raise part.refusal(f"it awaited a task that it had cancelled: {blame(error)}") from None


def _as_stored(part: Part, state: Any) -> Any:
    """As a checkpoint gives it back, so that a resumed run sees what an unbroken one does."""
    try:
        text = json.dumps(state, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise part.refusal(f"run.state must be JSON, to be saved ({error})") from None
    if len(text) > _MOST_STATE:
        raise part.refusal("run.state may be at most 16 MiB of JSON")
    if (stored := json.loads(text)) != state:  # the key 7 would come back as "7", and never be found
        raise part.refusal("run.state must be JSON, to be saved: its keys are text, and it has no tuples")
    return stored


def _replies(part: Part, run: Run) -> tuple[Groups, list[Rollout]]:
    """All that were sampled, and those to train on, which are given their advantages."""
    if is_sampling(run) or not (groups := sampled_in(run)):
        raise part.refusal("a step must call run.sample(prompts), and await each such call")
    chosen = []
    for rollout, advantage, greedy in (one for group in groups for one in group):
        if advantage is None:
            continue
        if greedy:
            raise part.refusal("a greedy reply was given an advantage, but it is no sample of the policy")
        if (value := finite(advantage)) is None:
            raise part.refusal(f"a reply's advantage is {advantage!r:.80}, and not a finite number")
        assign([rollout], [torch.tensor(value, dtype=torch.float64)])
        chosen.append(rollout)
    return [[rollout for rollout, *_ in group] for group in groups], chosen


def _metrics(part: Part, result: Any) -> dict[str, float]:
    if result is not None and not isinstance(result, Mapping):
        raise part.refusal(f"it returned {result!r:.80}, and not a dict of metrics or None")
    with part.blamed():
        values = {name: float(value) for name, value in (result or {}).items()}
    return {part.metric(name): value for name, value in values.items()}
