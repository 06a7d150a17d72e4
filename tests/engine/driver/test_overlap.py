"""What a step does not wait for, and what it does not compute."""

import errno
import functools
import threading

import pytest
import torch

from rlctl.engine import devices
from rlctl.engine.common.faults import OutOfHostMemory, OutOfMemory
from rlctl.engine.driver import journal_writer
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.trainer.trainer import Trainer
from rlctl.engine.workers.parts.checkpoint_shards import CheckpointShards
from rlctl.engine.workers.parts.profiler import Profiler
from rlctl.engine.workers.train_worker import TrainWorker
from rlctl.run import events, journal
from tests.support import local
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import distance
from tests.support.refusals import refused


def note_calls(monkeypatch, calls, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(name) or original(*arguments))


def test_rewards_begin_while_other_completions_are_still_sampled(model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "rlctl.engine.workers.inference_worker._SAMPLING_SLICE_SECONDS", 1e-4
    )  # one token a call
    folder = local.stage(write_recipe(tmp_path, model, rollout={"max_response_tokens": 60}))
    note_calls(monkeypatch, calls := [], TrainWorker, "sample")
    note_calls(monkeypatch, calls, RewardPool, "score")
    local.attempt(folder)
    assert "sample" in calls[calls.index("score") :]


@pytest.mark.parametrize(("updates", "passes"), [(1, 0), (3, 2)])
def test_only_later_mini_batches_need_a_pass_for_old_logprobs(updates, passes, model, tmp_path, monkeypatch):
    note_calls(monkeypatch, calls := [], Trainer, "score")
    assert (
        local.run(write_recipe(tmp_path, model, rollout=SHORT, train={"updates_per_step": updates})).state
        == "succeeded"
    )
    assert len(calls) == passes


def test_steps_go_on_while_the_journal_is_stuck(model, tmp_path, monkeypatch):
    append, trained = journal.Journal.append, threading.Event()

    def stuck(self, entry):
        if not trained.wait(60):
            raise OSError("a step waited for the journal")
        append(self, entry)

    monkeypatch.setattr(journal.Journal, "append", stuck)
    folder = local.stage(write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 3}))
    result = local.attempt(folder, after_step=lambda step: step == 2 and trained.set())
    assert [event.step for event in result.of_kind(events.Samples)] == [1, 2, 3]


def test_a_failed_write_leaves_no_hole_in_the_journal_and_is_not_called_success(tmp_path, monkeypatch):
    append, queued = journal.Journal.append, threading.Event()

    def failing(self, entry):
        if b"second" in entry and queued.wait(60):
            raise OSError(errno.ENOSPC, "No space left on device")
        append(self, entry)

    monkeypatch.setattr(journal.Journal, "append", failing)
    record = Recorder(journal.Journal(tmp_path / "journal"), str)
    for text in ("first", "second", "third"):
        record.log(text)
    queued.set()
    for later in (record.sync, lambda: record.log("fourth")):
        with pytest.raises(OSError) as failure:
            later()
        assert failure.value.errno == errno.ENOSPC
    record.end(events.Ended("succeeded"))
    first, complaint, end = (entry.event for entry in journal.read(tmp_path / "journal"))
    assert (first.text, complaint.level, end.state, end.cause) == ("first", "error", "paused", "disk_full")


def test_a_backlog_past_its_limit_makes_the_writer_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(journal_writer, "_MOST_PENDING", 1)
    record = Recorder(journal.Journal(tmp_path / "journal"), str)
    for count in range(200):
        record.log("a line")
        assert len(list(journal.read(tmp_path / "journal"))) >= count


def test_the_next_step_samples_while_a_checkpoint_is_copied_and_its_update_waits(
    model, tmp_path, monkeypatch
):
    recipe = write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 2}, checkpoint={"every_steps": 1})
    expected = local.run(recipe)
    step, updating, updated, updates = Trainer._step, threading.Event(), threading.Event(), []

    def watched_step(self, lr):
        updates.append(lr)
        if len(updates) == 2:
            updating.set()
        norm = step(self, lr)
        if len(updates) == 2:
            updated.set()
        return norm

    def late_copy(tensor):
        assert updating.wait(60), "step 2 waited for the copy before its update"
        updated.wait(0.02)  # time for an update that does not wait to spoil the copy
        return tensor.clone()

    monkeypatch.setattr(Trainer, "_step", watched_step)
    monkeypatch.setattr(devices.Device, "copier", lambda self: late_copy)
    result = local.run(recipe)
    for kind in ("weight", "exp_avg"):
        assert distance(result.tensors(1, kind), expected.tensors(1, kind)) == 0


@pytest.mark.parametrize("size", [(), (3,), (5, 7)])
def test_a_copy_through_a_small_buffer_is_whole(size):
    tensor = torch.randn(size)
    assert torch.equal(devices.copy_through(torch.empty(16, dtype=torch.uint8), tensor), tensor)


def test_a_copy_that_finds_no_memory_fails_the_run_and_publishes_nothing(model, tmp_path, monkeypatch):
    def no_memory(tensor):
        raise MemoryError

    monkeypatch.setattr(devices.Device, "copier", lambda self: no_memory)
    folder = local.stage(
        write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 3}, checkpoint={"every_steps": 1})
    )
    with refused("saving", kind=OutOfMemory):
        local.attempt(folder)
    assert not list(folder.checkpoints.glob("step-*"))


@pytest.mark.parametrize(
    ("setting", "blamed"), [("checkpoint.every_steps=1", "saving"), ("train.profile_steps=[2]", "tracing")]
)
def test_a_host_that_a_checkpoint_or_a_trace_has_filled_does_not_shrink_the_batch(
    setting, blamed, model, tmp_path, monkeypatch
):
    sample = TrainWorker.sample

    def ended_in_step_2(self, requests, *others):
        if any(one.key.step == 2 for one in requests.values()):
            raise OutOfHostMemory("sampling", "Ray ended trainer 0")
        return sample(self, requests, *others)

    monkeypatch.setattr(TrainWorker, "sample", ended_in_step_2)
    for part, name in ((CheckpointShards, "poll_save"), (Profiler, "begin_trace")):
        monkeypatch.setattr(part, name, functools.wraps(getattr(part, name))(lambda self: None))
    monkeypatch.setattr("rlctl.engine.driver.loop._SALVAGE_SECONDS", 0.01)
    recipe = write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 3}, checkpoint={"every_steps": 3})
    with refused(blamed, "trainer 0", kind=OutOfMemory):
        local.run(recipe, setting)
    assert "rollout.max_batch_size" in local.run(recipe).end.reason
