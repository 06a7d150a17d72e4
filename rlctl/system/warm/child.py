"""The request that a proxy sends to a fork server, and how the server's child becomes that process."""

import contextlib
import ctypes
import fcntl
import importlib
import io
import json
import os
import resource
import runpy
import select
import signal
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from rlctl.system.warm import libraries

SERVER_TAG = "RLCTL_FORK_SERVER"
"""The tag of a fork server. The value is padded, so that a child can write its own tags in the same bytes."""
OOM_SCORE = Path("/proc/self/oom_score_adj")
_MAX_DESCRIPTORS = 16


class Request(NamedTuple):
    """The process to start.

    Descriptors are sent with the request: a pipe that closes with the proxy, the standard streams, and one
    for each of `named`.
    """

    arguments: list[str]
    """The interpreter's arguments: `-m MODULE ...` or `SCRIPT ...`."""
    variables: dict[str, str]
    named: list[str]
    """The variables that hold the number of an inherited descriptor."""
    folder: str
    umask: int
    limits: list[tuple[int, tuple[int, int]]]
    oom_score: str


def become(connection: socket.socket) -> None:
    """Turn this child into the requested process.

    Only the child reads the request, so that no secret is ever in the server's memory.
    """
    os.setsid()
    descriptors: list[int] = []
    with contextlib.suppress(ConnectionError):
        connection.sendall(b"ready\n")
        _, descriptors, _, _ = socket.recv_fds(connection, 1, _MAX_DESCRIPTORS)
    if not descriptors:  # the connection only started the server, or the proxy gave up
        os._exit(0)
    with connection.makefile("rb") as stream:
        request = Request(*json.loads(stream.readline()))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    proxy_pipe, streams, named = descriptors[0], descriptors[1:4], descriptors[4:]
    _die_when_closed(proxy_pipe)
    _apply_settings(request)
    _apply_variables(request.variables | dict(zip(request.named, map(str, named), strict=True)))
    set_title([sys.executable, "-P", *request.arguments])
    libraries.reseed()
    connection.sendall(f"started {os.getpid()}\n".encode())
    connection.detach()  # it stays open, so that the proxy sees this process end even if the server is gone
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    _reopen_streams()
    _run(request.arguments)


def _die_when_closed(pipe: int) -> None:
    """Have the kernel kill this process when the pipe closes, even if it is stopped or holds the GIL."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    closed = select.poll()
    closed.register(pipe, select.POLLIN)
    if closed.poll(0):
        os._exit(1)


def _apply_settings(request: Request) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(request.folder)
    os.umask(request.umask)
    for kind, (soft, hard) in request.limits:
        resource.setrlimit(kind, (soft, hard))
    with contextlib.suppress(PermissionError):  # only root may go below the server's score
        OOM_SCORE.write_text(request.oom_score)


def _apply_variables(variables: dict[str, str]) -> None:
    """Set the environment. /proc shows only the server's original one, so the tags overwrite its tag."""
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_void_p
    address = libc.getenv(SERVER_TAG.encode()) - len(f"{SERVER_TAG}=")
    capacity = len(ctypes.string_at(address))
    os.environ.clear()
    os.environ.update(variables)
    tags = [f"{name}={value}\0" for name, value in variables.items() if name.startswith("RLCTL_")]
    data = os.fsencode("".join(tags) + "_=")
    if len(data) > capacity:
        raise OSError("the tags are too long")
    ctypes.memmove(address, data.ljust(capacity), capacity)

    path = variables.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = [entry for entry in path if entry and entry not in sys.path]
    importlib.invalidate_caches()


def _reopen_streams() -> None:
    """Replace the standard stream objects, which still assume the server's seekable /dev/null."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        file = io.FileIO(number, "w" if number else "r", closefd=False)
        buffer = file if number else io.BufferedReader(file)
        new = io.TextIOWrapper(buffer, old.encoding, old.errors, write_through=True)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def set_title(words: list[str]) -> None:
    """Replace the command line that `ps` shows, up to the length of the original command line."""
    capacity = len(Path("/proc/self/cmdline").read_bytes()) - 1
    address = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name")
    ctypes.memmove(address, os.fsencode("\0".join(words)).ljust(capacity, b"\0"), capacity)
    sys.orig_argv = words


def _run(arguments: list[str]) -> None:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
