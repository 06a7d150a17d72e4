"""Data mixes: what a weight means, and that a run is still a function of recipe, data and seed."""

import shutil
from collections import Counter
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlctl.engine.data.prompts import Prompts
from rlctl.engine.data.sampling_order import DataMix
from rlctl.engine.jobs.check import check
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.recipes import write_recipe, write_rows
from tests.support.refusals import assert_names, refused


@pytest.fixture
def recipe(model, tmp_path):
    """Rows 1 to 6 are the first item's, and 7 and 9 the second's, which has two files and a dropped row."""
    write_rows(tmp_path / "b1.jsonl", [{"question": "b"}, {"question": "forbidden"}])
    write_rows(tmp_path / "b2.jsonl", [{"question": "c"}])
    return write_recipe(tmp_path, model, data={"train": ["rows.jsonl", "b?.jsonl"], "weights": [1, 3]})


def drawn(folder, start, count, seed):
    return [prompt.row for prompt in Prompts(folder.prompts("train")).draw(start, count, seed)]


def test_a_weight_is_a_share_of_the_draws_whatever_the_size(recipe):
    folder = local.stage(recipe)
    assert drawn(folder, 0, 8, None) == [7, 1, 9, 7, 9, 2, 7, 9]
    assert Counter(drawn(folder, 0, 24, 1)) == {1: 1, 2: 1, 3: 1, 4: 1, 5: 1, 6: 1, 7: 9, 9: 9}
    laps = [
        [row for row in drawn(folder, start, 24, seed) if row < 7] for start in (0, 24) for seed in (1, 2)
    ]
    assert len({*map(tuple, laps)}) == 4
    plan = Plan.read(folder.plan)
    assert plan.rows == 8
    assert_names(plan.notes[1].partition("b?.jsonl")[2], "75.0%", 2, 3)
    assert plan.recipe.data.weights == [1, 3]


def test_without_weights_every_row_comes_once_in_the_order_that_the_seed_has_always_given(recipe):
    epochs = [7, 3, 4, 1, 5, 2, 9, 6, 9, 1, 7, 6, 2, 5, 3, 4]  # runs on disk resume by this order
    assert drawn(local.stage(recipe, "data.weights=[]"), 0, 16, 1) == epochs


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.floats(0.01, 100)), min_size=2, max_size=5), st.integers(0, 99)
)
def test_the_stream_is_the_same_from_any_position_and_keeps_to_the_shares(parts, start):
    sizes, weights = zip(*parts, strict=True)
    whole = list(islice(DataMix(sizes, weights).rows(0, 5), 120))
    assert list(islice(DataMix(sizes, weights).rows(start, 5), 20)) == whole[start : start + 20]
    assert abs(sum(row < sizes[0] for row in whole) - 120 * weights[0] / sum(weights)) <= len(parts) / 2


def test_a_data_mix_resumes_bit_for_bit_and_an_epoch_is_as_many_draws_as_rows(recipe):
    changes = ("train.epochs=1.5", "checkpoint.every_steps=1")
    whole, broken = local.run(recipe, *changes), local.stage(recipe, *changes)
    local.crash(broken, after=3)
    resumed = local.attempt(broken)
    assert [whole.metrics[step]["epoch"] for step in (1, 2, 3, 4)] == [3 / 8, 6 / 8, 9 / 8, 12 / 8]
    assert sum(sample.row >= 7 for step in (1, 2, 3, 4) for sample in whole.samples(step)) == 9 * 4
    assert [sample.row for sample in resumed.samples(4)] == [sample.row for sample in whole.samples(4)]
    torch.testing.assert_close(resumed.tensors(4), whole.tensors(4), rtol=0, atol=0)


def test_a_fork_goes_on_with_its_parents_draws(recipe, tmp_path):
    parent = local.run(recipe, "train.steps=2", "checkpoint.every_steps=1")
    plan, fork = Plan.read(parent.folder.plan), RunFolder(tmp_path / "fork")
    shutil.copytree(parent.folder.code, fork.code)
    (tmp_path / "rows.jsonl").unlink()
    check(plan.recipe, plan.demand, fork, [], origin=parent.folder)
    shutil.copytree(*(CheckpointFolder(run.checkpoints).path(1) for run in (parent.folder, fork)))
    rows = [sample.row for sample in local.attempt(fork).samples(2)]
    assert rows == [sample.row for sample in parent.samples(2)] and sum(row >= 7 for row in rows) == 2 * 4


def test_a_round_of_rejection_sampling_draws_from_the_data_mix(recipe):
    result = local.run(recipe, "algorithm.type=rft", "algorithm.rounds=1", "algorithm.outcome_threshold=0")
    assert result.state == "succeeded"
    assert sum(sample.row >= 7 for sample in result.samples(1)) == 6 * 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("data.weights=[1]", ["data.train", 2]),
        ("data.weights=[1, 0]", [0]),
        ("data.train.1={}/none.jsonl", ["none.jsonl"]),
    ],
)
def test_weights_that_cannot_be_kept_to_are_refused(change, named, recipe, tmp_path):
    write_rows(tmp_path / "none.jsonl", [{"question": "forbidden"}])
    with refused("data.weights", *named):
        local.stage(recipe, change.format(tmp_path))
