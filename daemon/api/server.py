"""Serves the daemon's sockets: a ROUTER for requests, and a PUB that announces new events.

The local pair is in a folder that only the user can enter. The remote pair admits only listed CURVE keys.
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
_PUBLISH_SECONDS = 0.05  # the shortest time between two publications
_MAX_CONCURRENT = 256  # requests on one socket; more requests wait in its queue
_PEER_QUEUE = 16  # messages queued for, or from, one peer; more for a peer that does not read are dropped
_DELETIONS = (protocol.Remove, protocol.Prune)  # if aborted, they would leave files and database at odds


class Server:
    def __init__(self, service: Service) -> None:
        """The caller holds the home's lock: a second bind would silently take the first daemon's clients."""
        self._service = service
        self._context = zmq.asyncio.Context()
        self._local = self._bind(zmq.ROUTER, service.home.endpoint("requests"))
        self._local_publisher = self._bind(zmq.PUB, service.home.endpoint("events"))
        self._remote: zmq.asyncio.Socket | None = None
        self._remote_publisher: zmq.asyncio.Socket | None = None
        self._in_flight: dict[asyncio.Timeout, Caller] = {}
        """The callers of running remote requests, by the timeout that can abort each request."""
        if service.settings.listen:
            self._listen(*daemon_settings.split(service.settings.listen))

    def _bind(self, kind: int, endpoint: str, secret: bytes = b"") -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        # Past this size a message is not even read: its sender is dropped unanswered.
        socket.maxmsgsize = 4 * protocol.MAX_REQUEST_BYTES if kind == zmq.ROUTER else 2**12
        socket.rcvhwm = socket.sndhwm = _PEER_QUEUE
        if secret:
            socket.curve_secretkey = secret
            socket.curve_server = True
            socket.zap_domain = b"rlctl"
        try:
            socket.bind(endpoint)
        except zmq.ZMQError:
            socket.close(linger=0)
            raise
        return socket

    def _listen(self, host: str, port: int) -> None:
        # The authenticator starts first, since CURVE without it admits any key.
        self._authenticator = AsyncioAuthenticator(self._context)
        self._authenticator.configure_curve_callback("rlctl", self._service.access)
        self._authenticator.start()
        secret = self._service.access.server_secret()
        try:
            address = f"{sockets.gethostbyname(host)}:{port}"
            self._remote = self._bind(zmq.ROUTER, tcp_endpoint(address, "requests"), secret)
            events_endpoint = tcp_endpoint(address, "events")
            self._bind_remote_publisher = partial(self._bind, zmq.PUB, events_endpoint, secret)
            self._remote_publisher = self._bind_remote_publisher()
        except (OSError, zmq.ZMQError) as error:
            self._context.destroy(linger=0)
            fix = "Give an address of this machine, and a port that is free, as is the next one."
            raise RlctlError(f"--listen {host}:{port}", str(error), fix) from None

    async def serve(self) -> None:
        service = self._service
        service.supervisor.adopt()
        try:
            async with asyncio.TaskGroup() as group:
                socket_tasks = [group.create_task(self._publish())]
                for socket in filter(None, (self._local, self._remote)):
                    socket_tasks.append(group.create_task(self._receive_requests(socket)))
                background_tasks = [group.create_task(loop) for loop in service.background_loops()]
                stop = await service.stopping
                if stop.all:
                    await service.supervisor.pause_all(stop.grace_seconds)
                    await service.trackers.wait_until_synced(stop.grace_seconds)
                for task in background_tasks:
                    task.cancel()
                if stop.all:
                    await asyncio.to_thread(service.cluster.stop)
                await asyncio.sleep(4 * _PUBLISH_SECONDS)  # lets clients that follow a run learn how it ended
                for task in socket_tasks:
                    task.cancel()
        finally:
            if self._remote:
                self._authenticator.stop()
            self._context.destroy(linger=500)

    async def _publish(self) -> None:
        """Publish the newest event's sequence number after each new event, and as a heartbeat."""
        new_event = self._service.store.new_event
        while True:
            new_event.clear()
            if self._remote and not self._remote_publisher:
                with contextlib.suppress(zmq.ZMQError):  # the closed socket may hold the port a moment longer
                    self._remote_publisher = self._bind_remote_publisher()
            for publisher in filter(None, (self._local_publisher, self._remote_publisher)):
                await publisher.send(str(self._service.queries.newest_seq()).encode())
            await asyncio.sleep(_PUBLISH_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(protocol.HEARTBEAT_SECONDS - _PUBLISH_SECONDS):
                    await new_event.wait()

    async def _receive_requests(self, socket: zmq.asyncio.Socket) -> None:
        slots = asyncio.Semaphore(_MAX_CONCURRENT)
        async with asyncio.TaskGroup() as group:
            while await slots.acquire():
                frames = await socket.recv_multipart(copy=False)
                group.create_task(self._respond(socket, frames)).add_done_callback(lambda _: slots.release())
                await asyncio.sleep(0)  # a busy client must not starve the supervisor

    async def _respond(self, socket: zmq.asyncio.Socket, message: list[zmq.Frame]) -> None:
        sender, *frames = (frame.bytes for frame in message)
        value = msgspec.msgpack.encode(None)
        failure = None
        try:
            caller = self._service.access.local
            if socket is not self._local:
                caller = self._service.access.identify(str(message[-1].get("User-Id")))
            with explaining_files():
                value = msgspec.msgpack.encode(await self._handle_revocably(caller, _decode(frames)))
        except RlctlError as error:
            texts = [encodable(text) for text in (error.place, error.cause, error.fix)]
            failure = protocol.Failure(error.exit_status, *texts)
        except Exception as error:
            log.exception("a request failed")
            failure = protocol.Failure(1, "daemon", ascii(describe(error)), f"See {self._service.home.log}.")
        id = frames[1] if len(frames) == 3 else b""
        response = protocol.Response(msgspec.Raw(value), failure)
        await socket.send_multipart([sender, id, msgspec.msgpack.encode(response)])

    async def _handle_revocably(self, caller: Caller, request: protocol.AnyRequest) -> object:
        """Handle a request in such a way that removing the caller's key aborts it."""
        if isinstance(request, protocol.RemoveKey):
            answer = await self._service.handle(caller, request)
            self._revoke(request.name)
            return answer
        if caller.local or isinstance(request, _DELETIONS):
            return await self._service.handle(caller, request)
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._in_flight[limit] = caller
                return await self._service.handle(caller, request)
        except TimeoutError:
            if limit.expired():
                raise key_removed() from None
            raise
        finally:
            self._in_flight.pop(limit, None)

    def _revoke(self, name: str) -> None:
        """Abort the requests of a key that was removed, and end its subscriptions.

        ZeroMQ checks a key only when a peer connects, and cannot drop one subscriber. So the remote PUB
        socket is closed, and `_publish` binds it again. Every subscriber then has to reconnect.
        """
        for limit, caller in self._in_flight.items():
            if caller.name == name and not limit.expired():
                limit.reschedule(0)
        if self._remote_publisher:
            self._remote_publisher.close(linger=0)
            self._remote_publisher = None


def _decode(frames: list[bytes]) -> protocol.AnyRequest:
    if len(frames) != 3 or frames[0] != protocol.VERSION:
        cause = f"this daemon speaks {protocol.VERSION.decode()}, and the request does not"
        raise BadInput("request", cause, "Use the same rlctl for both, or restart the daemon.")
    if len(frames[2]) > protocol.MAX_REQUEST_BYTES:
        raise BadInput("request", "it is over the limit of 8 MiB")
    try:
        request: protocol.AnyRequest = _REQUEST.decode(frames[2])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput("request", f"it is malformed ({error})", "Check the arguments.") from None
    return request
