"""Checkpoints are whole or absent, and a run that resumes from one equals a run that was left alone."""

import errno
import json
import resource
import threading

import pytest
import torch

from rlctl.engine.common import faults
from rlctl.engine.models import shards
from rlctl.engine.trainer.trainer import Trainer
from rlctl.errors import RlctlError
from rlctl.run import events
from rlctl.run.checkpoints import FORMAT, CheckpointFolder, best, read_manifest
from rlctl.run.edits import RequestedEdits
from tests.support import local
from tests.support.models import make_model, make_shallow
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import distance
from tests.support.refusals import assert_names, refused


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_shallow(tmp_path_factory.mktemp("shallow"))


def kept(folder):
    return sorted(path.name for path in folder.checkpoints.iterdir())


@pytest.fixture(scope="module")
def five_steps(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("five-steps")
    return write_recipe(folder, model, rollout=SHORT, train={"steps": 5}, checkpoint={"every_steps": 2})


@pytest.fixture(scope="module")
def left_alone(five_steps):
    return local.run(five_steps)


@pytest.fixture(scope="module")
def paused_at_step_4(five_steps):
    return local.attempt(local.stage(five_steps), pause_after=4).folder


@pytest.mark.parametrize(
    ("architecture", "accelerator"),
    [("qwen3", "cpu"), ("gpt2", "cpu"), pytest.param("qwen3", "gpu", marks=pytest.mark.gpu)],
)
def test_resuming_at_the_end_of_an_epoch_with_a_kl_term_changes_nothing(
    architecture, accelerator, model_of, tmp_path
):
    tables = {
        "algorithm": {"kl_coef": 1.0},
        "checkpoint": {"keep": 1},
        "resources": {"accelerator": accelerator},
    }
    train = {"steps": 4, "schedule": "cosine", "deterministic": True, "updates_per_step": 2}
    recipe = write_recipe(tmp_path, model_of(architecture), rollout=SHORT, train=train, **tables)
    unbroken, folder = local.run(recipe), local.stage(recipe)
    assert local.attempt(folder, pause_after=2).state == "paused"
    resumed = local.attempt(folder)

    assert (resumed.state, list(resumed.metrics), kept(folder)) == ("succeeded", [3, 4], ["step-000004"])
    assert resumed.samples(3) == unbroken.samples(3)
    assert resumed.samples(3)[0].segments[1].version == 2
    assert resumed.metrics[3]["kl"] == unbroken.metrics[3]["kl"] > 0
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        assert distance(resumed.tensors(4, kind), unbroken.tensors(4, kind)) == 0


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights-0.safetensors", lambda data: data[:1000]),
        ("optimizer-0.safetensors", lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
        ("manifest.json", lambda data: b"\xff" * len(data)),
    ],
    ids=["cut short", "one bit", "manifest"],
)
def test_a_damaged_checkpoint_is_passed_over_and_the_log_says_so(name, damage, paused_at_step_4):
    folder = local.copy_of(paused_at_step_4)
    file = CheckpointFolder(folder.checkpoints).path(4) / name
    file.write_bytes(damage(file.read_bytes()))
    resumed = local.attempt(folder)
    (warning,) = (log for log in resumed.of_kind(events.Log) if log.level == "warning")
    assert_names(warning.text, "step 4", "damaged-000004")
    assert_names(resumed.log, "step 2")
    assert events.Rewind(3) in resumed.events
    assert kept(folder) == ["damaged-000004", "step-000004", "step-000005"]


def test_a_save_that_fails_leaves_the_one_before_it_and_says_why(model, tmp_path, monkeypatch):
    folder = local.stage(
        write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 2}, checkpoint={"keep": 1})
    )
    local.attempt(folder, pause_after=1)
    write = shards.write

    def write_on_a_small_disk(path, *contents):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)  # Python ignores the signal that goes with it
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            return write(path, *contents)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(OSError) as failure:
        patch.setattr(shards, "write", write_on_a_small_disk)
        local.attempt(folder)
    assert failure.value.errno == errno.EFBIG
    assert_names(str(failure.value), "step 2")
    assert (faults.ending(failure.value).state, faults.ending(failure.value).cause) == ("paused", "disk_full")
    assert kept(folder) == ["step-000001"]
    assert events.Rewind(2) in local.attempt(folder).events


def test_the_timer_also_saves(model, tmp_path):
    result = local.run(
        write_recipe(
            tmp_path, model, rollout=SHORT, train={"steps": 3}, checkpoint={"every_minutes": 1e-9, "keep": 9}
        )
    )
    assert len(kept(result.folder)) == 3


def test_auto_values_are_not_decided_again_on_a_resume(model, tmp_path, monkeypatch):
    folder = local.stage(write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 2}))
    fresh, tunings = local.copy_of(folder), []

    def note_memory_settings(method, *arguments):
        if method == "load_models":
            tunings.append((arguments[0].micro_batch_tokens, arguments[0].gradient_checkpointing))

    assert_names(local.attempt(folder, pause_after=1, before_call=note_memory_settings).log, 2048)
    monkeypatch.setattr("rlctl.engine.devices.Device.total_memory", lambda self: 2**20)
    local.attempt(folder, before_call=note_memory_settings)
    assert_names(local.attempt(fresh, pause_after=1, before_call=note_memory_settings).log, 256)
    assert tunings == [(2048, False), (2048, False), (256, True)]


def test_a_starting_model_that_was_overwritten_is_noticed(tmp_path):
    folder = local.stage(write_recipe(tmp_path, make_model(tmp_path / "model")))
    make_model(tmp_path / "model", initializer_range=0.2)
    with refused("model.path", tmp_path / "model", kind=RlctlError):
        local.attempt(folder)


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_reach_into_it(
    model, tmp_path, monkeypatch
):
    recipe = write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 3}, checkpoint={"every_steps": 2})
    expected = local.run(recipe, "train.steps=2").tensors(2)
    write, train, updates, trained_on = shards.write, Trainer.train, [], threading.Event()

    def counting(*arguments):
        updates.append(train(*arguments))
        if len(updates) == 3:
            trained_on.set()
        return updates[-1]

    def late(path, *contents):
        assert trained_on.wait(60), "step 3 waited for the checkpoint of step 2"
        return write(path, *contents)

    monkeypatch.setattr(Trainer, "train", counting)
    monkeypatch.setattr(shards, "write", late)
    result = local.run(recipe)
    assert distance(result.tensors(2), expected) == 0 < distance(result.tensors(3), expected)


def test_the_newest_the_best_milestones_and_pinned_steps_are_kept(model, tmp_path):
    # 12 completions a step and 6 an evaluation, which all score highest after step 2.
    code = """
        import itertools, zlib
        calls = itertools.count(-6)
        def compute_score(solution_str, **_):
            return (next(calls) // 18 == 1) * 5 + zlib.crc32(solution_str.encode()) % 100 / 100
    """
    tables = {"data": {"eval": "rows.jsonl"}, "eval": {"every_steps": 1}, "train": {"steps": 7}}
    checkpoint = {"every_steps": 6, "keep": 1, "keep_every_steps": 5}
    folder = local.stage(write_recipe(tmp_path, model, code, rollout=SHORT, checkpoint=checkpoint, **tables))
    RequestedEdits(pinned=[3], needed={"child": "4"}).write(folder.requested_edits)
    local.attempt(folder)
    checkpoints = CheckpointFolder(folder.checkpoints)
    assert checkpoints.steps() == [2, 3, 4, 5, 7]
    assert best(checkpoints.manifests(), 1) == [2]


@pytest.mark.parametrize(("save", "left"), [("weights", {4: False, 5: False}), ("off", {})])
def test_without_full_checkpoints_a_pause_still_loses_nothing(save, left, five_steps, left_alone):
    folder = local.stage(five_steps, f"checkpoint.save={save}")
    local.attempt(folder, pause_after=1)
    resumed = local.attempt(folder)
    assert list(resumed.metrics) == [2, 3, 4, 5]
    assert resumed.samples(5) == left_alone.samples(5)
    assert {one.step: one.resumable for one in CheckpointFolder(folder.checkpoints).manifests()} == left


def test_with_weights_only_a_crash_starts_over_and_keeps_them_until_they_are_replaced(model, tmp_path):
    checkpoint = {"save": "weights", "every_steps": 2}
    folder = local.stage(
        write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 5}, checkpoint=checkpoint)
    )
    local.crash(folder, after=3)
    before = local.read_checkpoint(folder.root, 2)
    assert local.crash(folder, after=1).of_kind(events.Rewind) == [events.Rewind(0)]
    assert distance(local.read_checkpoint(folder.root, 2), before) == 0


def test_shares_are_read_by_another_number_of_ranks(tmp_path):
    whole = torch.arange(15.0).reshape(5, 3)
    for rank, share in enumerate([*whole.chunk(4), whole[:0]]):  # 2, 2, 1 and 0 rows
        shards.write(
            tmp_path / f"weights-{rank}.safetensors", {"w": share.clone(), "step": torch.tensor(7.0)}
        )
    shards.read(tmp_path, "weights", read := {"w": torch.zeros(5, 3), "step": torch.zeros(())})
    assert torch.equal(read["w"], whole) and read["step"] == 7


def test_a_manifest_of_an_earlier_format_is_read_and_a_later_one_is_refused(tmp_path):
    fields = {"step": 3, "state": {}, "score": None, "files": {}}
    (tmp_path / "manifest.json").write_text(json.dumps(fields | {"format": 1}))
    assert read_manifest(tmp_path).step == 3
    (tmp_path / "manifest.json").write_text(json.dumps(fields | {"format": FORMAT + 1}))
    with refused(tmp_path, "newer", kind=RlctlError):
        read_manifest(tmp_path)
