"""Calling a copy of the reward code on one row, with the row's own answer as the reply."""

import asyncio
from pathlib import Path

from rlctl.engine.data.prompts import Prompts
from rlctl.engine.rewards.graders import Case, Score, Truth, answer_text
from rlctl.engine.rewards.pool import RewardPool
from rlctl.paths import RunFolder
from rlctl.plan import Plan
from rlctl.recipe import Recipe


def try_rewards(recipe: Recipe, code: Path, truth: Truth) -> Score:
    response = "A reply." if truth.ground_truth is None else answer_text(truth.ground_truth)

    async def trial() -> Score:
        async with RewardPool(recipe, code) as pool:
            return await pool.try_on(Case(response, truth, tokens=1))

    return asyncio.run(trial())


def run(folder: str, code: str) -> None:
    """Try mended code for a run that has been checked before."""
    run = RunFolder(Path(folder))
    try_rewards(
        Recipe.model_validate(Plan.read(run.plan).recipe), Path(code), Prompts(run.prompts("train"))[0].truth
    )
