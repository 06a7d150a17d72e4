"""The fork server: a process that forks one program at a time, supervises it, and cleans up after it.

A program inherits the server's memory. So the server has none of the user's environment variables, and never
reads a job: it only passes the job's file descriptors on.
"""

import contextlib
import ctypes
import fcntl
import gc
import json
import os
import pkgutil
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlctl.engine.sandbox import program
from rlctl.engine.sandbox.permits import SyscallPolicy
from rlctl.errors import describe

if TYPE_CHECKING:
    from rlctl.engine.sandbox.confinement import Confinement

_PR_SET_CHILD_SUBREAPER = 36
_OPEN_FILES = 64
_READY = b"ready"


class ForkServer:
    def __init__(self, connection: socket.socket, settings: dict[str, Any]) -> None:
        self._connection, self._settings = connection, settings
        self._confinement: Confinement | None = None
        if settings["isolation"]:
            from rlctl.engine.sandbox import confinement

            self._confinement = confinement.Confinement()
        self.name = self._confinement.name if self._confinement else "no isolation"
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._wakeup_fd, wake = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)

    def serve(self) -> None:
        """Serve jobs. This returns only in a fork, which is confined and has the job's files from fd 0 on."""
        gc.freeze()
        while files := socket.recv_fds(self._connection, 1, program.FILES)[1]:
            scratch, (ours, theirs) = tempfile.mkdtemp(prefix="rlctl-sandbox-"), socket.socketpair()
            if not (child := os.fork()):
                ours.close()
                return self._become_the_program(files, scratch, theirs)
            theirs.close()
            for file in files:
                os.close(file)
            with ours:
                outcome = self._supervise(child, ours)
            _remove(scratch)
            with contextlib.suppress(OSError):
                self._connection.send(json.dumps(outcome).encode())
        sys.exit()

    def _become_the_program(self, files: list[int], scratch: str, connection: socket.socket) -> None:
        try:
            self._connection.close()
            signal.set_wakeup_fd(-1)
            for kind in (signal.SIGCHLD, signal.SIGXFSZ):
                signal.signal(kind, signal.SIG_DFL)
            os.setsid()
            os.chdir(scratch)
            with contextlib.suppress(OSError):  # the OOM killer should take the program first
                Path("/proc/self/oom_score_adj").write_text("1000")
            for limit, value in (
                (resource.RLIMIT_AS, self._settings["memory_mib"] * 2**20),
                (resource.RLIMIT_FSIZE, self._settings["max_output_mib"] * 2**20),
                (resource.RLIMIT_NOFILE, _OPEN_FILES),
                (resource.RLIMIT_CORE, 0),
            ):
                hard_limit = resource.getrlimit(limit)[1]
                capped = value if hard_limit == resource.RLIM_INFINITY else min(value, hard_limit)
                resource.setrlimit(limit, (capped, capped))
            listeners = [self._confinement.enter(scratch)] if self._confinement else []
            socket.send_fds(connection, [_READY], listeners)
            if not connection.recv(1):
                os._exit(1)
        except BaseException as error:
            with contextlib.suppress(OSError):
                connection.send(describe(error).encode())
            os._exit(1)
        connection.close()
        for number, file in enumerate([fcntl.fcntl(file, fcntl.F_DUPFD, program.FILES) for file in files]):
            os.dup2(file, number)
        os.closerange(len(files), _OPEN_FILES)

    def _supervise(self, child: int, connection: socket.socket) -> dict[str, Any]:
        message, listeners, *_ = socket.recv_fds(connection, 4096, 1)
        if message != _READY:
            os.waitpid(child, 0)
            return {"error": message.decode(errors="replace") or "a program died as it was being confined"}
        held = [*listeners, *_dead_mans_switch(child)]
        with contextlib.suppress(OSError):
            connection.send(b"1")
        timed_out = self._wait(child, listeners)
        os.killpg(child, signal.SIGKILL)  # a confined process cannot leave its group
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-child, 0)
        for file in held:
            os.close(file)
        return {"status": status, "timed_out": timed_out}

    def _wait(self, child: int, listeners: list[int]) -> bool:
        """Wait until the program ends or the connection closes. Returns whether the program timed out."""
        deadline, poll = time.monotonic() + self._settings["timeout_seconds"], select.poll()
        policy = SyscallPolicy(child, self._settings["max_processes"])
        for file in (self._wakeup_fd, self._connection.fileno(), *listeners):
            poll.register(file, select.POLLIN)
        while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if (remaining := deadline - time.monotonic()) <= 0:
                return True
            for file, events in poll.poll(1000 * remaining):
                if file == self._connection.fileno():
                    return False
                if file == self._wakeup_fd:
                    os.read(file, 4096)
                elif self._confinement and events & select.POLLIN:
                    self._confinement.respond(file, policy)
                else:
                    poll.unregister(file)
        return False


def _dead_mans_switch(group: int) -> tuple[int, int]:
    """Return a pipe. When either end closes, as when this process dies, the kernel kills the group."""
    ends = os.pipe()
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends


def _remove(scratch: str) -> None:
    for folder, names, _ in os.walk(scratch):  # a program can make a folder that it may not read itself
        for path in (Path(folder, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(scratch, ignore_errors=True)


def main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    try:
        if preload := json.loads(sys.argv[3]):
            function, argument = preload
            pkgutil.resolve_name(function)(argument)
        server = ForkServer(connection, json.loads(sys.argv[2]))
    except Exception as error:
        connection.send(json.dumps({"error": describe(error)}).encode())
        return
    connection.send(json.dumps({"name": server.name}).encode())
    server.serve()
    program.run()


if __name__ == "__main__":
    main()
