"""Calling a copy of the reward code on one row, with the row's own answer as the reply."""

import asyncio
from pathlib import Path

from rlctl.engine.data.prompts import Prompts
from rlctl.engine.rewards.graders import Case, Grade, Score, answer_text
from rlctl.engine.rewards.pool import RewardPool
from rlctl.paths import RunFolder
from rlctl.plan import Plan
from rlctl.recipe import Recipe


def try_rewards(recipe: Recipe, code: Path, case: Case) -> Score:
    """Reward models are too large to load for this, and count as 0."""
    answer = case.truth.ground_truth

    async def untried(name: str, case: Case) -> Grade:
        return Grade(0.0, {})

    async def trial() -> Score:
        async with RewardPool(recipe, code, models=untried) as pool:
            response = "A reply." if answer is None else answer_text(answer)
            return await pool.try_on(case._replace(response=response, tokens=1))

    return asyncio.run(trial())


def rewarded_split(recipe: Recipe) -> str:
    return "eval" if recipe.data.eval and (recipe.is_supervised or not recipe.trains) else "train"


def first_stored_case(recipe: Recipe, run: RunFolder) -> Case:
    prompt = Prompts(run.prompts(rewarded_split(recipe)))[0]
    return Case("", prompt.truth, messages=prompt.messages)


def run(folder: str, code: str) -> None:
    """Try mended code for a run that has been checked before."""
    recipe = Recipe.model_validate(Plan.read((run := RunFolder(Path(folder))).plan).recipe)
    try_rewards(recipe, Path(code), first_stored_case(recipe, run))
