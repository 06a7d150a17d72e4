"""The process that starts an episode's agent, collects its output, and kills whatever the agent started.

It adopts the agent's orphans, so that a process that has left the agent's session is found too. It kills the
agent when the driver closes their connection, which also happens when the driver dies.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import psutil

from rlctl.engine.common.working_copy import Original
from rlctl.engine.rollout.agents.programs import Program
from rlctl.system.fork_host import send
from rlctl.system.user_code import die_with_the_parent, format_user_error

_PR_SET_CHILD_SUBREAPER = 36
_TAIL_BYTES = 2**16
_READ_BYTES = 2**20  # at least what a pipe holds
_LIBC = ctypes.CDLL(None)


class Request(NamedTuple):
    row: dict[str, Any]
    seed: int
    folder: str
    variables: dict[str, str]


class Report(NamedTuple):
    status: int
    """The agent's exit status, or minus the signal that ended it."""
    last_line: str
    stderr: str
    outcome: str
    """An `Outcome` as JSON, if the agent's process gave one."""


class _Tail:
    """A pipe, and the end of what was written to it."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._data = b""

    def fileno(self) -> int:
        return self.reader

    def read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = self._data + os.read(self.reader, _READ_BYTES)
            text = data.rstrip()  # no amount of blank lines pushes out the last line
            self._data = text[-_TAIL_BYTES:] + data[len(text) :][:_TAIL_BYTES]

    @property
    def text(self) -> str:
        return self._data.decode(errors="replace").rstrip()


def supervise(connection: socket.socket, program: Program, original: Original) -> NoReturn:
    try:
        os.setsid()
        if sys.platform == "linux":
            _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1)
        send(connection, value=os.getpid())
        request = Request(*json.loads(connection.makefile("rb").readline()))
        original.restore(Path(request.folder))
        send(connection, value=_play(connection, program, request))
    except Exception as error:
        send(connection, error=format_user_error(error))
    finally:
        os._exit(0)


def _play(connection: socket.socket, program: Program, request: Request) -> Report:
    # This process keeps the writing ends open too, so a pipe is readable only when it has data.
    stdout, stderr, outcome, signals = pipes = [_Tail() for _ in range(4)]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    agent = os.fork()
    if not agent:
        os.close(connection.detach())
        os.dup2(stdout.writer, 1)
        os.dup2(stderr.writer, 2)
        _become_agent(program, request, outcome.writer)
    try:
        os.set_blocking(signals.writer, False)
        signal.set_wakeup_fd(signals.writer)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while not _has_exited(agent):
            watched: list[Any] = [connection, *pipes]
            readable, _, _ = select.select(watched, [], [])
            if connection in readable:
                break
            for pipe in readable:
                pipe.read()
    finally:
        os.kill(agent, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
        _kill_descendants()
    for pipe in pipes:
        pipe.read()
    return Report(status, stdout.text.rpartition("\n")[2].strip(), stderr.text, outcome.text)


def _has_exited(agent: int) -> bool:
    """Whether the agent has exited. Adopted processes that have exited are reaped, and the agent is not."""
    while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if child.si_pid == agent:
            return True
        os.waitpid(child.si_pid, 0)
    return False


def _become_agent(program: Program, request: Request, outcome_pipe: int) -> NoReturn:
    status = 1
    try:
        die_with_the_parent()
        os.setpgid(0, 0)  # a script's `kill 0` then spares the supervisor
        os.chdir(request.folder)
        os.environ.update(request.variables)
        agent = os.getpid()
        outcome = program.run(request.row, request.seed)
        if os.getpid() == agent:  # else the agent has forked, and its child has returned
            os.write(outcome_pipe, json.dumps(outcome).encode())
        status = 0
        sys.stderr.flush()
    finally:
        os._exit(status)


def _kill_descendants() -> None:
    """Kill and reap until no child is left. Most agents leave none, and then no process is looked up."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for process in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                os.waitpid(-1, 0)
