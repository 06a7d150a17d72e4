"""The database on a small disk that fills up. The run folders are on another."""

import contextlib

import pytest

from benchmarks.stage import Stage
from rlctl.errors import RlctlError
from rlctl.rpc import protocol
from rlctl.run import checkpoints, events
from rlctl.system.paths import Home
from tests.support.cli import Cli
from tests.support.hosts import Network
from tests.support.refusals import assert_names, refused
from tests.support.standins import Daemon, start_driver

pytestmark = [pytest.mark.daemon, pytest.mark.namespaces]


@pytest.fixture
def stage(plan, tmp_path):
    return Stage(Home(tmp_path / "staged"), plan)


class Disk:
    def __init__(self, network, cli):
        self._sh, self.cli = network.sh, cli

    def fill(self):
        self._sh(f"cat /dev/zero >> {self.cli.home.root}/filler 2> /dev/null || true")

    def free_space(self):
        self._sh(f"rm {self.cli.home.root}/filler")


@contextlib.contextmanager
def small_disk(stage, folder):
    stage.store.db.close()
    with Network() as network:
        cli = Cli(folder, prefix=network.prefix)
        cli.home.create()
        network.sh(f"mount -t tmpfs -o size=48m,mode=700 none {cli.home.root}")
        network.sh(f"cp {stage.home.database} {cli.home.database}")
        yield Disk(network, cli)


def steps(first, last):
    """Of 100 KB each."""
    for number in range(first, last + 1):
        yield events.Log("driver", "info", f"{number} " + "x" * 100_000)
        yield events.Metrics(number, {"time/step": 1.0})


def logged(daemon, id):
    records = daemon.ask(protocol.GetEvents(run=id, kinds=["log"])).records
    return [int(record.event.text.split()[0]) for record in records if record.event.role == "driver"]


def test_runs_end_on_a_full_disk_and_all_of_them_is_recorded_once_there_is_space(stage, tmp_path):
    finishing, cancelled = start_driver(stage, "a0000001"), start_driver(stage, "a0000002")
    with small_disk(stage, tmp_path) as disk:
        with Daemon(disk.cli, adopting=True) as daemon:
            for event in steps(1, 2):
                finishing.write(event)
            daemon.reach("a0000001", lambda run: run.step == 2)
            disk.fill()
            for event in steps(3, 30):
                finishing.write(event)
            shown = daemon.reach("a0000001", lambda run: run.step == 30)
            assert shown.state == "running" and str(disk.cli.home.database) in shown.reason

            disk.fill()
            finishing.end()
            daemon.ask(protocol.Steer("a0000002", "cancel"))
            cancelled.write(events.Ended("paused", cause="requested"))
            cancelled.die()
            daemon.reach("a0000002", lambda run: run.state == "cancelled")
            shown = daemon.reach("a0000001", lambda run: run.state == "succeeded")
            assert (shown.step, shown.steps) == (30, 30) and str(disk.cli.home.database) in shown.reason
            assert len(daemon.steps("a0000001")) < 30
            daemon.stop()

        disk.fill()
        with Daemon(disk.cli, adopting=True) as daemon:
            assert daemon.listed("a0000001").state == "succeeded"
            disk.free_space()
            assert daemon.reach("a0000001", lambda run: not run.reason).state == "succeeded"
            assert daemon.steps("a0000001") == logged(daemon, "a0000001") == list(range(1, 31))


def test_a_full_disk_starts_no_run_and_lets_runs_be_pruned_and_removed(stage, tmp_path):
    large, paused = stage.queue("a0000001"), stage.queue("a0000002")
    stage.attempt("a0000001", steps(1, 200))  # more than the reserve
    stage.attempt("a0000002", [], events.Ended("paused", cause="requested"))
    stored = checkpoints.CheckpointFolder(large.checkpoints)
    for number in (1, 2):
        (partial := large.checkpoints / "partial").mkdir(parents=True)
        checkpoints.publish(partial, stored.path(number), checkpoints.Manifest(number, {}, None, {}))
    with small_disk(stage, tmp_path) as disk, Daemon(disk.cli, adopting=False) as daemon:
        daemon.ask(protocol.GetStatus())
        disk.fill()
        daemon.ask(protocol.Steer("a0000002", "resume"))
        held = daemon.reach("a0000002", lambda run: run.reason)
        assert held.state == "queued"
        assert_names(held.reason, disk.cli.home.database, "rlctl prune")
        daemon.ask(protocol.Steer("a0000002", "pause"))
        (unqueued := tmp_path / "a0000003").mkdir()
        (unqueued / "plan.json").write_bytes(paused.plan.read_bytes())
        with refused(disk.cli.home.database, "rlctl prune", kind=RlctlError):
            daemon.ask(protocol.Submit([str(unqueued)]))

        disk.fill()
        daemon.ask(protocol.Prune(["a0000001"], keep=1))
        assert daemon.ask(protocol.GetRun("a0000001")).checkpoints == stored.steps() == [2]
        disk.fill()
        daemon.ask(protocol.Remove("a0000001"))
        assert [run.id for run in daemon.ask(protocol.ListRuns())] == ["a0000002"]
        assert not large.root.exists()
