"""How a step's completions are split into mini-batches."""

import pytest

from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.context import Rollout
from rlctl.engine.algorithms.updates import mini_batches
from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.rewards.types import Score
from rlctl.run.events import Segment


@pytest.mark.parametrize(
    ("paired", "updates", "sizes"),
    [(False, 3, [2, 3, 3]), (True, 3, [2, 2, 4]), (True, 8, [2, 2, 2, 2])],
)
def test_a_tied_pair_stays_in_one_mini_batch(paired, updates, sizes):
    recipe = Recipe.model_validate({"model": {"path": "any"}, "train": {"updates_per_step": updates}})
    segments = [Segment("prompt", [1]), Segment("model", [2])]
    rollouts = [
        Rollout(None, Trajectory(Key(1, "train", 1), segments, "stop", tied=paired and n % 2 == 1), Score(0))
        for n in range(8)
    ]
    assert [len(batch) for batch in mini_batches(recipe, rollouts, "token_mean")] == sizes
