"""Environments that were written to Gymnasium's interface, or to the older Gym's."""

import random
import textwrap

import pytest

from rlctl.engine.rollout.tools.toolbox import EpisodeError
from tests.support.refusals import refused
from tests.support.tool_servers import episode, toolbox_of

GAMES = """
    import random
    import numpy as np

    class Countdown:
        def __init__(self, turns=2):
            self.turns = turns

        def reset(self, *, seed=None, options=None):
            self.reward = 0.0
            return f"{seed} {options}", {"hidden": True}

        def step(self, action):
            self.turns -= 1
            return np.str_(action), np.float32(0.25), np.False_, np.bool_(self.turns == 0), {}

    class Doubled:
        def __init__(self, inner):
            self.inner = inner

        def reset(self, **kwargs):
            return self.inner.reset(**kwargs)

        def step(self, action):
            observation, reward, *rest = self.inner.step(action)
            return observation, self.reward(reward), *rest

        def reward(self, reward):
            return 2 * reward

    class Older:
        def reset(self):
            return str(random.random())

        def step(self, action):
            return action, np.int64(1), np.bool_(action == "last"), {}

    class Pole(Countdown):
        def reset(self, *, seed=None, options=None):
            return np.zeros(4, np.float32), {}

    def doubled(turns):
        return Doubled(Countdown(turns))

    def doubled_older():
        return Doubled(Older())
"""
ROW = "7 {'ground_truth': '12', 'level': 3}"


def game(folder, source=GAMES, **keys):
    (folder / "games.py").write_text(textwrap.dedent(source))
    return toolbox_of(folder, {"type": "environment", "path": "games.py", **keys})


@pytest.mark.parametrize(
    ("keys", "opening", "reward"),
    [
        ({"class_name": "Countdown"}, ROW, 0.5),
        ({"class_name": "doubled", "kwargs": {"turns": 2}}, ROW, 1),
        ({"class_name": "Older"}, str(random.Random(7).random()), 2),
        ({"class_name": "doubled_older"}, str(random.Random(7).random()), 4),
    ],
)
async def test_an_environment_gets_the_keywords_that_its_reset_takes(keys, opening, reward, tmp_path):
    async with game(tmp_path, **keys) as toolbox:
        with episode(toolbox, "12", level=3) as tools:
            assert await tools.reset(7) == [{"role": "user", "content": opening}]
            assert [await tools.step("first"), await tools.step("last")] == ["first", None]
            assert await tools.finish() == reward


async def test_a_files_only_environment_needs_no_name_and_an_empty_row_gives_no_options(tmp_path):
    async with game(tmp_path, GAMES.partition("    class Doubled")[0]) as toolbox:
        with episode(toolbox) as tools:
            assert await tools.reset(7) == [{"role": "user", "content": "7 None"}]


async def test_a_file_with_several_environments_needs_a_name(tmp_path):
    with refused("tool.0", "'Environment'", "Countdown", "Older"):
        async with game(tmp_path):
            pass


async def test_a_numeric_observation_is_an_error(tmp_path):
    async with game(tmp_path, class_name="Pole") as toolbox:
        with episode(toolbox) as tools, pytest.raises(EpisodeError, match=r"\[0.0, 0.0.*only text"):
            await tools.reset(7)
