"""What the built-in rewards declare: their worst values, and whether they check an answer."""

import pytest

from rlctl.config.load import recipe_file
from rlctl.engine.algorithms.success import pass_mark
from rlctl.engine.rewards.pool import fixed_output
from rlctl.rewards.types import RewardInput, Truth


@pytest.mark.parametrize(
    ("reward", "tokens", "worst"),
    [
        ({"type": "length"}, 100, -1),
        ({"type": "length"}, 400, -4),
        ({"type": "swift", "function": "repetition"}, 100, -1),
        ({"type": "swift", "function": "repetition", "weight": -1.0}, 100, 0),
        ({"type": "swift", "function": "cosine"}, 100, -0.5),
        ({"type": "swift", "function": "cosine", "weight": -1.0}, 100, 1),
        ({"type": "swift", "function": "soft_overlong", "options": {"soft_cache_length": 50}}, 100, -1),
        ({"type": "swift", "function": "soft_overlong", "options": {"soft_cache_length": 50}}, 400, -7),
        ({"type": "swift", "function": "format"}, 100, 0),
        ({"type": "trl", "function": "get_soft_overlong_punishment"}, 100, -1),
        ({"type": "trl", "function": "get_soft_overlong_punishment", "weight": -1.0}, 100, 0),
    ],
)
def test_a_truncated_completion_gets_the_worst_value_at_its_own_limit(reward, tokens, worst):
    table = {
        "model": {"path": "org/model"},
        "data": {"train": "builtin:train", "eval": "builtin:eval"},
        "rollout": {"max_response_tokens": 100},
        "eval": {"max_response_tokens": 400},
        "reward": [reward | {"finished_only": True}],
    }
    recipe = recipe_file.validate(table, "")
    sample = RewardInput("", Truth(None, None, None), tokens=tokens, finished=False)
    assert fixed_output(recipe, recipe.reward[0], sample).value == worst


def test_trls_accuracy_decides_what_is_right_and_not_its_format_reward():
    functions = ("think_format_reward", "get_soft_overlong_punishment", "accuracy_reward")
    rewards = [{"type": "trl", "function": function, "name": function} for function in functions]
    table = {"model": {"path": "org/model"}, "data": {"train": "builtin:train"}, "reward": rewards}
    assert pass_mark(recipe_file.validate(table, "")).reward == "accuracy_reward"
