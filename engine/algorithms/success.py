"""Decides which reward says whether a completion is right, and what score it must give.

The total reward cannot decide that: a format bonus lifts a wrong completion, and a length penalty sinks a
right completion.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.config.schema.eval import Eval
from rlctl.rewards.registry import Reward
from rlctl.rewards.sources import covers, first_reward

_FULL_MARKS = Eval().pass_score


class PassMark(NamedTuple):
    reward: str
    """The name of the reward that decides."""
    score: float
    inclusive: bool = True

    def is_met(self, score: float) -> bool:
        return score >= self.score if self.inclusive else score > self.score

    def __str__(self) -> str:
        return f"{'at least' if self.inclusive else 'above'} {self.score:g}"


def strict_pass_mark(
    recipe: Recipe, process_reward: str | None = None, sources: Sequence[str] = ()
) -> PassMark:
    """Require full marks from the deciding reward, or `eval.pass_score` if that is the first reward.

    `sources` are the row's, and leave out the rewards that are for other rows.
    """
    rewards = _outcome_rewards(recipe, process_reward, sources)
    name = min(rewards, key=lambda name: (_precedence(rewards[name]), -rewards[name].weight))
    first = recipe.reward_names[first_reward(recipe.reward, sources)]
    return PassMark(name, recipe.eval.pass_score if name == first else _FULL_MARKS)


def pass_mark(
    recipe: Recipe, process_reward: str | None = None, sources: Sequence[str] = ()
) -> PassMark | None:
    """Return the mark for rejection sampling, which allows for rewards that seldom or never give exactly 1.

    None means that the rewards have no scale, so that they can only compare the completions of one prompt.
    """
    rewards = _outcome_rewards(recipe, process_reward, sources)
    if not rewards:
        return None
    mark = strict_pass_mark(recipe, process_reward, sources)
    reward = rewards[mark.reward]
    if reward.weight < 0:
        return None
    if mark.score != _FULL_MARKS:
        return mark
    if reward.scale == "probability":
        return PassMark(mark.reward, 0.5, inclusive=False)
    return None if reward.scale == "relative" else mark


def _outcome_rewards(recipe: Recipe, process_reward: str | None, sources: Sequence[str]) -> dict[str, Reward]:
    named = zip(recipe.reward_names, recipe.reward, strict=True)
    return {name: reward for name, reward in named if name != process_reward and covers(reward, sources)}


def _precedence(reward: Reward) -> int:
    """Rank a reward. The lowest rank decides, and among equals the first with the largest weight."""
    if reward.weight == 0:  # it is only measured
        return 4
    if reward.weight < 0:  # a penalty
        return 3
    if reward.checks_answer:
        return 0
    return 1 if reward.may_check_answer else 2
