"""What a reward can store in a run is limited, and a reward that fails never gains by it."""

import psutil
import pytest

from rlctl.config.load import recipe_file
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.rewards.pool import RewardPool
from rlctl.errors import RlctlError
from rlctl.rewards.types import RewardInput, Truth
from rlctl.run import events, journal
from rlctl.text.redaction import Redactor
from tests.support import local
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names, refused

EVALUATING_REWARD = "def compute_score(solution_str, **_): return eval(solution_str)"


def pool_of(folder, *rewards, **tables):
    rewards = list(rewards) or [{"type": "python", "path": "reward.py"}]
    recipe = write_recipe(folder, "org/model", EVALUATING_REWARD, reward=rewards, **tables)
    return RewardPool(recipe_file.load(str(recipe)))


def reward_input(response, **fields):
    return RewardInput(response, Truth(None, "1", {}), **fields)


def test_check_refuses_a_reward_that_returns_200000_keys(model, tmp_path):
    code = "def compute_score(**_): return {'score': 1} | {f'key{n}': n for n in range(200_000)}"
    with refused("reward.0", 200_000, 256):
        local.stage(write_recipe(tmp_path, model, code))


async def test_a_result_at_a_limit_is_scored_and_one_past_it_is_an_error(tmp_path):
    results = {
        "{{'score': 1}} | dict.fromkeys(range({}), 0)": 256,
        "{{'score': 1, 'k' * {}: 0}}": 128,
        "{{'score': 1, 'feedback': 'f' * {}}}": 2**20,
        "{{'score': 1, 'pred': 'p' * {}}}": 2**20,
    }
    async with pool_of(tmp_path) as pool:
        for result, limit in results.items():
            assert (await pool.score(reward_input(result.format(limit)))).reward == 1
            past = await pool.score(reward_input(result.format(limit + 1)))
            assert past.reward is None
            assert len(past.error) < 500
            assert_names(past.error, limit)


def test_a_run_whose_reward_has_new_keys_for_each_completion_fails(model, tmp_path):
    code = """
        import uuid

        def compute_score(solution_str, **_):
            return {"score": len(solution_str)} | {uuid.uuid4().hex: 0 for _ in range(100)}
    """
    with refused("step 2", 2000, "reward/parts/", kind=RlctlError):  # each step has 12 completions
        local.run(write_recipe(tmp_path, model, code, train={"steps": 3}))


def test_the_limit_on_metric_names_holds_across_attempts_and_forgets_replaced_steps(tmp_path):
    def attempt(number, first_step):
        record = Recorder(journal.Journal(tmp_path / str(number)), str, tmp_path / "names.json")
        record.write(events.Rewind(first_step))
        return record

    def metrics(step, count):
        return events.Metrics(step, {f"plugin/{step}-{index}": 0.0 for index in range(count)})

    first = attempt(1, 0)
    first.write(metrics(1, 1000))
    first.write(metrics(2, 1000))
    first.write(events.Metrics(2, {"eval/by/subject/law/reward": 1.0}))
    with refused("step 3", 2001, kind=RlctlError):
        attempt(2, 3).write(metrics(3, 1))
    third = attempt(3, 2)
    third.write(metrics(3, 1000))
    third.sync()
    assert [entry.event for entry in journal.read(tmp_path / "3")] == [events.Rewind(2), metrics(3, 1000)]


def test_the_journal_has_no_secret_in_a_metrics_name_and_no_text_of_any_length(tmp_path):
    record = Recorder(journal.Journal(tmp_path / "journal"), Redactor({"KEY": "open-sesame"}))
    record.write(events.Metrics(1, {"plugin/open-sesame": 1.0}))
    record.end(events.Ended("failed", "first " + "x" * 10**7, "x" * 10**7 + " last"))
    metrics, log, end = (entry.event for entry in journal.read(tmp_path / "journal"))
    assert metrics.values == {"plugin/<KEY>": 1.0}
    assert end.reason.startswith("first") and end.traceback.endswith("last")
    assert max(map(len, (log.text, end.reason, end.traceback))) < 10**5


async def test_a_score_has_no_secret_since_it_goes_on_to_prompts_and_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "open-sesame")
    async with pool_of(tmp_path, env={"secrets": ["MY_KEY"]}) as pool:
        key = "__import__('os').environ['MY_KEY']"
        score = await pool.score(reward_input(f"{{'score': 1, 'feedback': {key}, 'pred': {key}, {key}: 2}}"))
        failed = await pool.score(reward_input(f"int({key})"))
    assert (score.feedback, score.answer) == ("<MY_KEY>", "<MY_KEY>")
    assert score.parts == {"python": 1, "python/<MY_KEY>": 2}
    assert "'<MY_KEY>'" in failed.error and "in compute_score" in failed.error


async def test_a_penalty_that_times_out_is_charged(tmp_path):
    penalty = {"type": "regex", "pattern": "^(a+)+$", "weight": -0.5, "timeout_seconds": 0.5}
    async with pool_of(tmp_path, penalty) as pool:
        assert (await pool.score(reward_input("b"))).reward == 0
        hung = await pool.score(reward_input("a" * 100 + "b"))
    assert (hung.reward, hung.timed_out) == (-0.5, True)


async def test_a_length_reward_that_times_out_or_is_truncated_gives_its_lowest_value(tmp_path):
    length = {"type": "length", "target_tokens": 3, "finished_only": True, "timeout_seconds": 0.5}
    async with pool_of(tmp_path, length) as pool:  # of at most 12 tokens, so 9 from the target
        assert (await pool.score(reward_input("", tokens=6))).reward == -3 / 12
        assert (await pool.score(reward_input("", tokens=12, finished=False))).reward == -9 / 12
        (process,) = (child for child in psutil.Process().children() if "rewards" in str(child.cmdline()))
        process.suspend()
        hung = await pool.score(reward_input("", tokens=6))
    assert (hung.reward, hung.timed_out) == (-9 / 12, True)


@pytest.mark.parametrize("earned", [float("nan"), float("inf"), 1e308])
async def test_a_sum_of_rewards_that_is_not_finite_is_an_error(earned, tmp_path):
    tool = [{"type": "environment", "path": "reward.py", "class_name": "World"}]
    async with pool_of(tmp_path, {"type": "environment", "weight": 10}, tool=tool) as pool:
        score = await pool.score(reward_input("", earned=earned))
    assert score.reward is None and "finite" in score.error
