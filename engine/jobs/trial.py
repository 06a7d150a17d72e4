"""A dry run of the user's code on one row: the code is loaded, and the row's own answer is scored."""

import asyncio
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.engine.data.origins import PlacedRow
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.jobs.reward_trial import rewarded_splits, try_rewards, with_own_answer
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rollout.agents.canned import CannedBackend
from rlctl.engine.rollout.agents.processes import AgentKilled, AgentProcesses
from rlctl.engine.rollout.episodes import EMPTY_OBSERVATION, is_empty_observation
from rlctl.engine.rollout.tools.toolbox import EpisodeError, EpisodeTools, Toolbox
from rlctl.errors import BadInput
from rlctl.rewards.types import RewardInput, RewardOutput, Score
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.remote.variables import credentials_withheld


class Trial(NamedTuple):
    score: Score
    schemas: list[dict[str, Any]]
    sandbox: str
    reads_ground_truth: bool
    """Whether a function is in verl's signature."""
    notes: list[str]


def try_code(recipe: Recipe, code: Path, rows: Iterator[PlacedRow], row: dict[str, Any]) -> Trial:
    """Load the plug-in, the rewards and the tools, and try them on the first of `rows`, if there is one.

    An agent plays an episode on `row`. Reward models are too large to load for this, and count as 0.
    """
    if recipe.plugin.path:
        from rlctl.engine.algorithms.plugins.trial import try_plugin  # it brings in torch

        try_plugin(recipe.plugin, code, recipe.algorithm.group_size(recipe))

    async def skip_model(name: str, sample: RewardInput) -> RewardOutput:
        return RewardOutput(0.0)

    async def trial() -> Trial:
        async with (
            RewardPool(recipe, code, models=skip_model) as pool,
            Toolbox(recipe, code, pool.sandbox) as toolbox,
        ):
            score = Score(None)
            notes: list[str] = []
            if first := next(rows, None):
                tried = with_own_answer(first.sample)
                if recipe.has_agent:
                    await _try_agent(recipe, code, row, tried.response)
                await _try_environment(toolbox, tried, is_seeded=recipe.has_seeded_tasks)
                score, notes = await try_rewards(recipe, pool, first, rows)
            sandbox = pool.sandbox.blocking.name if recipe.needs_sandbox else ""
            functions = sum(reward.runs_user_code for reward in recipe.reward)
            has_verl_function = functions > sum(signature.is_trl for signature in pool.signatures.values())
            return Trial(score, toolbox.schemas, sandbox, has_verl_function, notes)

    with credentials_withheld(recipe.store_schemes, recipe.named_secrets):  # as in the run
        return asyncio.run(trial())


async def _try_environment(toolbox: Toolbox, sample: RewardInput, *, is_seeded: bool) -> None:
    if toolbox.environment:
        with closing(EpisodeTools(toolbox, sample.truth)) as tools:
            try:
                opening = await tools.reset(0)
                if is_seeded and is_empty_observation(opening):
                    raise BadInput(toolbox.environment.place, *EMPTY_OBSERVATION)
                await tools.step(sample.response)
                await tools.finish()
            except EpisodeError as error:
                raise toolbox.environment.refusal(f"it failed on the first row: {error}") from None


async def _try_agent(recipe: Recipe, code: Path, row: dict[str, Any], text: str) -> None:
    canned = CannedBackend(recipe.agent.max_calls, text)
    async with AgentProcesses(recipe, code) as agents:
        try:
            error = (await agents.run(row, 0, canned)).error
        except AgentKilled as killed:
            error = str(killed)
    # An agent that asks until it likes the answer runs out of calls here, and may do well with a real model.
    if error and not canned.refusal:
        fix = "Fix the agent."
        if canned.calls:
            fix = (
                f"Each completion in this check is {text!r:.80}, or a required tool call. A model in "
                "training can write anything too, so the agent must survive text that it cannot parse."
            )
        raise agents.refusal(f"on the first row, {error}", fix)


def try_on_stored_row(recipe: Recipe, run: RunFolder, code: Path) -> Trial:
    """Try the code on the first of the prompts that the run's folder holds."""
    splits = {name: Prompts(run.prompts(name)) for name in rewarded_splits(recipe)}

    def rows() -> Iterator[PlacedRow]:
        for name, prompts in splits.items():
            for prompt in prompts:
                sample = RewardInput("", prompt.truth, messages=prompt.messages, origin=prompt.origin)
                yield PlacedRow(f"data.{name}, row {prompt.row}", sample)

    first = next(chain.from_iterable(splits.values()), None)
    return try_code(recipe, code, rows(), first.fields if first else {})


def run(folder: str, code: str) -> None:
    """Try reloaded code for a run that has been checked before."""
    run = RunFolder(Path(folder))
    recipe = Plan.read(run.plan).recipe
    try_on_stored_row(recipe, run, Path(code))
