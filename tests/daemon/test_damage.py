"""Run folders that are damaged, or cannot be read for a while."""

from pathlib import Path

from rlctl.run.folder import RunFolder
from tests.support.cli import GATED_REWARD, Gate, until
from tests.support.installs import append
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names
from tests.support.tracked import warnings

FAILING_JOURNAL = """
def read(folder, offset=0, read=read):
    if (folder.parents[2] / "outage").exists():
        raise OSError(116, "Stale file handle")
    return read(folder, offset)
"""
STUCK_ON_RANK_1 = """
def write(path, *contents, write=write):
    while path.name.endswith("-1.safetensors"):
        __import__("time").sleep(1)
    return write(path, *contents)
"""


def test_steps_that_the_daemon_could_not_read_are_taken_in_later(restarted_rlctl, installed, model, tmp_path):
    rlctl, gate = restarted_rlctl, Gate(tmp_path / "gate")
    append(installed / "rlctl/run/journal.py", FAILING_JOURNAL)
    append(installed / "rlctl/daemon/scheduling/attempt.py", "_OUTAGE_SECONDS = 3\n")
    rlctl("daemon", "stop")
    rlctl("daemon", "start", cwd=installed)  # only the daemon uses this copy
    tables = {"train": {"steps": 3}, "checkpoint": {"every_steps": 1}, "recovery": {"backoff_seconds": 3600}}
    run = rlctl.queue(write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, **tables))
    folder = Path(rlctl.reach(run, state="running")["dir"])
    gate.wait_until_held_at(1)
    (folder / "outage").touch()
    gate.allow(2)
    shown = rlctl.reach(run, state="queued", attempts=2)
    assert (rlctl.causes(run), shown["step"]) == (["lost_storage"] * 2, 0)
    assert shown["checkpoints"]

    (folder / "outage").unlink()
    gate.allow(100)
    rlctl("pause", run)
    rlctl("resume", run, "--follow")
    assert [step["step"] for step in rlctl.json("metrics", run)] == [1, 2, 3]


def test_one_rank_that_cannot_write_its_checkpoint_is_a_hang(rlctl, installed, model, tmp_path):
    append(installed / "rlctl/engine/models/shards.py", STUCK_ON_RANK_1)
    tables = {"resources": {"devices_per_node": 2}, "recovery": {"hang_minutes": 0.1, "retries": 0}}
    run = rlctl.submit(write_recipe(tmp_path, model, **tables), cwd=installed)
    assert_names(rlctl.json("wait", run, status=1)["reason"], "6s", "saving")
    assert rlctl.causes(run) == ["hang"]


def test_a_run_with_damaged_files_ends_and_can_be_removed(rlctl, model, tmp_path):
    gate = Gate(tmp_path / "gate")
    recipe = write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, notify={"command": ["true"]})
    run = rlctl.queue(recipe)
    folder = RunFolder(Path(rlctl.reach(run, state="running")["dir"]))
    for path in (folder.plan, folder.requested_edits, folder.environment):
        path.write_text("[]")
    assert rlctl.json("cancel", run)["state"] == "cancelled"
    until(lambda: any("notify.command" in text for text in warnings(rlctl, run)))
    rlctl("rm", run)
    assert not folder.root.exists()
