"""What the processes of the user's rewards and tools import, and what the user's own files may be called."""

from contextlib import closing

import pytest

from rlctl.config.load import recipe_file
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rollout.tools.toolbox import EpisodeTools, Toolbox
from rlctl.rewards.types import RewardInput, Truth
from rlctl.run import code
from tests.support.recipes import write_recipe

SAMPLE = RewardInput("1", Truth("source", "1", {}))
SLOW_IMPORTS = """
    import sys

    def slow_imports():
        return " ".join(sorted({"asyncio", "msgspec", "psutil", "pydantic"} & sys.modules.keys()))

    def compute_score(**_):
        return {"score": 1, "feedback": slow_imports()}

    class Environment:
        def reset(self, **_):
            return f"imported: {slow_imports()}"

        def step(self, action):
            return "", 1.0, True, {}

    class AsyncEnvironment(Environment):
        async def step(self, action):
            return "", 1.0, True, {}
"""


def recipe_with(folder, source, **tables):
    return recipe_file.load(str(write_recipe(folder, "org/model", source, **tables)))


async def test_a_reward_process_starts_without_the_slow_libraries(tmp_path):
    async with RewardPool(recipe_with(tmp_path, SLOW_IMPORTS)) as pool:
        score = await pool.score(SAMPLE)
    assert (score.reward, score.feedback) == (1, None)


@pytest.mark.parametrize(("class_name", "imported"), [("Environment", ""), ("AsyncEnvironment", "asyncio")])
async def test_an_environments_host_imports_asyncio_only_for_async_code(class_name, imported, tmp_path):
    tool = {"type": "environment", "path": "reward.py", "class_name": class_name}
    recipe = recipe_with(tmp_path, SLOW_IMPORTS, tool=[tool], reward=[{"type": "environment"}])
    copy = tmp_path / "runs" / "run" / "code"
    copy.parent.mkdir(parents=True)
    code.unpack(code.collect([recipe.model_dump()]), recipe.model_dump(), copy)
    async with RewardPool(recipe, copy) as pool, Toolbox(recipe, copy, pool.sandbox) as toolbox:
        with closing(EpisodeTools(toolbox, SAMPLE.truth)) as tools:
            assert await tools.reset(0) == [{"role": "user", "content": f"imported: {imported}"}]


async def test_a_file_beside_a_reward_does_not_replace_a_common_standard_module(tmp_path):
    source = """
        import random, secrets, statistics

        async def compute_score(**_):
            return random.randrange(1) + secrets.randbelow(1) + statistics.OWN
    """
    recipe = recipe_with(tmp_path, source)
    for name in ("random", "secrets", "socket", "statistics"):
        (tmp_path / f"{name}.py").write_text("OWN = 7")
    async with RewardPool(recipe) as pool:
        assert (await pool.score(SAMPLE)).reward == 7
