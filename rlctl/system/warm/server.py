"""A fork server's process. It forks a child for each connection, and reports each child's exit status."""

import contextlib
import os
import select
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

from rlctl.system.warm import child, libraries

_POLL_SECONDS = 2.0


class Server:
    def __init__(self, listener: socket.socket, path: Path, idle_seconds: float) -> None:
        self._listener: socket.socket | None = listener
        self._path, self._idle_seconds = path, idle_seconds
        self._inode = path.stat().st_ino
        self._children: dict[int, socket.socket] = {}

    def serve(self, snapshot: libraries.Snapshot) -> socket.socket | None:
        """Accept connections. Returns a connection in each new child, and finally None in the server."""
        used_at = time.monotonic()
        exits, on_signal = socket.socketpair()
        on_signal.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(on_signal.fileno())
        while self._listener or self._children:
            ready = select.select([exits, *filter(None, [self._listener])], [], [], _POLL_SECONDS)[0]
            if self._children:  # a run that lasts for days recovers as quickly as a new run starts
                used_at = time.monotonic()
            if exits in ready:
                exits.recv(4096)
                self._report_exits()
            if not self._listener:
                continue
            if self._listener not in ready:
                if time.monotonic() - used_at > self._idle_seconds or not self._owns_its_path():
                    self._stop_listening()
            elif not snapshot.is_current():
                self._stop_listening()  # the proxy's connection is reset, and the proxy starts a new server
            elif connection := self._fork(self._listener):  # in the child
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (exits, on_signal, self._listener, *self._children.values()):
                    inherited.close()
                return connection
        return None

    def _fork(self, listener: socket.socket) -> socket.socket | None:
        connection, _ = listener.accept()
        pid = os.fork()
        if pid == 0:
            return connection
        self._children[pid] = connection
        return None

    def _report_exits(self) -> None:
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with self._children.pop(pid) as connection, contextlib.suppress(OSError):
                    connection.sendall(f"exited {os.waitstatus_to_exitcode(status)}\n".encode())

    def _owns_its_path(self) -> bool:
        try:
            return self._path.stat().st_ino == self._inode
        except OSError:
            return False

    def _stop_listening(self) -> None:
        assert self._listener
        self._listener.close()
        self._listener = None


def main(descriptor: int, path: str, idle_seconds: float) -> None:
    # As an orphan, the server does not count among the processes of the attempt that started it.
    if os.fork():
        os._exit(0)
    child.set_title([sys.executable, "rlctl fork server", path])
    listener = socket.socket(fileno=os.dup(descriptor))
    os.close(descriptor)
    server = Server(listener, Path(path), idle_seconds)
    # Each child imports rlctl for itself, from its run's copy.
    for name in [name for name in sys.modules if name.partition(".")[0] == "rlctl"]:
        del sys.modules[name]
    snapshot = libraries.Snapshot()
    try:
        libraries.preload()
        snapshot.note_imports()
        obstacle = libraries.obstacle()
    except Exception:
        obstacle = traceback.format_exc()
    if obstacle:
        Path(path).with_suffix(".cold").write_text(f"{obstacle}\n")
    elif connection := server.serve(snapshot):
        return child.become(connection)
    os._exit(0)
