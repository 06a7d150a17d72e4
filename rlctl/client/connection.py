"""The way to the daemon: starting it, asking it things, and following its events."""

import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar, cast, get_args

import msgspec
import zmq

from rlctl.errors import BadInput, Refused, Unreachable, from_status
from rlctl.rpc import protocol, reports
from rlctl.rpc.keys import Key
from rlctl.system.files import private_file
from rlctl.system.locks import is_locked
from rlctl.system.paths import Home
from rlctl.system.resources import VISIBLE

T = TypeVar("T")
_START_SECONDS = 60.0
_INSISTING_SECONDS = 20.0
_PATIENCE = 5 * protocol.HEARTBEAT_SECONDS
_WAITING = "Waiting for the daemon. The run goes on; `rlctl daemon start` brings the daemon back."
ALREADY_RUNNING = 75
"""The exit status of a daemon that finds another in its home."""


class Client:
    """Of a home's daemon, or with a key, of a remote one. For one thread at a time."""

    def __init__(self, where: Home | Key, timeout: float = 30.0) -> None:
        self.where, self._timeout = where, timeout
        self._refusals: zmq.Socket[bytes] | None = None
        self._requests = self._connect(zmq.DEALER, "requests")
        self._doorbell: zmq.Socket[bytes] | None = None
        self._ids = itertools.count()

    def _connect(self, kind: int, name: str) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        socket.linger, socket.reconnect_ivl, socket.reconnect_ivl_max = 0, 20, 250
        if isinstance(key := self.where, Key):
            socket.curve_serverkey, socket.curve_publickey = key.server.encode(), key.public.encode()
            socket.curve_secretkey = key.secret.encode()
            socket.heartbeat_ivl, socket.heartbeat_timeout = 5000, 60_000  # or a dead link is kept for hours
            if kind == zmq.DEALER:
                watched = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
                self._refusals = socket.get_monitor_socket(
                    watched, f"inproc://refusals-{os.urandom(8).hex()}"
                )
        socket.connect(self.where.endpoint(name))
        return socket

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()
        if self._doorbell:
            self._doorbell.close()

    def _hang_up(self) -> None:
        if self._refusals:
            self._requests.disable_monitor()
            self._refusals.close()
        self._requests.close()

    def ask(self, request: protocol.Request[T], timeout: float | None = None) -> T:
        id, timeout = str(next(self._ids)).encode(), timeout or self._timeout
        try:
            message = msgspec.msgpack.encode(request)
        except (UnicodeEncodeError, OverflowError) as error:
            raise BadInput("arguments", f"they cannot be sent ({error})", "Check them.") from None
        if len(message) > protocol.MAX_REQUEST_BYTES:
            raise BadInput("request", "it is over the limit of 8 MiB", "Give the reward a folder of its own.")
        self._requests.send_multipart([protocol.VERSION, id, message])
        sockets = filter(None, (self._requests, self._refusals))
        ready = zmq.select(list(sockets), [], [], timeout)[0]
        if self._requests not in ready:
            # A new socket, so that the request is not delivered, or answered, after it was given up.
            self._hang_up()
            self._requests = self._connect(zmq.DEALER, "requests")
            raise self._silence(timeout, refused=bool(ready))
        reply = msgspec.msgpack.decode(self._requests.recv_multipart()[-1], type=protocol.Response)
        if reply.failure:
            raise from_status(*msgspec.structs.astuple(reply.failure))
        (answer_type,) = get_args(cast(Any, request).__orig_bases__[0])
        return cast(T, msgspec.msgpack.decode(reply.value, type=answer_type))

    def _silence(self, timeout: float, *, refused: bool) -> Unreachable:
        if isinstance(self.where, Home):
            return Unreachable("daemon", f"no answer within {timeout:g} s", f"See {self.where.log}.")
        place = f"daemon at {self.where.address}"
        if refused:
            return Refused(place, "it does not accept this key", "Ask an admin for one: `rlctl keys add`.")
        return Unreachable(
            place,
            f"no answer within {timeout:g} s",
            "Check that it listens there, and that it made this key.",
        )

    def insist(self, request: protocol.Request[T]) -> T:
        """For a request that may take long, and does no harm twice: repeat it while the daemon is at it."""
        while True:
            try:
                return self.ask(request, _INSISTING_SECONDS)
            except Refused:
                raise
            except Unreachable:
                self.ask(protocol.GetStatus())

    def listen(self, seconds: float) -> int | None:
        """Wait for the daemon to ring, and return its newest event's number; None if it stays silent.

        A ring that is lost costs at most a heartbeat, since each carries the newest number.
        """
        if self._doorbell is None:
            self._doorbell = self._connect(zmq.SUB, "events")
            self._doorbell.subscribe(b"")
        newest = None
        while self._doorbell.poll(int(seconds * 1000) if newest is None else 0):
            newest = int(self._doorbell.recv())
        return newest

    def await_news(self, after: int) -> None:
        """Until there is an event past that number, or the daemon falls silent."""
        while (heard := self.listen(_PATIENCE)) is not None and heard <= after:
            pass

    def outwait(self, request: protocol.Request[T], on_silence: Callable[[str], None]) -> T:
        """The daemon may be away: runs go on without it, and so does this. `on_silence` is told once."""
        told = False
        while True:
            try:
                return self.ask(request, _PATIENCE)
            except Refused:
                raise
            except Unreachable:  # starting a daemon here would undo `rlctl daemon stop`
                if not told:
                    on_silence(_WAITING)
                told = True

    def follow(
        self, run: str, after: int, on_silence: Callable[[str], None]
    ) -> Iterator[tuple[reports.RunDetail, list[reports.Record]]]:
        """The run and its new events, each time that there are some, until it is no longer active."""
        while True:
            detail = self.outwait(protocol.GetRun(run), on_silence)  # first, so the last round has all events
            page = self.outwait(protocol.GetEvents(after, detail.id), on_silence)
            run, after = detail.id, page.reached
            yield detail, page.records
            if not page.more:
                if not detail.active:
                    return
                # An event between the two requests is in `page` but not in `detail`: look again at once.
                if not page.records:
                    self.await_news(after)

    def until_still(self, run: str, on_silence: Callable[[str], None]) -> reports.RunDetail:
        for detail, _ in self.follow(run, self.ask(protocol.GetStatus()).seq, on_silence):
            if not detail.active:
                break
        return detail


def is_running(home: Home) -> bool:
    return is_locked(home.lock)


def ensure_daemon(home: Home, arguments: Sequence[str] = ()) -> None:
    """Start a daemon unless one runs. It gets a session of its own, so it survives the logout."""
    if is_running(home):
        return
    import subprocess

    from rlctl.system.environment import SYSTEM, WARM, inherited, python, toolkit_settings

    with Client(home) as client, private_file(home.log).open("ab") as log:
        daemon = subprocess.Popen(
            python("rlctl.daemon", *arguments),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=home.root,
            env=inherited(
                *SYSTEM,
                "HOME",
                "XDG_CACHE_HOME",
                WARM,
                *VISIBLE.values(),
                "RAY_*",
                "HF_HOME",
                "HF_HUB_*",
                "HF_ENDPOINT",
                "SSL_CERT_*",
                "*_CA_BUNDLE",
                "*_PROXY",
                "*_proxy",
            )
            | toolkit_settings()
            | {"RLCTL_HOME": str(home.root)},
            start_new_session=True,
        )
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and daemon.poll() in (None, ALREADY_RUNNING):
            try:
                client.ask(protocol.GetStatus(), timeout=0.5)
            except Unreachable:
                continue
            return
    last_words = home.log.read_text(errors="replace").strip().split("\n")[-2:]
    raise Unreachable("daemon", "it did not start: " + "\n".join(last_words), f"See {home.log}.")


def destination() -> Home | Key:
    """The daemon that `RLCTL_KEY` names, or else this home's."""
    return Key.current() or Home.current()


def connect(where: Home | Key | None = None) -> Client:
    """A home's daemon is started if need be."""
    where = where or destination()
    if isinstance(where, Home):
        ensure_daemon(where)
    return Client(where)
