"""What a run has stored stays right when the run, or a fork of it, goes on with other settings."""

import pytest

from rlctl.run import checkpoints
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.edits import AppliedEdits
from rlctl.run.events import Edit
from tests.engine.algorithms.test_evaluation_restarts import attempt_counting_rows, evaluation_recipe
from tests.support import local
from tests.support.pure_rewards import pure
from tests.support.recipes import SHORT, write_recipe
from tests.support.refusals import assert_names

REWARD = pure("""
    import zlib

    def compute_score(solution_str, ground_truth, scale, **_):
        return scale * (ground_truth == "varied") * (zlib.crc32(solution_str.encode()) % 100)
""")


@pytest.mark.parametrize("batch_size", [2, 6])
def test_an_evaluation_that_restarts_with_another_batch_size_scores_each_row_once(
    batch_size, model_of, tmp_path
):
    folder = local.stage(evaluation_recipe(tmp_path, model_of("gpt2")))
    local.crash(folder, after=2)
    AppliedEdits(edits=[Edit(0, {"rollout.max_batch_size": batch_size}, by="rlctl")]).write(
        folder.applied_edits
    )
    resumed, sampled_rows = attempt_counting_rows(folder)
    assert sorted(sample.row for sample in resumed.samples(0, eval=True)) == sorted([*range(1, 9)] * 2)
    assert sampled_rows == {4, 5, 6, 7}


@pytest.mark.parametrize(("scale", "state"), [(1, "succeeded"), (0, "failed")])
def test_a_fork_with_another_reward_needs_a_learning_signal_of_its_own(scale, state, model, tmp_path):
    rows = [{"question": f"{n}", "answer": "constant" if n else "varied"} for n in range(6)]

    def stage(scale):
        reward = [{"type": "python", "path": "reward.py", "kwargs": {"scale": scale}}]
        tables = {"data": {"shuffle": False}, "train": {"steps": 2}, "reward": reward}
        return local.stage(write_recipe(tmp_path, model, REWARD, rows, rollout=SHORT, **tables))

    parent, fork = stage(1), stage(scale)
    local.attempt(parent, pause_after=1)
    checkpoints.link_checkpoint(*(CheckpointFolder(folder.checkpoints).path(1) for folder in (parent, fork)))
    result = local.attempt(fork, may_fail=True)
    assert (result.state, list(result.metrics)) == (state, [2])
    if state == "failed":
        assert_names(result.end.reason, "step 2", "advantage")
