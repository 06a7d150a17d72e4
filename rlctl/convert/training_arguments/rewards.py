"""Writes the list of weighted rewards that TRL's and ms-swift's GRPO trainers have."""

from collections.abc import Mapping
from typing import Any

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments

_WEIGHTS = "--reward_weights"


def set_reward(
    flags: Arguments, recipe: RecipeBuilder, index: int, keys: Mapping[str, Any], *sources: str
) -> None:
    for key, value in keys.items():
        recipe.set(f"reward.{index}.{key}", value, *sources)
    if keys.get("type") == "python":
        why = f"{flags.tool} has no timeout"
        recipe.set(f"reward.{index}.timeout_seconds", common.USER_CODE_TIMEOUT_SECONDS, why=why)


def set_weights(flags: Arguments, recipe: RecipeBuilder, rewards: int) -> None:
    weights = flags.numbers(_WEIGHTS)
    if weights and len(weights) != rewards:
        flags.refuse(_WEIGHTS, f"there are {len(weights)} weights for {rewards} reward functions and models")
        return
    for index, weight in enumerate(weights):
        recipe.set(f"reward.{index}.weight", weight, _WEIGHTS)
