"""The way to the daemon: starting it, asking it things, and following its events."""

import itertools
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar, cast, get_args

import msgspec
import zmq

from rlctl import protocol
from rlctl.environment import SYSTEM, inherited, python
from rlctl.errors import BadInput, Unreachable, from_status
from rlctl.locks import is_locked
from rlctl.paths import Home

T = TypeVar("T")
_START_SECONDS = 60.0
_PATIENCE = 5 * protocol.HEARTBEAT_SECONDS
ALREADY_RUNNING = 75
"""The exit status of a daemon that finds another in its home."""


def _connect(kind: int, endpoint: str) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger, socket.reconnect_ivl = 0, 20
    socket.connect(endpoint)
    return socket


class Client:
    """For one thread at a time."""

    def __init__(self, home: Home, timeout: float = 30.0) -> None:
        self.home, self._timeout = home, timeout
        self._requests = _connect(zmq.DEALER, home.endpoint("requests"))
        self._doorbell: zmq.Socket[bytes] | None = None
        self._ids = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._requests.close()
        if self._doorbell:
            self._doorbell.close()

    def ask(self, request: protocol.Request[T], timeout: float | None = None) -> T:
        id, timeout = str(next(self._ids)).encode(), timeout or self._timeout
        try:
            self._requests.send_multipart([protocol.VERSION, id, msgspec.msgpack.encode(request)])
        except (UnicodeEncodeError, OverflowError) as error:
            raise BadInput("arguments", f"they cannot be sent ({error})", "Check them.") from None
        if not self._requests.poll(int(timeout * 1000)):
            # A new socket, so that the request is not delivered, or answered, after it was given up.
            self._requests.close()
            self._requests = _connect(zmq.DEALER, self.home.endpoint("requests"))
            raise Unreachable("daemon", f"no answer within {timeout:g} s", f"See {self.home.log}.")
        reply = msgspec.msgpack.decode(self._requests.recv_multipart()[-1], type=protocol.Reply)
        if reply.failure:
            raise from_status(*msgspec.structs.astuple(reply.failure))
        (answer_type,) = get_args(cast(Any, request).__orig_bases__[0])
        return cast(T, msgspec.msgpack.decode(reply.value, type=answer_type))

    def listen(self, seconds: float) -> int | None:
        """Wait for the daemon to ring, and return its newest event's number; None if it stays silent.

        A ring that is lost costs at most a heartbeat, since each carries the newest number.
        """
        if self._doorbell is None:
            self._doorbell = _connect(zmq.SUB, self.home.endpoint("events"))
            self._doorbell.subscribe(b"")
        newest = None
        while self._doorbell.poll(int(seconds * 1000) if newest is None else 0):
            newest = int(self._doorbell.recv())
        return newest

    def follow(
        self, run: str, after: int, on_silence: Callable[[], None]
    ) -> Iterator[tuple[protocol.RunDetail, list[protocol.Record]]]:
        """The run and its new events, each time that there are some, until it is no longer active.

        The daemon may be away in between: the run goes on without it, and so does this.
        """
        while True:
            try:
                detail = self.ask(protocol.GetRun(run), _PATIENCE)  # first, so the last round has all events
                page = self.ask(protocol.GetEvents(after, detail.id), _PATIENCE)
            except Unreachable:
                # Starting a daemon here would undo `rlctl daemon stop`.
                on_silence()
                continue
            run, after = detail.id, page.reached
            yield detail, page.records
            if not page.more:
                if not detail.active:
                    return
                # An event between the two requests is in `page` but not in `detail`: look again at once.
                while not page.records and (heard := self.listen(_PATIENCE)) is not None and heard <= after:
                    pass


def is_running(home: Home) -> bool:
    return is_locked(home.lock)


def ensure_daemon(home: Home, arguments: Sequence[str] = ()) -> None:
    """Start a daemon unless one runs. It gets a session of its own, so it survives the logout."""
    if is_running(home):
        return
    with Client(home) as client, home.log.open("ab") as log:
        daemon = subprocess.Popen(
            python("rlctl.daemon", *arguments),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=home.root,
            env=inherited(*SYSTEM, "HOME", "CUDA_VISIBLE_DEVICES") | {"RLCTL_HOME": str(home.root)},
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


def connect() -> Client:
    """A client of the current home's daemon, which is started if need be."""
    home = Home.current()
    ensure_daemon(home)
    return Client(home)
