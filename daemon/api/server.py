"""The daemon's sockets: it answers requests on one, and rings on another when there are new events.

The local pair is in a folder that only the user can enter. A remote pair admits listed CURVE keys only.
"""

import asyncio
import contextlib
import logging
import socket as sockets
from functools import partial

import msgspec
import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from rlctl.daemon.api.service import Service
from rlctl.daemon.store.access import Caller, key_removed
from rlctl.errors import BadInput, RlctlError, describe, explaining_files
from rlctl.rpc import protocol
from rlctl.rpc.keys import tcp_endpoint
from rlctl.system import daemon_settings
from rlctl.text.display import encodable

log = logging.getLogger(__name__)

_REQUEST = msgspec.msgpack.Decoder(protocol.AnyRequest)
_RING_SECONDS = 0.05  # at least, between two rings
_IN_HAND = 256  # requests on one socket; further ones wait in its queue
_BACKLOG = 16  # messages queued for, or from, one peer; more for a peer that does not read are dropped
_DELETIONS = (protocol.Remove, protocol.Prune)  # broken off, they would leave files and record at odds


class Server:
    def __init__(self, service: Service) -> None:
        """The caller holds the home's lock: a second bind would silently take the first daemon's clients."""
        self._service, self._context = service, zmq.asyncio.Context()
        self._local = self._bind(zmq.ROUTER, service.home.endpoint("requests"))
        self._local_doorbell = self._bind(zmq.PUB, service.home.endpoint("events"))
        self._remote: zmq.asyncio.Socket | None = None
        self._remote_doorbell: zmq.asyncio.Socket | None = None
        self._in_flight: dict[asyncio.Timeout, Caller] = {}
        """Remote requests, each with the timeout by which it can be broken off."""
        if service.settings.listen:
            self._open_door(*daemon_settings.split(service.settings.listen))

    def _bind(self, kind: int, endpoint: str, secret: bytes = b"") -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        # Past this size a message is not even read: its sender is dropped unanswered.
        socket.maxmsgsize = 4 * protocol.MAX_REQUEST_BYTES if kind == zmq.ROUTER else 2**12
        socket.rcvhwm = socket.sndhwm = _BACKLOG
        if secret:
            socket.curve_secretkey, socket.curve_server, socket.zap_domain = secret, True, b"rlctl"
        try:
            socket.bind(endpoint)
        except zmq.ZMQError:
            socket.close(linger=0)
            raise
        return socket

    def _open_door(self, host: str, port: int) -> None:
        # First, since CURVE without an authenticator admits any key.
        self._authenticator = AsyncioAuthenticator(self._context)
        self._authenticator.configure_curve_callback("rlctl", self._service.access)
        self._authenticator.start()
        secret = self._service.access.server_secret()
        try:
            address = f"{sockets.gethostbyname(host)}:{port}"
            self._remote = self._bind(zmq.ROUTER, tcp_endpoint(address, "requests"), secret)
            self._bind_remote_doorbell = partial(self._bind, zmq.PUB, tcp_endpoint(address, "events"), secret)
            self._remote_doorbell = self._bind_remote_doorbell()
        except (OSError, zmq.ZMQError) as error:
            self._context.destroy(linger=0)
            fix = "Give an address of this machine, and a port that is free, as is the next one."
            raise RlctlError(f"--listen {host}:{port}", str(error), fix) from None

    async def serve(self) -> None:
        service = self._service
        service.supervisor.adopt()
        try:
            async with asyncio.TaskGroup() as group:
                duties = [self._ring(), *map(self._take_requests, filter(None, (self._local, self._remote)))]
                tasks = list(map(group.create_task, duties))
                chores = list(map(group.create_task, service.chores()))
                how = await service.stopping
                if how.all:
                    await service.supervisor.pause_all(how.grace_seconds)
                    await service.tracking.let_finish(how.grace_seconds)
                for chore in chores:
                    chore.cancel()
                if how.all:
                    await asyncio.to_thread(service.cluster.stop)
                await asyncio.sleep(4 * _RING_SECONDS)  # for those who follow a run to hear how it ended
                for task in tasks:
                    task.cancel()
        finally:
            if self._remote:
                self._authenticator.stop()
            self._context.destroy(linger=500)

    async def _ring(self) -> None:
        news = self._service.news
        while True:
            news.clear()
            if self._remote and not self._remote_doorbell:
                with contextlib.suppress(zmq.ZMQError):  # the closed socket may hold the port a moment longer
                    self._remote_doorbell = self._bind_remote_doorbell()
            for doorbell in filter(None, (self._local_doorbell, self._remote_doorbell)):
                await doorbell.send(str(self._service.queries.newest_seq()).encode())
            await asyncio.sleep(_RING_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), protocol.HEARTBEAT_SECONDS - _RING_SECONDS)

    async def _take_requests(self, socket: zmq.asyncio.Socket) -> None:
        room = asyncio.Semaphore(_IN_HAND)
        async with asyncio.TaskGroup() as group:
            while await room.acquire():
                frames = await socket.recv_multipart(copy=False)
                group.create_task(self._answer(socket, frames)).add_done_callback(lambda _: room.release())
                await asyncio.sleep(0)  # a busy client must not starve the supervisor

    async def _answer(self, socket: zmq.asyncio.Socket, message: list[zmq.Frame]) -> None:
        (sender, *frames), access = (frame.bytes for frame in message), self._service.access
        value, failure = msgspec.msgpack.encode(None), None
        try:
            caller = (
                access.local if socket is self._local else access.identify(str(message[-1].get("User-Id")))
            )
            with explaining_files():
                value = msgspec.msgpack.encode(await self._carry_out(caller, _decode(frames)))
        except RlctlError as error:
            texts = map(encodable, (error.place, error.cause, error.fix))
            failure = protocol.Failure(error.exit_status, *texts)
        except Exception as error:
            log.exception("a request failed")
            failure = protocol.Failure(1, "daemon", ascii(describe(error)), f"See {self._service.home.log}.")
        id = frames[1] if len(frames) == 3 else b""
        await socket.send_multipart(
            [sender, id, msgspec.msgpack.encode(protocol.Response(msgspec.Raw(value), failure))]
        )

    async def _carry_out(self, caller: Caller, request: protocol.AnyRequest) -> object:
        if isinstance(request, protocol.RemoveKey):
            answer = await self._service.answer(caller, request)
            self._cut_off(request.name)
            return answer
        if caller.local or isinstance(request, _DELETIONS):
            return await self._service.answer(caller, request)
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._in_flight[limit] = caller
                return await self._service.answer(caller, request)
        except TimeoutError:
            if limit.expired():
                raise key_removed() from None
            raise
        finally:
            self._in_flight.pop(limit, None)

    def _cut_off(self, name: str) -> None:
        """Break off the requests of a key that was removed, and end its subscriptions.

        ZeroMQ checks a key only when a peer connects, and cannot drop one subscriber. So the remote PUB
        socket is closed, and bound again for the next ring. Each subscriber then connects anew.
        """
        for limit, caller in self._in_flight.items():
            if caller.name == name and not limit.expired():
                limit.reschedule(0)
        if self._remote_doorbell:
            self._remote_doorbell.close(linger=0)
            self._remote_doorbell = None


def _decode(frames: list[bytes]) -> protocol.AnyRequest:
    if len(frames) != 3 or frames[0] != protocol.VERSION:
        raise BadInput(
            "request",
            f"this daemon speaks {protocol.VERSION.decode()}, and the request does not",
            "Use the same rlctl for both, or restart the daemon.",
        )
    if len(frames[2]) > protocol.MAX_REQUEST_BYTES:
        raise BadInput("request", "it is over the limit of 8 MiB")
    try:
        request: protocol.AnyRequest = _REQUEST.decode(frames[2])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput("request", f"it is malformed ({error})", "Check the arguments.") from None
    return request
