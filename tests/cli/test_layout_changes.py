"""`rlctl resume --set` with layout keys: what is refused, what is recorded, and what the driver does."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

import rlctl as package
from rlctl.config.layout_keys import with_layout
from rlctl.daemon.store.writer import Store, open_database
from rlctl.engine.jobs import layout
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.trainer.trainer import Trainer
from rlctl.run import edits
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.events import Edit
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system import machine
from rlctl.system.environment import WARM, Environment
from rlctl.system.resources import Demand, Slots
from tests.support import local
from tests.support.cli import until
from tests.support.installs import install
from tests.support.recipes import write_recipe
from tests.support.records import STAY_QUEUED, TOO_MANY_CPUS, add_to_database
from tests.support.reference import distance
from tests.support.refusals import refused

ROWS = [{"prompt": f"{number}", "response": "aaaaaaaa"} for number in range(6)]
OFFLOAD = {"train.offload": ["optimizer"]}
AFTER_OOM = Edit(2, {"train.micro_batch_tokens": 30, "train.gradient_checkpointing": True}, "rlctl")
BY_THE_USER = Edit(1, {"train.lr": 0.01}, "tester", 1)


@pytest.fixture(scope="module")
def paused(model, tmp_path_factory):
    """It has a checkpoint of each of its first two steps, a live edit, and an edit that followed an OOM."""
    tables = {"algorithm": {"type": "sft"}, "rollout": None, "reward": None, "checkpoint": {"every_steps": 1}}
    train = {"steps": 4, "batch_size": 4}
    folder = local.stage(
        write_recipe(tmp_path_factory.mktemp("sft"), model, rows=ROWS, train=train, **tables)
    )
    edits.RequestedEdits(edits=[BY_THE_USER]).write(folder.requested_edits)
    edits.AppliedEdits(edits=[BY_THE_USER, AFTER_OOM]).write(folder.applied_edits)
    return local.attempt(folder, pause_after=2)


def changed(folder, values=OFFLOAD):
    """Return a copy of a run's folder, with the plan that the daemon would have put there."""
    folder = local.copy_of(folder)
    plan = Plan.read(folder.plan)
    recipe = with_layout(plan.recipe_table, values)
    layout.run(str(folder.root), recipe, msgspec.to_builtins(plan.demand), "tester", here=True)
    RunFolder(folder.layout_trial).plan.replace(folder.plan)
    shutil.rmtree(folder.layout_trial)
    return folder


def test_the_memory_settings_are_chosen_again_and_only_the_users_edits_go_on(paused, monkeypatch):
    folder = changed(paused.folder)
    folder.memory_settings.write_bytes(msgspec.json.encode(MemorySettings(512, True, 4)))
    applied = edits.AppliedEdits.read(folder.applied_edits)
    applied.edits.append(Edit(4, {"train.micro_batch_tokens": 20}, "rlctl"))  # of an attempt that then failed
    applied.write(folder.applied_edits)
    broken = local.copy_of(folder)
    train, budgets = Trainer.train, []
    monkeypatch.setattr(Trainer, "train", lambda *call: budgets.append(call[0].token_budget) or train(*call))

    result = local.attempt(folder)
    assert budgets == [2048, 2048]
    assert "gradient checkpointing off" in result.log and "host memory: optimizer" in result.log
    assert {step: metrics["lr"] for step, metrics in result.metrics.items()} == {3: 0.01, 4: 0.01}
    assert result.of_kind(Edit) == [Edit(3, OFFLOAD, "tester")]

    local.crash(broken, after=1)
    assert distance(local.attempt(broken).tensors(4), result.tensors(4)) == 0
    assert broken.applied_edits.read_bytes() == folder.applied_edits.read_bytes()


def test_the_change_is_recorded_at_the_step_from_which_it_really_holds(paused):
    folder = changed(paused.folder)
    local.crash(folder, after=1)
    next(CheckpointFolder(folder.checkpoints).path(2).glob("weights-*")).write_bytes(b"damaged")
    assert local.attempt(folder, pause_after=1).of_kind(Edit) == [Edit(2, OFFLOAD, "tester")]


def test_a_layout_that_does_not_fit_the_memory_is_refused(paused, monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda _: Plan.read(paused.folder.plan).memory_bytes + 1)
    with refused("resources", "does not fit"):
        changed(paused.folder, {"resources.devices_per_node": 4})


def test_a_run_of_an_older_release_gets_the_layout_that_was_checked(paused):
    folder = local.copy_of(paused.folder)
    stored = json.loads(folder.plan.read_text())
    del stored["recipe"]["train"]["sharding"]
    folder.plan.write_text(json.dumps(stored))
    assert Plan.read(changed(folder, {"resources.nodes": 2}).plan).recipe.train.sharding == "auto"


def test_a_refusal_changes_nothing(rlctl, paused, tmp_path):
    run, _ = add_to_database(rlctl, paused, "failed")
    before = rlctl.show(run)
    folder = RunFolder(Path(before["dir"]))
    files = sorted(folder.root.rglob("*")), folder.plan.read_bytes()
    two = "resources.devices_per_node=2"
    for values, place, naming in [
        ([two, "seed=2"], "seed", ["rlctl fork"]),
        ([two, "lr=-1"], "train.lr", []),
        (["resources.devices_per_node=0"], "resources.devices_per_node", []),
        (["teacher.0.devices_per_node=1"], "teacher.0.devices_per_node", []),
        (["resources.nodes=2", "lr=0.5"], "resources", ["nodes", 2, 1]),
        ([two, "train.steps=1"], "train.steps", ["step 2"]),  # this is found only after the check
    ]:
        rlctl.refuses("resume", run, *(f"--set={value}" for value in values), at=place, naming=naming)
    rlctl.refuses("set", run, two, at="resources.devices_per_node", naming=["rlctl resume --set"])

    (install(tmp_path) / "rlctl/engine/jobs/layout.py").unlink()
    Environment.capture({"PYTHONPATH": str(tmp_path), WARM: "0"}, ()).write(folder.environment)
    rlctl.refuses("resume", run, f"--set={two}", at=run, naming=["interpreter", "Upgrade"])
    assert (sorted(folder.root.rglob("*")), folder.plan.read_bytes()) == files
    assert rlctl.show(run) == before


def test_a_change_is_pending_until_an_attempt_starts_and_a_fork_has_the_layout_of_its_step(rlctl, paused):
    run, _ = add_to_database(rlctl, local.attempt(changed(paused.folder), pause_after=1))
    rlctl("resume", run, "--set=resources.devices_per_node=3", "--set=lr=0.5", *STAY_QUEUED)
    rlctl.refuses("resume", run, "--reload-code", *STAY_QUEUED, at="--reload-code")  # it is not ignored
    shown = rlctl.show(run)
    assert (shown["state"], shown["demand"]["trainers_per_node"]) == ("queued", 3)
    assert [edit["values"] for edit in shown["pending_edits"]] == [
        {"resources.devices_per_node": 3, "resources.cpus": TOO_MANY_CPUS},
        {"train.lr": 0.5},
    ]
    assert 'step 3: train.offload = ["optimizer"] (by tester)' in rlctl("show", run).stdout
    now, first = shown["recipe"], shown["starting_recipe"]
    assert (now["train"]["offload"], now["train"]["micro_batch_tokens"]) == (["optimizer"], "auto")
    assert (first["train"]["offload"], now["resources"]["devices_per_node"]) == ([], 1)

    fork = rlctl.show(rlctl("fork", f"{run}@2", *STAY_QUEUED).stdout.strip())
    assert (fork["recipe"]["train"]["offload"], fork["recipe"]["train"]["micro_batch_tokens"]) == ([], 30)
    assert (fork["demand"]["trainers_per_node"], fork["pending_edits"]) == (1, [])


def test_a_daemon_that_died_after_replacing_the_plan_does_not_start_the_run_on_the_old_devices(rlctl, paused):
    run, _ = add_to_database(rlctl, paused)
    rlctl("resume", run, *STAY_QUEUED)
    with closing(open_database(rlctl.home.database)) as database, database.atomic():
        Store(database).set_demand(run, Demand(Slots(cpus=1)))
    with rlctl.shell():
        package.Run(run).pause()
        package.Run(run).resume()
    until(lambda: rlctl.causes(run) == ["", "preempted"])
    assert rlctl.reach(run, state="queued")["demand"]["each"]["cpus"] == TOO_MANY_CPUS
