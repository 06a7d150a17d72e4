"""The daemon's sockets: it answers requests on one, and rings on the other when there are new events."""

import asyncio
import logging
import os
import time
from pathlib import Path

import msgspec
import zmq
import zmq.asyncio

import rlctl
from rlctl import protocol
from rlctl.daemon.cluster import Cluster
from rlctl.daemon.queries import Queries
from rlctl.daemon.store import Store, open_database
from rlctl.daemon.supervisor import Supervisor
from rlctl.errors import BadInput, RlctlError, describe
from rlctl.paths import Home, RunFolder
from rlctl.plan import Plan

log = logging.getLogger(__name__)

_REQUEST = msgspec.msgpack.Decoder(protocol.AnyRequest)
_RING_SECONDS = 0.05


class Server:
    def __init__(self, home: Home, cluster: Cluster, *, draining: bool) -> None:
        db = open_database(home.database)
        self._home, self._cluster = home, cluster
        self._store, self._queries = Store(db), Queries(db)
        self._supervisor = Supervisor(self._store, self._queries, cluster, draining=draining)
        self._stop: asyncio.Future[protocol.Stop] = asyncio.get_running_loop().create_future()

    def stop(self, how: protocol.Stop) -> None:
        if not self._stop.done():
            self._stop.set_result(how)

    async def serve(self) -> None:
        """The caller holds the home's lock: a second bind would silently take the first daemon's clients."""
        context = zmq.asyncio.Context()
        requests, doorbell = context.socket(zmq.ROUTER), context.socket(zmq.PUB)
        requests.maxmsgsize = 16 * protocol.MAX_REQUEST_BYTES  # past this, the sender is dropped unanswered
        requests.bind(self._home.endpoint("requests"))
        doorbell.bind(self._home.endpoint("events"))
        self._supervisor.adopt()
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._answer(requests)), group.create_task(self._ring(doorbell))]
                how = await self._stop
                if how.all:
                    await self._supervisor.pause_all(how.grace_seconds)
                    await asyncio.to_thread(self._cluster.stop)
                await asyncio.sleep(4 * _RING_SECONDS)  # for those who follow a run to hear how it ended
                for task in tasks:
                    task.cancel()
        finally:
            context.destroy(linger=500)

    async def _ring(self, doorbell: zmq.asyncio.Socket) -> None:
        rung, rung_at = -1, 0.0
        while True:
            newest = self._queries.newest_seq()
            if newest != rung or time.monotonic() - rung_at >= protocol.HEARTBEAT_SECONDS:
                rung, rung_at = newest, time.monotonic()
                await doorbell.send(str(newest).encode())
            await asyncio.sleep(_RING_SECONDS)

    async def _answer(self, requests: zmq.asyncio.Socket) -> None:
        while True:
            sender, *frames = await requests.recv_multipart()
            value, failure = None, None
            try:
                value = self._handle(_decode(frames))
            except RlctlError as error:
                failure = protocol.Failure(error.exit_status, error.place, error.cause, error.fix)
            except Exception as error:
                log.exception("a request failed")
                failure = protocol.Failure(1, "daemon", describe(error), f"See {self._home.log}.")
            reply = protocol.Reply(msgspec.Raw(msgspec.msgpack.encode(value)), failure)
            id = frames[1] if len(frames) == 3 else b""
            await requests.send_multipart([sender, id, msgspec.msgpack.encode(reply)])
            await asyncio.sleep(0)  # a busy client must not starve the supervisor

    def _handle(self, request: protocol.AnyRequest) -> object:
        queries, supervisor = self._queries, self._supervisor
        match request:
            case protocol.GetStatus():
                return protocol.Status(
                    pid=os.getpid(),
                    version=rlctl.__version__,
                    home=str(self._home.root),
                    capacity=supervisor.capacity,
                    free=supervisor.free(),
                    ray_running=self._cluster.is_running(),
                    seq=queries.newest_seq(),
                )
            case protocol.Submit(dir):
                return self._submit(Path(dir))
            case protocol.ListRuns():
                return queries.runs()
            case protocol.GetRun(run):
                return queries.detail(run)
            case protocol.GetMetrics():
                return queries.metrics(request)
            case protocol.GetSamples():
                return queries.samples(request)
            case protocol.GetEvents():
                return queries.events(request)
            case protocol.Steer(run, action):
                steered = queries.run(run)
                supervisor.steer(steered, action)
                return queries.run(steered.id)
            case protocol.Stop():
                self.stop(request)
                return None

    def _submit(self, folder: Path) -> protocol.Run:
        if not self._queries.exists(folder.name):
            if not folder.is_absolute() or not RunFolder(folder).plan.is_file():
                raise BadInput(str(folder), "this is no checked run folder", "Use `rlctl submit`.")
            plan = Plan.read(RunFolder(folder).plan)
            self._supervisor.capacity.require(plan.demand)
            self._store.add_run(folder, plan)
            self._supervisor.schedule()
        return self._queries.run(folder.name)


def _decode(frames: list[bytes]) -> protocol.AnyRequest:
    if len(frames) != 3 or frames[0] != protocol.VERSION:
        raise BadInput(
            "request",
            f"this daemon speaks {protocol.VERSION.decode()}, and the request does not",
            "Use the same rlctl for both, or restart the daemon.",
        )
    if len(frames[2]) > protocol.MAX_REQUEST_BYTES:
        raise BadInput("request", "it is over the limit of 1 MiB")
    try:
        request: protocol.AnyRequest = _REQUEST.decode(frames[2])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput("request", f"it is malformed ({error})") from None
    return request
