"""Live edits in the driver: taken at a step boundary, and replayed at the same one."""

import gc

import pytest
import torch

from rlctl.engine.common.faults import OutOfMemory
from rlctl.engine.inference.native.sampler import NativeSampler
from rlctl.engine.trainer.trainer import Trainer
from rlctl.run import events
from rlctl.run.edits import AppliedEdits, RequestedEdits
from rlctl.run.events import Edit
from tests.support import local
from tests.support.models import make_model
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import distance
from tests.support.refusals import assert_names, refused


def order(folder, values, at=0):
    requested = RequestedEdits.read(folder.requested_edits)
    requested.edits.append(Edit(at, values, "tester", len(requested.edits) + 1))
    requested.write(folder.requested_edits)


def column(result, name):
    return {step: metrics.get(name) for step, metrics in result.metrics.items()}


def test_an_edit_is_replayed_at_its_step_after_a_crash(model, tmp_path):
    recipe = write_recipe(
        tmp_path,
        model,
        rollout=SHORT,
        train={"steps": 5, "updates_per_step": 2},
        checkpoint={"every_steps": 1000},
    )
    values = {
        "train.lr": 0.02,
        "algorithm.kl_coef": 0.5,
        "rollout.temperature": 0.5,
        "algorithm.clip_high": 0.01,
    }
    broken = local.stage(recipe)
    unbroken, untouched = local.copy_of(broken), local.copy_of(broken)

    def after_step(step):
        if step == 2:
            order(broken, values)
        if step == 4:
            raise local.Crash

    local.attempt(broken, after_step=after_step)
    replayed = local.attempt(broken)
    assert replayed.of_kind(Edit) == [Edit(3, values, "tester", 1)]
    assert column(replayed, "lr") == {1: 1e-3, 2: 1e-3, 3: 0.02, 4: 0.02, 5: 0.02}
    assert column(replayed, "kl")[2] is None and column(replayed, "kl")[3] > 0
    assert max(column(replayed, "logprob_gap/max").values()) < 1e-4  # both sides have the new temperature

    order(unbroken, values, at=3)
    assert distance(local.attempt(unbroken).tensors(5), replayed.tensors(5)) == 0
    unedited = local.attempt(untouched, pause_after=3)
    assert unedited.samples(2) == replayed.samples(2)
    assert unedited.metrics[3]["entropy"] > replayed.metrics[3]["entropy"]
    assert unedited.metrics[3]["clip_fraction"] < replayed.metrics[3]["clip_fraction"]


def test_an_edit_made_after_a_rewind_is_not_undone_by_the_replay_of_an_older_one(model, tmp_path):
    folder = local.stage(write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 4}))
    order(folder, {"train.lr": 0.5}, at=3)
    local.crash(folder, after=3)
    order(folder, {"train.lr": 0.25})
    assert set(column(local.attempt(folder), "lr").values()) == {0.25}


def test_a_run_that_is_cut_short_still_ends_with_an_evaluation_and_a_checkpoint(model, tmp_path):
    folder = local.stage(
        write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 9}, data={"eval": "rows.jsonl"})
    )
    result = local.attempt(folder, after_step=lambda step: step == 2 and order(folder, {"train.steps": 2}))
    assert (result.state, result.of_kind(events.Checkpoints)[-1].steps) == ("succeeded", [2])
    assert [step for step, score in column(result, "eval/reward").items() if score] == [0, 2]


def exhaust():
    torch.empty(2**50, dtype=torch.uint8)


def test_out_of_memory_in_training_lowers_the_budget_from_that_step_until_nothing_is_left(
    model, tmp_path, monkeypatch
):
    folder = local.stage(write_recipe(tmp_path, model, train={"steps": 3, "micro_batch_tokens": 300}))
    train, budgets = Trainer.train, []

    def short_of_memory_in_step_2(self, *arguments):
        budgets[-1].append(self.token_budget)
        return exhaust() if len(budgets[-1]) == 2 else train(self, *arguments)

    monkeypatch.setattr(Trainer, "train", short_of_memory_in_step_2)
    with refused("training", "rollout.max_response_tokens", kind=OutOfMemory):
        for _ in range(9):
            budgets.append([])
            assert local.attempt(folder).end.cause == "out_of_memory"
    longest = local.Plan.read(folder.plan).longest_prompt_tokens + 12
    assert budgets == [[300, 300], [300, 150], [300, longest], [300, longest]]
    assert AppliedEdits.read(folder.applied_edits).edits[-1] == Edit(
        2, {"train.gradient_checkpointing": True}, "rlctl"
    )


def test_out_of_memory_in_sampling_halves_the_batch_and_changes_no_completion(model, tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, model)
    unbroken, folder, step = local.run(recipe), local.stage(recipe), NativeSampler.step
    monkeypatch.setattr(
        NativeSampler, "step", lambda self: exhaust() if self._settings.batch_size > 6 else step(self)
    )
    end = local.attempt(folder).end
    assert end.cause == "out_of_memory"
    assert_names(end.reason, "step 1", "rollout.max_batch_size", 6)
    assert AppliedEdits.read(folder.applied_edits).edits == [Edit(1, {"rollout.max_batch_size": 6}, "rlctl")]
    assert local.attempt(folder).samples(1) == unbroken.samples(1)


@pytest.mark.gpu
def test_a_gpu_that_really_runs_out_of_memory_gets_there_with_a_smaller_budget(tmp_path):
    model = make_model(tmp_path / "model", intermediate_size=16384)
    rollout = {"prompts_per_step": 32, "samples_per_prompt": 16, "max_response_tokens": 64}
    train = {"micro_batch_tokens": 10**6, "gradient_checkpointing": False}
    folder = local.stage(
        write_recipe(tmp_path, model, rollout=rollout, train=train, resources={"accelerator": "gpu"})
    )
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.get_device_properties(0).total_memory)
    try:
        ends = [local.attempt(folder).end]
        while ends[-1].cause == "out_of_memory":
            gc.collect()
            ends.append(local.attempt(folder).end)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_names(ends[-2].reason, "train.micro_batch_tokens")
    assert ends[-1].state == "succeeded"
