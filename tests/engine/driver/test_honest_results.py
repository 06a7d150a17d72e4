"""A run that succeeded has trained, and a score never looks better because something failed."""

import math
import textwrap

import pytest

from rlctl.engine.algorithms.context import Rollout
from rlctl.engine.algorithms.reward_errors import RecentRewardErrors, RewardErrors, TooManyRewardErrors
from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.data.prompts import Prompt
from rlctl.errors import RlctlError
from rlctl.rewards.types import Score, Truth
from rlctl.run.checkpoints import CheckpointFolder, best
from tests.support import local
from tests.support.models import make_shallow
from tests.support.pure_rewards import pure
from tests.support.recipes import SHORT, VARIED_REWARD, write_recipe, write_rows
from tests.support.reference import distance
from tests.support.refusals import assert_names, refused

CONSTANT = pure("def compute_score(**_):\n    return 0.5\n")
# A held-out row's answer says what its completions get. Training rows get varied rewards.
BY_ANSWER = """
    import pathlib, zlib

    def compute_score(solution_str, ground_truth, extra_info, broken="", **_):
        kind, _, value = ground_truth.partition(" ")
        if kind == "error" and (not broken or pathlib.Path(broken).exists()):
            raise ValueError("no answer found")
        if kind in ("error", "gets"):
            return {"score": float(value or 1), "acc": 1.0}
        return zlib.crc32(solution_str.encode()) % 100 / 100
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_shallow(tmp_path_factory.mktemp("shallow"))


def held_out(folder, answers):
    folder.mkdir(exist_ok=True)
    rows = [
        {"question": f"held out {number}", "answer": answer, "half": number % 2}
        for number, answer in enumerate(answers)
    ]
    return {"eval": write_rows(folder / "held-out.jsonl", rows).name}


def assert_fails(folder, place, *values, kind=RlctlError):
    with refused(place, *values, kind=kind):
        local.attempt(folder)


def kept_steps(folder):
    return CheckpointFolder(folder.checkpoints).steps()


@pytest.mark.parametrize(("lowest", "counted_as"), [(0.5, 0.0), (-2.0, -2.0)])
def test_an_evaluation_error_counts_as_the_lower_of_0_and_the_lowest_reward(
    lowest, counted_as, model, tmp_path
):
    data = held_out(tmp_path, [f"gets {lowest}", "error", *["gets 1"] * 8])
    result = local.run(
        write_recipe(tmp_path, model, BY_ANSWER, data=data, rollout=SHORT, eval={"group_by": "half"})
    )
    metrics = result.metrics[1]
    assert (result.state, metrics["eval/reward/errors"]) == ("succeeded", 1)
    assert metrics["eval/reward"] == pytest.approx((8 + lowest + counted_as) / 10)
    assert metrics["eval/by/half/1/reward"] == pytest.approx((4 + counted_as) / 5)
    assert [value for name, value in metrics.items() if name.startswith("eval/") and "acc" in name] == [0.9]
    assert [sample.reward for sample in result.samples(1, eval=True)][:2] == [lowest, None]


def test_an_evaluation_with_many_errors_fails_the_run_with_the_traceback_and_a_completion(model, tmp_path):
    data = held_out(tmp_path, ["gets 1"] * 10 + ["error"] * 30)
    result = local.run(write_recipe(tmp_path, model, BY_ANSWER, data=data), may_fail=True)
    completion = result.samples(0, eval=True)[10].response
    assert (result.state, result.end.cause) == ("failed", "error")
    traceback = "reward.py", "ValueError: no answer found"
    assert_names(result.end.reason, "step 0", 30, 40, "row 11", *traceback, repr(completion))


def test_a_run_whose_evaluation_failed_repeats_only_that_evaluation(model, tmp_path):
    reward = [{"type": "python", "path": "reward.py", "kwargs": {"broken": str(tmp_path / "broken")}}]
    data = held_out(tmp_path, ["gets 1", "error"])
    tables = {"train": {"steps": 3}, "eval": {"every_steps": 2}, "checkpoint": {"save": "weights"}}
    recipe = write_recipe(tmp_path, model, BY_ANSWER, data=data, reward=reward, rollout=SHORT, **tables)
    unbroken, folder = local.run(recipe), local.stage(recipe)
    with refused(("reward", "step 2"), kind=TooManyRewardErrors):
        local.attempt(folder, after_step=lambda _: (tmp_path / "broken").touch())
    assert_fails(folder, ("reward", "step 2"), kind=TooManyRewardErrors)
    (tmp_path / "broken").unlink()
    resumed = local.attempt(folder)
    assert (resumed.state, resumed.metrics[2]["eval/reward"], resumed.samples(2)) == ("succeeded", 1, [])
    assert distance(resumed.tensors(3), unbroken.tensors(3)) == 0


def test_many_errors_in_training_fail_the_run_and_a_fixed_reward_lets_it_go_on(model, tmp_path):
    rows = [{"question": f"{n}", "answer": "error" if n in (9, 12) else "7"} for n in range(18)]
    tables = {"data": {"shuffle": False}, "train": {"steps": 6}, "checkpoint": {"every_steps": 1}}
    folder = local.stage(write_recipe(tmp_path, model, BY_ANSWER, rows, rollout=SHORT, **tables))
    assert_fails(folder, ("reward", "step 4"), 4, 36, "row 10", kind=TooManyRewardErrors)
    next(folder.code.rglob("reward.py")).write_text(textwrap.dedent(VARIED_REWARD))
    resumed = local.attempt(folder)
    assert (resumed.state, list(resumed.metrics)) == ("succeeded", [4, 5, 6])


@pytest.mark.parametrize(
    ("errors", "failing_step"),
    [
        ([10, 10, 10, 10], None),
        ([30, 0, 0, 30], None),
        ([31, 0, 0], 1),
        ([20, 11, 0], 2),
        ([0, 0, 15, 0, 16], 5),
        ([0, 0, 15, 0, 0, 16], None),
        ([21, 0], 2),
    ],
)
def test_over_a_tenth_of_three_steps_of_100_samples_is_too_many(errors, failing_step):
    trajectory = Trajectory(Key(0, "train", 0), [], "stop")
    example = Rollout(Prompt(1, [], Truth("", "", {})), trajectory, Score(None, error="boom"))
    recent, failed_at = RecentRewardErrors(), None
    for step, count in enumerate(errors, 1):
        newest = RewardErrors(100, count, example if count else None)
        try:
            recent.require_few(step, newest, samples_next_step=step < len(errors))
        except TooManyRewardErrors:
            failed_at = failed_at or step
    assert failed_at == failing_step


@pytest.mark.parametrize(
    "algorithm",
    [
        {},
        {"kl_coef": 0.1},
        {"kl_coef": 0.1, "kl_in": "reward", "kl_estimator": "k1"},
        {"estimator": "reinforce"},
        {"resample_rounds": 1},
        {"type": "ppo"},
        {"type": "sdpo"},
    ],
    ids=str,
)
def test_a_run_with_a_constant_reward_fails_at_its_end(algorithm, model, tmp_path):
    tables = {"train": {"steps": 2}, "rollout": SHORT}
    folder = local.stage(write_recipe(tmp_path, model, CONSTANT, algorithm=algorithm, **tables))
    assert_fails(folder, "step 2", 0.5, "rlctl samples")
    assert kept_steps(folder) == []


def test_a_run_whose_completions_are_all_truncated_fails_after_20_steps_and_can_be_resumed(model, tmp_path):
    rollout = {"prompts_per_step": 1, "samples_per_prompt": 2, "max_response_tokens": 1}
    tables = {"train": {"steps": 23}, "checkpoint": {"every_steps": 7}}
    folder = local.stage(write_recipe(tmp_path, model, CONSTANT, rollout=rollout, **tables))
    local.crash(folder, after=10)
    failed = local.attempt(folder)
    assert (failed.state, max(failed.metrics)) == ("failed", 20)
    assert_names(failed.end.reason, "advantage", "rollout.max_response_tokens")
    assert_fails(folder, "step 23", "rollout.max_response_tokens")


def test_one_step_with_a_signal_is_enough_also_across_a_crash(model, tmp_path):
    rows = [{"question": f"{n}", "answer": "gets 1" if n else "7"} for n in range(9)]
    tables = {"data": {"shuffle": False}, "train": {"steps": 3}, "checkpoint": {"every_steps": 1}}
    folder = local.stage(write_recipe(tmp_path, model, BY_ANSWER, rows, rollout=SHORT, **tables))
    local.crash(folder, after=2)
    resumed = local.attempt(folder)
    assert (resumed.state, [step["trained_tokens"] for step in resumed.metrics.values()]) == (
        "succeeded",
        [0, 0],
    )


def test_a_run_with_no_finite_gradient_fails_at_its_end(model, tmp_path):
    (tmp_path / "mine.py").write_text("def huge(rewards):\n    return (rewards * 0 + 3e38)\n")
    recipe = write_recipe(tmp_path, model, plugin={"path": "mine.py", "advantage": "huge"})
    assert_fails(local.stage(recipe), "step 1", "gradient", "NaN")


def test_dapo_drops_a_group_that_is_all_wrong_although_its_lengths_differ(model, tmp_path):
    rows = [{"question": f"{n}", "answer": "gets 0" if n else "7"} for n in range(3)]
    algorithm = {"resample_rounds": 1, "overlong_buffer_tokens": 199}
    rollout = {"samples_per_prompt": 8, "max_response_tokens": 200}
    result = local.run(write_recipe(tmp_path, model, BY_ANSWER, rows, algorithm=algorithm, rollout=rollout))
    wrong = [sample for sample in result.samples(1) if sample.row > 1]
    assert len({sample.reward for sample in wrong}) > 1
    assert {sample.row for sample in result.samples(1) if sample.advantage is not None} == {1}


@pytest.mark.parametrize(("later", "best_step", "kept"), [(0.0, 0, [0, 2]), (2.0, 2, [2])])
def test_the_starting_model_competes_for_the_best_checkpoint(later, best_step, kept, model, tmp_path):
    (score := tmp_path / "score").write_text("1")
    code = f"""
        import pathlib, zlib

        def compute_score(solution_str, ground_truth, **_):
            if ground_truth == "held out":
                return float(pathlib.Path({str(score)!r}).read_text())
            return zlib.crc32(solution_str.encode()) % 100 / 100
    """
    tables = {"train": {"steps": 2}, "checkpoint": {"keep": 1, "keep_every_steps": 2}}
    folder = local.stage(
        write_recipe(tmp_path, model, code, data=held_out(tmp_path, ["held out"]), rollout=SHORT, **tables)
    )
    local.crash(folder, after=1)
    checkpoints = CheckpointFolder(folder.checkpoints)
    result = local.attempt(folder, after_step=lambda _: score.write_text(str(later)))
    assert (best(checkpoints.manifests(), 1), checkpoints.steps()) == ([best_step], kept)
    assert math.isclose(result.metrics[2]["eval/reward"], later)
