"""Runs this process's work in a fork server's child, while this process stands in for the child."""

import contextlib
import json
import os
import resource
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NoReturn

from rlctl.system.environment import Environment
from rlctl.system.warm import servers
from rlctl.system.warm.child import OOM_SCORE, Request

_IMPORT_SECONDS = 120.0
"""A server that takes longer to answer counts as stuck."""
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def run_warm(
    environment: Environment,
    arguments: Sequence[str],
    variables: Mapping[str, str],
    descriptors: Sequence[str] = (),
    patience_seconds: float = _IMPORT_SECONDS,
) -> None:
    """Run `python -P ARGUMENTS` in a warm process, and exit as that process does.

    The libraries were imported with `environment`, and the process has `variables`. `descriptors` names those
    of the variables that hold a descriptor for it to inherit. This function returns only if no warm process
    can be had, and the caller then does the work in the usual way.
    """
    sockets = variables.get(servers.FOLDER_VARIABLE)
    if not sockets or not servers.can_be_warm(environment):
        return
    for _ in range(2):  # a server whose libraries were upgraded hangs up, and the second try starts another
        with contextlib.suppress(OSError), servers.connect(Path(sockets), environment) as connection:
            connection.settimeout(patience_seconds)
            try:
                _delegate(connection, _request(arguments, variables, descriptors))
            except TimeoutError:
                if patience_seconds >= _IMPORT_SECONDS:
                    servers.socket_path(Path(sockets), environment).unlink()
                return


def _request(arguments: Sequence[str], variables: Mapping[str, str], descriptors: Sequence[str]) -> Request:
    umask = os.umask(0)
    os.umask(umask)
    return Request(
        arguments=list(arguments),
        variables=dict(variables),
        named=[name for name in descriptors if name in variables],
        folder=str(Path.cwd()),
        umask=umask,
        limits=[(kind, resource.getrlimit(kind)) for kind in servers.LIMITS],
        oom_score=OOM_SCORE.read_text(),
    )


def _delegate(connection: socket.socket, request: Request) -> None:
    """Have the server start the child, and exit with the child. Returns only if the child did not start."""
    child_end, proxy_end = os.pipe()  # the child is killed when this process's end closes
    try:
        named = [int(request.variables[name]) for name in request.named]
        with connection.makefile("rb") as responses:
            # A descriptor that is sent any earlier would stay open for as long as a stuck server lives.
            if responses.readline() != b"ready\n":
                return
            socket.send_fds(connection, [b"\n"], [child_end, 0, 1, 2, *named])
            connection.sendall(json.dumps(request).encode() + b"\n")
            word, _, pid = responses.readline().partition(b" ")
            if word == b"started":
                connection.settimeout(None)
                for descriptor in named:  # a driver's lock must end with the driver
                    os.close(descriptor)
                _exit_with_child(int(pid), responses)
    finally:
        os.close(child_end)
        os.close(proxy_end)


def _exit_with_child(pid: int, responses: BinaryIO) -> NoReturn:
    def forward(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, forward)
    status: int = -signal.SIGKILL  # only the server learns the status, and the server may have been killed
    with contextlib.suppress(OSError, IndexError):
        status = int(responses.readline().split()[1])
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child's core dump is the one to keep
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
