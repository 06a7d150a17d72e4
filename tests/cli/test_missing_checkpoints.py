"""No command takes an older or a worse checkpoint in place of one that is gone, and step 0 counts."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
import torch

from rlctl.rpc import protocol
from rlctl.run import events
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.models import load_plain
from tests.support.recipes import write_recipe, write_rows
from tests.support.records import STAY_QUEUED, add_to_database
from tests.support.refusals import assert_names, refused

SFT = {"algorithm": {"type": "sft"}, "rollout": None, "reward": None}
ROWS = [{"prompt": f"{number}", "response": "aaaaaaaa"} for number in range(4)]


@pytest.fixture
def ask(rlctl):
    return rlctl.ask


def stage(folder, model, held_out="aaaaaaaa", **checkpoint):
    """Training lowers the loss of the letter a, and raises that of any other."""
    write_rows(folder / "other.jsonl", [{"prompt": "9", "response": held_out}])
    tables = {"train": {"steps": 4, "lr": 0.02, "batch_size": 4}, "eval": {"every_steps": 2}}
    tables |= {"data": {"eval": "other.jsonl"}, "checkpoint": {"every_steps": 2} | checkpoint}
    return local.stage(write_recipe(folder, model, rows=ROWS, **SFT, **tables))


@pytest.fixture(scope="module")
def improved(model, tmp_path_factory):
    return local.attempt(stage(tmp_path_factory.mktemp("improved"), model))


@pytest.fixture(scope="module")
def collapsed(model, tmp_path_factory):
    result = local.attempt(stage(tmp_path_factory.mktemp("collapsed"), model, "QWERTYUIOPZXCVBNM"))
    losses = [result.metrics[step]["eval/loss"] for step in (0, 2, 4)]
    assert losses[0] < min(losses[1:])
    return result


@pytest.fixture(scope="module")
def paused(model, tmp_path_factory):
    """It has checkpoints of steps 2 and 3."""
    return local.attempt(stage(tmp_path_factory.mktemp("paused"), model), pause_after=3)


def without_step_0(rlctl, result):
    """As 0.1.0 stored a run."""
    kept = [
        events.Checkpoints([step for step in event.steps if step])
        if isinstance(event, events.Checkpoints)
        else event
        for event in result.events
    ]
    run, checkpoints = add_to_database(rlctl, local.Result(result.folder, result.end, kept))
    shutil.rmtree(checkpoints.path(0), ignore_errors=True)
    return run, checkpoints


def assert_is_the_model(folder, model):
    torch.testing.assert_close(
        load_plain(folder).state_dict(), load_plain(model).state_dict(), atol=0, rtol=0
    )


def test_a_cancelled_run_whose_checkpoints_were_pruned_is_not_resumed(rlctl, ask, paused):
    run, _ = add_to_database(rlctl, paused, "cancelled")
    rlctl("prune", run, "--keep=0", "--all")
    rlctl.refuses("resume", run, "--steps=9", at=run, naming=["step 3", f"fork {run}@0"])
    shown = ask(protocol.GetRun(run))
    assert (shown.state, shown.step, shown.steps, shown.pending_edits) == ("cancelled", 3, 4, [])


@pytest.mark.parametrize(
    ("state", "deleted", "fork_step"),
    [
        ("paused", "step-*/*", 0),
        ("failed", "step-*/*", 0),
        ("cancelled", "step-000003/*", 2),
        ("failed", "step-000003/*", 2),
        ("paused", "step-000003/optimizer*", 2),
    ],
)
def test_a_resume_never_falls_back_from_a_deleted_checkpoint(state, deleted, fork_step, rlctl, ask, paused):
    run, checkpoints = add_to_database(rlctl, paused, state)
    for path in checkpoints.root.glob(deleted):
        path.unlink()
    with refused(run, "step 3", "deleted", f"fork {run}@{fork_step}"):
        ask(protocol.Steer(run, "resume"))


def test_a_run_resumes_without_its_older_checkpoints(rlctl, ask, paused):
    run, checkpoints = add_to_database(rlctl, paused)
    shutil.rmtree(checkpoints.path(2))
    assert ask(protocol.Steer(run, "resume")).state == "queued"


@pytest.mark.parametrize(("save", "values"), [("weights", ["step 2", "model.path"]), ("off", [3])])
def test_with_no_full_checkpoint_only_a_failed_run_starts_over_and_says_so(
    save, values, rlctl, ask, model, tmp_path
):
    result = local.crash(stage(tmp_path, model, save=save), after=3)
    cancelled, _ = add_to_database(rlctl, result, "cancelled")
    with refused(cancelled, *values, f"fork {cancelled}@0"):
        ask(protocol.Steer(cancelled, "resume"))
    resumed = rlctl("resume", add_to_database(rlctl, result, "failed")[0])
    assert "queued" in resumed.stdout and "step 1" in resumed.stderr


def test_a_run_that_completed_no_step_starts_over(rlctl, ask, paused):
    run, checkpoints = add_to_database(rlctl, local.Result(paused.folder, paused.end, []), "cancelled")
    shutil.rmtree(checkpoints.root)
    assert ask(protocol.Steer(run, "resume")).state == "queued"


def test_a_finished_run_is_not_extended_from_an_older_checkpoint(rlctl, ask, improved):
    run, checkpoints = add_to_database(rlctl, improved)
    ask(protocol.EditRun(run, ["train.steps=6"]))
    shutil.rmtree(checkpoints.path(4))
    with refused(run, "step 4"):
        ask(protocol.Steer(run, "resume"))


def test_a_deleted_newest_checkpoint_is_neither_listed_nor_replaced_by_an_older(
    rlctl, ask, improved, tmp_path
):
    run, checkpoints = add_to_database(rlctl, improved)
    shutil.rmtree(checkpoints.path(4))
    assert ask(protocol.GetRun(run)).checkpoints == [2]
    for which in ("", "@best"):
        for command in (("export", run + which, tmp_path / "out"), ("fork", run + which, *STAY_QUEUED)):
            assert_names(rlctl.refuses(*command, at=run, naming=["step 4"]).partition("Fix:")[2], 2)
        for request in (protocol.GetSource(f"run:{run}{which}", later=False), protocol.Pin(run, which[1:])):
            with refused(run, "step 4"):
                ask(request)
    assert not (tmp_path / "out").exists()
    assert ask(protocol.GetSource(f"run:{run}@2", later=False)).which == "2"


def test_the_starting_model_is_never_the_newest_checkpoint(rlctl, ask, collapsed, tmp_path):
    run, checkpoints = add_to_database(rlctl, collapsed)
    rlctl("prune", run, "--keep=0")
    assert ask(protocol.GetRun(run)).checkpoints == checkpoints.steps() == [0]
    rlctl.refuses("export", run, tmp_path / "out", at=run, naming=["step 4"])
    assert [pruned.name for pruned in ask(protocol.Prune([run], 0, all=True))] == ["step-000000"]


@pytest.mark.parametrize("record", [add_to_database, without_step_0])
def test_the_best_export_of_a_collapsed_run_is_its_starting_model(record, rlctl, collapsed, model, tmp_path):
    run, _ = record(rlctl, collapsed)
    printed = rlctl("export", f"{run}@best", tmp_path / "out", "--json")
    assert json.loads(printed.stdout)["step"] == 0
    assert "step 0" in printed.stderr
    assert "step 0" in (tmp_path / "out" / "README.md").read_text()
    assert_is_the_model(tmp_path / "out", model)


def test_step_0_can_be_shown_pinned_forked_and_started_from(rlctl, ask, collapsed, model, tmp_path):
    run, checkpoints = add_to_database(rlctl, collapsed)
    assert "checkpoints  0, 2, 4" in rlctl("show", run).stdout
    assert ask(protocol.Pin(run, "best")) == ask(protocol.Pin(run, "0")) == 0
    ask(protocol.Prune([run], 1, all=True))
    assert checkpoints.steps() == [0, 4]

    recipe = write_recipe(tmp_path, f"run:{run}@best", rows=ROWS, train={"batch_size": 4}, **SFT)
    child = ask(protocol.GetRun(rlctl("submit", recipe, *STAY_QUEUED).stdout.strip()))
    weights = "weights-0.safetensors"
    assert Path(child.dir, "start", weights).samefile(checkpoints.path(0) / weights)

    fork = ask(protocol.GetRun(rlctl("fork", f"{run}@best", *STAY_QUEUED).stdout.strip()))
    assert fork.step == 0
    # The number of threads can change a gradient's last bits, so the fork gets its parent's CPUs back.
    folder, parent = RunFolder(Path(fork.dir)), Plan.read(collapsed.folder.plan)
    plan = Plan.read(folder.plan)
    plan.recipe_table["resources"] = parent.recipe_table["resources"]
    folder.plan.write_bytes(msgspec.json.encode(msgspec.structs.replace(plan, demand=parent.demand)))
    torch.testing.assert_close(local.attempt(folder).tensors(4), collapsed.tensors(4), atol=0, rtol=0)


def test_a_worse_checkpoint_does_not_stand_in_for_an_unsaved_step_0(rlctl, ask, collapsed):
    run, _ = without_step_0(rlctl, collapsed)
    for request in (protocol.GetSource(f"run:{run}@best", later=True), protocol.Pin(run, "best")):
        with refused(run, "step 0", f"rlctl export {run}@0"):
            ask(request)
