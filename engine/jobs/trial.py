"""A dry run of the user's code on one row: the code is loaded, and the row's own answer is scored."""

import asyncio
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.rewards.pool import RewardPool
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


def try_code(recipe: Recipe, code: Path, sample: RewardInput | None) -> Trial:
    """Load the plug-in, the rewards and the tools, and try them on `sample`. Self-play may have no sample.

    Reward models are too large to load for this, and count as 0.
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
            if sample:
                answer = sample.truth.ground_truth
                tried = sample._replace(
                    response="A completion." if answer is None else sample.reference, tokens=1
                )
                await _try_environment(toolbox, tried, is_seeded=recipe.has_seeded_tasks)
                score = await pool.try_on(tried)
            return Trial(score, toolbox.schemas, pool.sandbox.blocking.name if recipe.needs_sandbox else "")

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


def rewarded_split(recipe: Recipe) -> str:
    """Return the data split whose rows the rewards are tried on."""
    algorithm = recipe.algorithm
    rewards_only_eval = algorithm.is_supervised or algorithm.makes_own_prompts or not algorithm.trains
    return "eval" if recipe.evaluates and rewards_only_eval else "train"


def first_reward_input(recipe: Recipe, run: RunFolder) -> RewardInput | None:
    prompt = next(iter(Prompts(run.prompts(rewarded_split(recipe)))), None)
    return RewardInput("", prompt.truth, messages=prompt.messages) if prompt else None


def run(folder: str, code: str) -> None:
    """Try reloaded code for a run that has been checked before."""
    run = RunFolder(Path(folder))
    recipe = Plan.read(run.plan).recipe
    try_code(recipe, Path(code), first_reward_input(recipe, run))
