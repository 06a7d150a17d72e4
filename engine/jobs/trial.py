"""A dry run of the user's code on one row: the code is loaded, and the row's own answer is scored."""

import asyncio
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.engine.data import origins
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rewards.trainer_state import trainer_state
from rlctl.engine.rewards.trl_form import with_response_in_trl_form
from rlctl.engine.rollout.agents.canned import CANNED_TEXT, CannedBackend
from rlctl.engine.rollout.agents.processes import AgentKilled, AgentProcesses
from rlctl.engine.rollout.episodes import EMPTY_OBSERVATION, is_empty_observation
from rlctl.engine.rollout.tools.toolbox import EpisodeError, EpisodeTools, Toolbox
from rlctl.errors import BadInput
from rlctl.rewards.types import RewardInput, RewardOutput, Score
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan


class Trial(NamedTuple):
    score: Score
    schemas: list[dict[str, Any]]
    sandbox: str
    reads_ground_truth: bool
    """Whether a function is in verl's signature."""


def try_code(recipe: Recipe, code: Path, rows: Iterator[RewardInput], row: dict[str, Any]) -> Trial:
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
            if sample := next(rows, None):
                tried = _with_own_answer(sample)
                if recipe.has_agent:
                    await _try_agent(recipe, code, row, tried.response)
                await _try_environment(toolbox, tried, is_seeded=recipe.has_seeded_tasks)
                score = await _try_rewards(recipe, pool, chain([sample], rows))
            sandbox = pool.sandbox.blocking.name if recipe.needs_sandbox else ""
            functions = sum(reward.runs_user_code for reward in recipe.reward)
            has_verl_function = functions > sum(signature.is_trl for signature in pool.signatures.values())
            return Trial(score, toolbox.schemas, sandbox, has_verl_function)

    return asyncio.run(trial())


def _with_own_answer(sample: RewardInput) -> RewardInput:
    response = CANNED_TEXT if sample.truth.ground_truth is None else sample.reference
    return sample._replace(response=response, tokens=1)


async def _try_rewards(recipe: Recipe, pool: RewardPool, rows: Iterator[RewardInput]) -> Score:
    """A function in TRL's signature may name a column that only later rows have, so those are read too."""
    sample = _with_own_answer(next(rows))
    if not pool.scores_groups:
        return await pool.try_on(sample)
    names = origins.column_names(row.origin for row in rows)
    if recipe.plays_episodes:
        sample = sample._replace(origin=sample.origin._replace(is_text=False))
    # The tokenizer has not been loaded yet, so one token stands for the completion.
    sample = with_response_in_trl_form(sample, sample.response, [0], names, trainer_state(recipe))
    only_evaluates = rewarded_splits(recipe) == ["eval"]
    return await pool.try_on(sample, (recipe.eval if only_evaluates else recipe.rollout).samples_per_prompt)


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


def rewarded_splits(recipe: Recipe) -> list[str]:
    """Return the data splits whose rows the rewards are tried on."""
    algorithm = recipe.algorithm
    rewards_only_eval = algorithm.is_supervised or algorithm.makes_own_prompts or not algorithm.trains
    if not recipe.evaluates:
        return ["train"]
    return ["eval"] if rewards_only_eval else ["train", "eval"]


def try_on_stored_row(recipe: Recipe, run: RunFolder, code: Path) -> Trial:
    """Try the code on the first of the prompts that the run's folder holds."""
    splits = [Prompts(run.prompts(name)) for name in rewarded_splits(recipe)]
    prompts = chain.from_iterable(splits)
    rows = (RewardInput("", row.truth, messages=row.messages, origin=row.origin) for row in prompts)
    return try_code(recipe, code, rows, splits[0][0].fields if splits[0] else {})


def run(folder: str, code: str) -> None:
    """Try reloaded code for a run that has been checked before."""
    run = RunFolder(Path(folder))
    recipe = Plan.read(run.plan).recipe
    try_on_stored_row(recipe, run, Path(code))
