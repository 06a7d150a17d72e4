"""Connects to the daemon: starts it if necessary, sends requests, and follows its events."""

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
_SLOW_REQUEST_SECONDS = 20.0
_SILENCE_SECONDS = 5 * protocol.HEARTBEAT_SECONDS
_WAITING = "Waiting for the daemon. The run goes on; `rlctl daemon start` brings the daemon back."
_CACHE_VARIABLES = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_*")
_NETWORK_VARIABLES = ("RAY_*", "HF_ENDPOINT", "SSL_CERT_*", "*_CA_BUNDLE", "*_PROXY", "*_proxy")
ALREADY_RUNNING = 75
"""The exit status of a daemon that finds another in its home."""


class Client:
    """A connection to a home's daemon or, given a key, to a remote daemon. It is not thread-safe."""

    def __init__(self, where: Home | Key, timeout: float = 30.0) -> None:
        self.where = where
        self._timeout = timeout
        self._handshake_monitor: zmq.Socket[bytes] | None = None
        self._requests = self._connect(zmq.DEALER, "requests")
        self._subscriber: zmq.Socket[bytes] | None = None
        self._ids = itertools.count()

    def _connect(self, kind: int, name: str) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        socket.linger = 0
        socket.reconnect_ivl, socket.reconnect_ivl_max = 20, 250
        if isinstance(self.where, Key):
            socket.curve_serverkey = self.where.server.encode()
            socket.curve_publickey = self.where.public.encode()
            socket.curve_secretkey = self.where.secret.encode()
            socket.heartbeat_ivl, socket.heartbeat_timeout = 5000, 60_000  # or a dead link is kept for hours
            if kind == zmq.DEALER:
                watched = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
                address = f"inproc://refusals-{os.urandom(8).hex()}"
                self._handshake_monitor = socket.get_monitor_socket(watched, address)
        socket.connect(self.where.endpoint(name))
        return socket

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_requests()
        if self._subscriber:
            self._subscriber.close()

    def _close_requests(self) -> None:
        if self._handshake_monitor:
            self._requests.disable_monitor()
            self._handshake_monitor.close()
        self._requests.close()

    def ask(self, request: protocol.Request[T], timeout: float | None = None) -> T:
        id = str(next(self._ids)).encode()
        timeout = timeout or self._timeout
        try:
            message = msgspec.msgpack.encode(request)
        except (UnicodeEncodeError, OverflowError) as error:
            raise BadInput("arguments", f"they cannot be sent ({error})", "Check them.") from None
        if len(message) > protocol.MAX_REQUEST_BYTES:
            raise BadInput("request", "it is over the limit of 8 MiB", "Give the reward a folder of its own.")
        self._requests.send_multipart([protocol.VERSION, id, message])
        sockets = filter(None, (self._requests, self._handshake_monitor))
        ready = zmq.select(list(sockets), [], [], timeout)[0]
        if self._requests not in ready:
            # The socket is replaced, so that the request is not delivered or answered after its timeout.
            self._close_requests()
            self._requests = self._connect(zmq.DEALER, "requests")
            raise self._unreachable(timeout, refused=bool(ready))
        response = msgspec.msgpack.decode(self._requests.recv_multipart()[-1], type=protocol.Response)
        if response.failure:
            raise from_status(*msgspec.structs.astuple(response.failure))
        (answer_type,) = get_args(cast(Any, request).__orig_bases__[0])
        return cast(T, msgspec.msgpack.decode(response.value, type=answer_type))

    def _unreachable(self, timeout: float, *, refused: bool) -> Unreachable:
        if isinstance(self.where, Home):
            return Unreachable("daemon", f"no answer within {timeout:g} s", f"See {self.where.log}.")
        place = f"daemon at {self.where.address}"
        if refused:
            return Refused(place, "it does not accept this key", "Ask an admin for a key: `rlctl keys add`.")
        fix = "Check that it listens there, and that it made this key."
        return Unreachable(place, f"no answer within {timeout:g} s", fix)

    def ask_until_done(self, request: protocol.Request[T]) -> T:
        """Send a slow, idempotent request, and repeat it for as long as the daemon is alive."""
        while True:
            try:
                return self.ask(request, _SLOW_REQUEST_SECONDS)
            except Refused:
                raise
            except Unreachable:
                self.ask(protocol.GetStatus())

    def listen(self, seconds: float) -> int | None:
        """Wait for the daemon to publish, and return the newest event's number, or None after a timeout.

        A lost message costs at most one heartbeat, since every message carries the newest number.
        """
        if self._subscriber is None:
            self._subscriber = self._connect(zmq.SUB, "events")
            self._subscriber.subscribe(b"")
        newest = None
        while self._subscriber.poll(int(seconds * 1000) if newest is None else 0):
            newest = int(self._subscriber.recv())
        return newest

    def wait_for_event(self, after: int) -> None:
        """Wait until there is an event after number `after`, or the daemon falls silent."""
        while True:
            newest = self.listen(_SILENCE_SECONDS)
            if newest is None or newest > after:
                return

    def ask_through_outage(self, request: protocol.Request[T], on_silence: Callable[[str], None]) -> T:
        """Repeat a request while the daemon is down, as runs outlive it. `on_silence` is called once."""
        reported = False
        while True:
            try:
                return self.ask(request, _SILENCE_SECONDS)
            except Refused:
                raise
            except Unreachable:  # starting a daemon here would undo `rlctl daemon stop`
                if not reported:
                    on_silence(_WAITING)
                reported = True

    def follow(
        self, run: str, after: int, on_silence: Callable[[str], None]
    ) -> Iterator[tuple[reports.RunDetail, list[reports.EventRecord]]]:
        """Yield the run and its new events whenever there are any, until the run is no longer active."""
        while True:
            # The state is fetched first, so that the last iteration has all of the run's events.
            detail = self.ask_through_outage(protocol.GetRun(run), on_silence)
            page = self.ask_through_outage(protocol.GetEvents(after, detail.id), on_silence)
            run = detail.id
            after = page.reached
            yield detail, page.records
            if not page.more:
                if not detail.active:
                    return
                # An event between the two requests is in `page` but not in `detail`: look again at once.
                if not page.records:
                    self.wait_for_event(after)

    def wait_until_inactive(self, run: str, on_silence: Callable[[str], None]) -> reports.RunDetail:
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
    from rlctl.system.node_environment import node_variables

    variables = inherited(*SYSTEM, WARM, *VISIBLE.values(), *_CACHE_VARIABLES, *_NETWORK_VARIABLES)
    with Client(home) as client, private_file(home.log).open("ab") as log:
        daemon = subprocess.Popen(
            python("rlctl.daemon", *arguments),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=home.root,
            env=variables | toolkit_settings() | node_variables() | {"RLCTL_HOME": str(home.root)},
            start_new_session=True,
        )
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and daemon.poll() in (None, ALREADY_RUNNING):
            try:
                client.ask(protocol.GetStatus(), timeout=0.5)
            except Unreachable:
                continue
            return
    log_tail = home.log.read_text(errors="replace").strip().split("\n")[-2:]
    raise Unreachable("daemon", "it did not start: " + "\n".join(log_tail), f"See {home.log}.")


def destination() -> Home | Key:
    """Return the remote daemon that `RLCTL_KEY` names, or else the current home."""
    return Key.current() or Home.current()


def connect(where: Home | Key | None = None) -> Client:
    """Connect to a daemon. A home's daemon is started if it is not running."""
    where = where or destination()
    if isinstance(where, Home):
        ensure_daemon(where)
    return Client(where)
