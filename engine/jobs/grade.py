"""`rlctl grade`: scores a file of completions with a recipe's rewards."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Any

from rlctl.config.recipe import Recipe
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.jobs.graded_rows import read_groups
from rlctl.engine.jobs.scorers import errors_at
from rlctl.engine.rewards.code import score_code
from rlctl.engine.rewards.gym import open_gym_sandbox, score_gym
from rlctl.engine.rewards.pool import RewardPool, fixed_output, redactor_for, weighted_sums
from rlctl.engine.sandbox.service import SandboxService
from rlctl.errors import BadInput
from rlctl.rewards.base import RewardSettings
from rlctl.rewards.code import CodeReward
from rlctl.rewards.gym import GymReward
from rlctl.rewards.model import ModelReward
from rlctl.rewards.python import PythonReward
from rlctl.rewards.sources import covers
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput, Score
from rlctl.rewards.user_function import score_batch, signature_of


def run(recipe: dict[str, Any], file: str, debug: bool) -> list[dict[str, Any]]:
    settings = Recipe.model_validate(recipe)
    if not settings.reward:
        fix = 'Add a [[reward]] table, for example with type = "math".'
        raise BadInput("reward", "the recipe has none", fix)
    for index, reward in enumerate(settings.reward):
        if reward.needs_episode:
            fix = "Leave it out, with --set reward=..."
            raise BadInput(f"reward.{index}", "only an episode can earn it", fix)
        if isinstance(reward, PythonReward) and not Path(reward.path).is_file():
            raise BadInput(f"reward.{index}.path", f"there is no file {reward.path}", "Check the path.")
    scores = _score_inline(settings, file) if debug else asyncio.run(_score_in_pool(settings, file))
    return [
        {
            "row": row,
            "reward": score.reward,
            "rewards": score.parts,
            "error": score.error,
            "timed_out": score.timed_out,
            "feedback": score.feedback,
            "logged": score.logged,
        }
        for row, score in enumerate(scores, 1)
    ]


def _build(recipe: Recipe, place: str, reward: RewardSettings) -> RewardFunction:
    """Build a reward of any type in this process."""
    if isinstance(reward, CodeReward):
        sandbox = SandboxService(recipe.sandbox)
        sandbox.require()
        return partial(score_code, sandbox.blocking, reward)
    if isinstance(reward, GymReward):
        return partial(score_gym, open_gym_sandbox(recipe).blocking, reward)
    if isinstance(reward, ModelReward):
        from rlctl.engine.rewards.models import load_on_cpu

        with errors_at(place):
            return load_on_cpu(reward)
    return reward.build(recipe.rollout.max_response_tokens)


async def _score_in_pool(recipe: Recipe, file: str) -> list[Score]:
    reward_models: dict[str, RewardFunction] = {}

    async def score_with_model(place: str, sample: RewardInput) -> RewardOutput:
        return reward_models[place](sample)

    async with RewardPool(recipe, models=score_with_model) as pool:
        groups = read_groups(recipe, file, list(pool.signatures.values()))
        for place, settings in recipe.scorers.items():
            if isinstance(settings, ModelReward):
                reward_models[place] = _build(recipe, place, settings)
        scores = await gather_or_cancel(pool.score_group(group) for group in groups)
    return [score for group in scores for score in group]


def _score_inline(recipe: Recipe, file: str) -> list[Score]:
    """Score in this process, with no deadline and no catching, so that `breakpoint()` and tracebacks work."""
    functions = [_build(recipe, f"reward.{index}", reward) for index, reward in enumerate(recipe.reward)]
    signatures = list(map(signature_of, functions))
    redact = redactor_for(recipe)
    scores = []
    for group in read_groups(recipe, file, signatures):
        by_reward = [
            _outputs(recipe, reward, function, group)
            for reward, function in zip(recipe.reward, functions, strict=True)
        ]
        scores += weighted_sums(recipe, group, by_reward, redact)
    return scores


def _outputs(
    recipe: Recipe, reward: RewardSettings, function: RewardFunction, group: list[RewardInput]
) -> list[RewardOutput]:
    if not (signature_of(function).is_trl and covers(reward, group[0].origin.sources)):
        return [fixed_output(recipe, reward, sample) or function(sample) for sample in group]
    outputs = zip(group, score_batch(function, group), strict=True)
    return [fixed_output(recipe, reward, sample) or output for sample, output in outputs]
