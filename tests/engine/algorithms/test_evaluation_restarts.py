"""A run that only evaluates goes on where its last attempt ended."""

import functools
import shutil

import pytest

from rlctl.engine.algorithms.reward_errors import TooManyRewardErrors
from tests.support import local
from tests.support.cli import without_timings
from tests.support.recipes import SHORT, write_recipe, write_rows
from tests.support.refusals import refused

REWARD = """
    import pathlib, zlib

    def compute_score(solution_str, ground_truth, broken, **_):
        if ground_truth == "5" and pathlib.Path(broken).exists():
            raise ValueError("the judge is down")
        return zlib.crc32(solution_str.encode()) % 100 / 100
"""


def evaluation_recipe(folder, model):
    write_rows(
        folder / "held-out.jsonl", [{"question": "why " * n + "?", "answer": str(n)} for n in range(8)]
    )
    return write_recipe(
        *(folder, model, REWARD),
        data={"train": None, "eval": "held-out.jsonl"},
        algorithm={"type": "eval"},
        reward=[{"type": "python", "path": "reward.py", "kwargs": {"broken": str(folder / "broken")}}],
        rollout=SHORT | {"prompts_per_step": None, "samples_per_prompt": None, "max_batch_size": 4},
        eval={"samples_per_prompt": 2},
        train=None,
    )


def attempt_counting_rows(folder, **options):
    rows = set()

    def before_call(method, *arguments):
        if method == "sample":
            rows.update(request.key.prompt for request in arguments[0].values())

    return local.attempt(folder, before_call=before_call, **options), rows


@pytest.fixture(scope="module")
def unbroken_on(model_of, tmp_path_factory):
    """The result of an evaluation that was left alone, by architecture."""
    return functools.cache(
        lambda architecture: local.run(
            evaluation_recipe(tmp_path_factory.mktemp("unbroken"), model_of(architecture))
        )
    )


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
@pytest.mark.parametrize("ending", ["crash", "pause"])
def test_a_restart_samples_only_the_rows_that_are_left(ending, architecture, unbroken_on, model_of, tmp_path):
    recipe = evaluation_recipe(tmp_path, model_of(architecture))
    unbroken, folder = unbroken_on(architecture), local.stage(recipe)
    if ending == "crash":
        local.crash(folder, after=2)
    else:
        assert local.attempt(folder, pause_after=2).state == "paused"
    resumed, rows = attempt_counting_rows(folder)
    assert resumed.state == "succeeded" and len(rows) <= 6
    assert resumed.samples(0, eval=True) == unbroken.samples(0, eval=True)
    assert without_timings(resumed.metrics.values()) == without_timings(unbroken.metrics.values())
    assert not (folder.root / "evaluation").exists()


def test_after_reward_errors_or_new_code_only_the_rewards_are_computed_again(unbroken_on, model, tmp_path):
    recipe = evaluation_recipe(tmp_path, model)
    unbroken, folder = unbroken_on("qwen3"), local.stage(recipe)
    (tmp_path / "broken").touch()
    with refused("reward", 2, 16, kind=TooManyRewardErrors):
        local.attempt(folder)
    (tmp_path / "broken").unlink()
    copy = local.copy_of(folder)

    (folder.root / "evaluation" / "3.msgpack").write_bytes(b"damaged")
    resumed, rows = attempt_counting_rows(folder)
    assert rows == {3} and resumed.metrics[0]["eval/reward"] == unbroken.metrics[0]["eval/reward"]

    new_code = shutil.copytree(copy.code, copy.code.with_name("2"))
    next(new_code.rglob("reward.py")).write_text("def compute_score(**_):\n    return 7\n")
    reloaded, rows = attempt_counting_rows(copy)
    assert (rows, reloaded.metrics[0]["eval/reward"]) == (set(), 7)
