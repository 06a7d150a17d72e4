"""Checkpoints are whole or absent, and a run that resumes from one equals a run that was left alone."""

import resource
import signal

import pytest

from rlctl import events
from rlctl.engine.checkpoints import CheckpointFolder
from rlctl.engine.worker import Worker
from rlctl.errors import RlctlError
from tests.support import local
from tests.support.local import needs_gpu
from tests.support.models import make_model
from tests.support.recipes import write_recipe
from tests.support.reference import distance


def kept(folder):
    return sorted(path.name for path in folder.checkpoints.iterdir())


@pytest.mark.parametrize(
    ("architecture", "accelerator"),
    [("qwen3", "cpu"), ("gpt2", "cpu"), pytest.param("qwen3", "gpu", marks=needs_gpu)],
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
    recipe = write_recipe(tmp_path, model_of(architecture), train=train, **tables)
    unbroken, folder = local.run(recipe), local.lay_out(recipe)
    assert local.attempt(folder, pause_after=2).state == "paused"
    resumed = local.attempt(folder)

    assert (resumed.state, list(resumed.metrics), kept(folder)) == ("succeeded", [3, 4], ["step-000004"])
    assert resumed.samples(3) == unbroken.samples(3)
    assert resumed.samples(3)[0].segments[1].version == 2
    assert resumed.metrics[3]["kl"] == unbroken.metrics[3]["kl"] > 0
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        assert distance(resumed.tensors(4, kind), unbroken.tensors(4, kind)) == 0


def test_a_torn_checkpoint_is_passed_over_and_the_log_says_so(model, tmp_path):
    folder = local.lay_out(write_recipe(tmp_path, model, train={"steps": 5}, checkpoint={"every_steps": 2}))
    local.attempt(folder, pause_after=4)
    (shard,) = CheckpointFolder(folder.checkpoints).path(4).glob("*.distcp")
    shard.write_bytes(shard.read_bytes()[:1000])
    resumed = local.attempt(folder)
    assert "the checkpoint of step 4 is damaged" in resumed.log
    assert "resuming from the checkpoint of step 2" in resumed.log
    assert events.Rewind(3) in resumed.events
    assert kept(folder) == ["damaged-000004", "step-000004", "step-000005"]


def test_a_save_that_fails_leaves_the_one_before_it_and_says_why(model, tmp_path, monkeypatch):
    folder = local.lay_out(write_recipe(tmp_path, model, train={"steps": 2}, checkpoint={"keep": 1}))
    local.attempt(folder, pause_after=1)
    save = Worker.save

    def save_on_a_small_disk(self, target):
        limits, handler = (
            resource.getrlimit(resource.RLIMIT_FSIZE),
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        )
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            save(self, target)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)

    with (
        monkeypatch.context() as patch,
        pytest.raises(RlctlError, match=r"checkpoint of step 2.*File too large"),
    ):
        patch.setattr(Worker, "save", save_on_a_small_disk)
        local.attempt(folder)
    assert kept(folder) == ["step-000001"]
    assert "resuming from the checkpoint of step 1" in local.attempt(folder).log


def test_the_timer_also_saves(model, tmp_path):
    result = local.run(
        write_recipe(tmp_path, model, train={"steps": 3}, checkpoint={"every_minutes": 1e-9, "keep": 9})
    )
    assert len(kept(result.folder)) == 3


def test_auto_values_are_not_decided_again_on_a_resume(model, tmp_path, monkeypatch):
    folder = local.lay_out(write_recipe(tmp_path, model, train={"steps": 2}))
    roomy, cramped = "2048 tokens; gradient checkpointing off", "256 tokens; gradient checkpointing on"
    assert roomy in local.attempt(folder, pause_after=1).log
    monkeypatch.setattr("rlctl.engine.devices.Device.total_memory", lambda self: 2**20)
    assert roomy in local.attempt(folder).log
    assert cramped in local.run(tmp_path / "recipe.toml").log


def test_a_starting_model_that_was_overwritten_is_noticed(tmp_path):
    folder = local.lay_out(write_recipe(tmp_path, make_model(tmp_path / "model")))
    make_model(tmp_path / "model", initializer_range=0.2)
    with pytest.raises(RlctlError, match="changed since the run was submitted"):
        local.attempt(folder)
