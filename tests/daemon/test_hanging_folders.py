"""Run folders on a mount that hangs. Opening a FIFO blocks in the kernel, as a file on such a mount does."""

import asyncio
import os
import threading

import psutil
import pytest

from benchmarks.stage import Stage
from rlctl.daemon.files import folders
from rlctl.errors import RlctlError
from rlctl.rpc import protocol
from rlctl.run import edits, events
from rlctl.run.folder import RunFolder
from tests.support.cli import Cli, until
from tests.support.refusals import refused
from tests.support.standins import Daemon, start_driver

IMPATIENT = """
    from rlctl.daemon.files import folders
    folders.TIMEOUT_SECONDS, folders.BRIEF_SECONDS = 3, 2
"""


@pytest.fixture
def cli(tmp_path):
    cli = Cli(tmp_path)
    cli.patch_daemon(IMPATIENT)
    return cli


@pytest.fixture
def stage(cli, plan):
    return Stage(cli.home, plan)


def hang(path):
    os.mkfifo(fifo := path.with_name("fifo"))
    fifo.replace(path)


def recover(path, content):
    """The reader that hangs gets `content`, and later readers find a plain file."""
    with path.open("wb") as fifo:
        path.with_name("plain").write_bytes(content)
        path.with_name("plain").replace(path)
        fifo.write(content)


def step(number):
    return events.Metrics(number, {"time/step": 1.0})


@pytest.mark.daemon
def test_a_run_whose_folder_hangs_holds_up_nothing_else_and_loses_nothing(cli, stage):
    stuck, healthy = start_driver(stage, "a0000001"), start_driver(stage, "a0000002")
    folder = RunFolder(cli.home.runs / "a0000001")
    hang(folder.heartbeat(1))
    with Daemon(cli, adopting=True) as daemon:
        assert daemon.reach("a0000001", lambda run: str(folder.root) in run.reason).state == "running"
        stuck.write(step(1))
        healthy.write(step(1))
        healthy.end()
        assert "recipe" in daemon.ask(protocol.GetRun("a0000001")).reason
        assert daemon.ask(protocol.GetRun("a0000002")).recipe

        daemon.ask(protocol.Steer("a0000001", "cancel"))
        daemon.reach("a0000001", lambda run: run.state == "cancelled")
        assert daemon.reach("a0000002", lambda run: run.state == "succeeded").step == 1
        threads = psutil.Process(daemon.process.pid).num_threads()
        for request in 20 * [
            protocol.EditRun("a0000001", ["lr=0.5"]),
            protocol.Pin("a0000001", "1"),
            protocol.Steer("a0000001", "resume"),
            protocol.ReplaceCode("a0000001", {}),
            protocol.Remove("a0000001"),
            protocol.Prune(["a0000001"]),
            protocol.GetDiskUse(["a0000001"]),
            protocol.FindTasks("a0000001"),
            protocol.GetSource("run:a0000001", True),
            protocol.Fork("a0000003", "a0000001", "", [], "/", {}, {}, protocol.Queueing()),
            protocol.Submit([str(folder.root)]),
        ]:
            with refused(folder.root, "mount", kind=RlctlError):
                daemon.ask(request)
        assert psutil.Process(daemon.process.pid).num_threads() < threads + 5

        assert daemon.steps("a0000001") == []
        recover(folder.heartbeat(1), b"train 1")
        assert daemon.reach("a0000001", lambda run: not run.reason).state == "cancelled"
        assert daemon.steps("a0000001") == [1]
        assert not edits.RequestedEdits.read(folder.requested_edits).edits


@pytest.mark.daemon
def test_a_queued_run_waits_for_its_folder_and_the_daemon_stops_meanwhile(cli, stage):
    folder = stage.queue("a0000001")
    hang(folder.plan)
    with Daemon(cli, adopting=False) as daemon:
        daemon.reach("a0000001", lambda run: run.state == "queued" and str(folder.root) in run.reason)
        (attempt,) = daemon.ask(protocol.GetRun("a0000001")).attempts
        assert attempt.cause == "lost_storage"
        daemon.stop(all=True)


def test_a_change_that_ends_after_its_timeout_is_recorded_and_the_one_behind_it_is_dropped(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(folders, "TIMEOUT_SECONDS", 0.2)
    mount_is_back, recorded = threading.Event(), []

    async def scenario():
        first = folders.change(tmp_path, lambda: mount_is_back.wait() and "first", recorded.append)
        second = folders.change(tmp_path, lambda: recorded.append("second"), recorded.append)
        errors = await asyncio.gather(first, second, return_exceptions=True)
        usual = folders.FolderHangs(tmp_path)
        assert [(type(error), error.fix == usual.fix) for error in errors] == [
            (folders.FolderHangs, False),  # it says more: that the change may still be made
            (folders.FolderHangs, True),
        ]
        mount_is_back.set()
        await asyncio.to_thread(until, lambda: recorded and not folders.busy_seconds(tmp_path))

    asyncio.run(scenario())
    assert recorded == ["first"]
