"""A request that waits for a run's folder does not act on what another request has changed meanwhile."""

import asyncio
import threading
import zlib

import pytest

from benchmarks.stage import Stage
from rlctl.daemon.api.server import Server
from rlctl.daemon.api.service import Service
from rlctl.daemon.files import folders
from rlctl.daemon.store.access import Caller
from rlctl.daemon.store.writer import Store
from rlctl.rpc import protocol
from rlctl.run import checkpoints, events
from rlctl.run.folder import RunFolder
from rlctl.system.daemon_settings import Settings
from rlctl.system.paths import Home
from tests.support.refusals import refused

OWNER, RUN = Caller("owner", "admin", local=True), "a0000001"


@pytest.fixture
def stage(plan, tmp_path):
    """It has a cancelled run with a full checkpoint of step 1."""
    stage = Stage(Home(tmp_path / "home"), plan)
    stored = checkpoints.CheckpointFolder(stage.queue(RUN).checkpoints)
    (partial := stored.root / "partial").mkdir(parents=True)
    (partial / "optimizer-0.safetensors").touch()
    files = {"optimizer-0.safetensors": checkpoints.Digest(0, zlib.crc32(b""))}
    checkpoints.publish(partial, stored.path(1), checkpoints.Manifest(1, {}, None, files))
    stage.attempt(RUN, [events.Started([]), events.Metrics(1, {"time/step": 1.0}), events.Checkpoints([1])])
    stage.store.update(RUN, steps=9)
    stage.store.set_state(RUN, "cancelled")
    return stage


def serve(stage):
    return Service(stage.home, Settings(cpus=64, gpus=[]), draining=True)


def test_prune_spares_the_checkpoint_of_a_run_that_is_being_resumed(stage):
    folder, mount_is_back = RunFolder(stage.home.runs / RUN), threading.Event()

    async def scenario():
        service = serve(stage)
        requests = asyncio.gather(
            folders.call(folder.root, mount_is_back.wait),
            service.handle(OWNER, protocol.Steer(RUN, "resume")),
            service.handle(OWNER, protocol.Prune([], 0, all=True)),
        )
        await asyncio.sleep(0)  # all three have begun
        mount_is_back.set()
        return (await requests)[1]

    assert asyncio.run(scenario()).state == "queued"
    assert checkpoints.CheckpointFolder(folder.checkpoints).steps() == [1]


def test_no_run_is_queued_after_a_run_that_is_being_removed(stage, monkeypatch):
    child = RunFolder(stage.home.runs / "a0000002")
    child.root.mkdir()
    child.plan.write_bytes(RunFolder(stage.home.runs / RUN).plan.read_bytes())
    submit, delete_history = (
        protocol.Submit([str(child.root)], protocol.Queueing(after=[RUN])),
        Store.delete_history,
    )

    async def scenario():
        service = serve(stage)

        async def submit_meanwhile(store, run):
            with refused(RUN, "removed"):
                await service.handle(OWNER, submit)
            await delete_history(store, run)

        monkeypatch.setattr(Store, "delete_history", submit_meanwhile)
        await service.handle(OWNER, protocol.Remove(RUN))
        return service.queries.runs()

    assert asyncio.run(scenario()) == []


@pytest.mark.parametrize("loop_iterations", range(4))
async def test_the_publisher_stops_when_an_event_comes_just_before_the_stop(loop_iterations, stage):
    service = serve(stage)
    server = Server(service)
    publishing = asyncio.create_task(server._publish())
    await asyncio.sleep(0.1)
    service.store.new_event.set()
    for _ in range(loop_iterations):
        await asyncio.sleep(0)
    publishing.cancel()
    await asyncio.wait([publishing], timeout=5)
    server._context.destroy(linger=0)
    assert publishing.cancelled()
