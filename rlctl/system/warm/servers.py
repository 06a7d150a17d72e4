"""A home's fork servers: which one a run may use, and how they are started and stopped."""

import contextlib
import hashlib
import importlib.util
import json
import os
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from rlctl.system import locks, processes
from rlctl.system.environment import WARM, Environment
from rlctl.system.warm.child import SERVER_TAG

FOLDER_VARIABLE = "RLCTL_SOCKETS"
"""The variable that gives a driver or a Ray worker the socket folder of its machine's home."""
IDLE_SECONDS = 1800.0
MAX_SERVERS = 4
_LOCK_SECONDS = 3.0
_TAG_BYTES, _TITLE_BYTES = 2**14, 2**10
_HERE = Path(__file__).parent
LIMITS = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})


def can_be_warm(environment: Environment) -> bool:
    """Whether a forked process would have imported the libraries exactly as a new process does."""
    path = environment.variables.get("PYTHONPATH", "").split(os.pathsep)
    return (
        sys.platform == "linux"
        and environment.variables.get(WARM) != "0"
        and not environment.has_secret_settings
        and all(Path(entry).is_absolute() for entry in path if entry)
        and not importlib.util.find_spec("torch_npu")  # torch imports it, and it reads which NPUs are visible
    )


def _key(environment: Environment) -> str:
    """Hash everything that the imports can depend on, and what a child cannot change for itself."""
    proc = Path("/proc/self")
    namespaces = [proc / "ns" / name for name in ("cgroup", "ipc", "mnt", "net", "pid", "user", "uts")]
    facts = [
        sys.executable,
        environment.variables,
        [path.read_text() for path in sorted(_HERE.glob("*.py"))],
        [str(link.readlink()) for link in namespaces if link.is_symlink()],
        (proc / "cgroup").read_text(),
        sorted(os.sched_getaffinity(0)),
        [resource.getrlimit(kind)[1] for kind in LIMITS],
        [os.getgid(), *sorted(os.getgroups())],
        os.getpriority(os.PRIO_PROCESS, 0),
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def socket_path(sockets: Path, environment: Environment) -> Path:
    return sockets / "warm" / f"{_key(environment)}.sock"


def connect(sockets: Path, environment: Environment) -> socket.socket:
    """Connect to the server for these variables, which is started if need be. This waits for no import.

    Raises ConnectionRefusedError if an earlier server found that the libraries cannot be forked.
    """
    path = socket_path(sockets, environment)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    connection = socket.socket(socket.AF_UNIX)
    with _locked(path.parent / "lock"):
        if connection.connect_ex(str(path)) != 0:
            if not _is_marked_cold(path):
                _evict_oldest(path)
                _start(sockets, path, environment)
            connection.connect(str(path))
        os.utime(path)
    return connection


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Take the lock with a deadline, so that a suspended command that holds it does not block every run."""
    deadline = time.monotonic() + _LOCK_SECONDS
    lock = locks.try_lock(path)
    while lock is None:
        if time.monotonic() > deadline:
            raise BlockingIOError(f"{path} is locked")
        time.sleep(0.01)
        lock = locks.try_lock(path)
    try:
        yield
    finally:
        os.close(lock)


def _is_marked_cold(path: Path) -> bool:
    """Whether a server lately found that it cannot fork. The library at fault may since have been removed."""
    marker = path.with_suffix(".cold")
    return marker.exists() and time.time() - marker.stat().st_mtime < IDLE_SECONDS


def warm_up(sockets: Path, environment: Environment) -> None:
    """Have the libraries imported before the first process needs them."""
    if can_be_warm(environment):
        with contextlib.suppress(OSError):
            connect(sockets, environment).close()


def _evict_oldest(path: Path) -> None:
    """Delete the sockets of the least recently used servers. Such a server ends with its last child."""
    path.unlink(missing_ok=True)
    newest_first = sorted(path.parent.glob("*.sock"), key=lambda other: -other.stat().st_mtime_ns)
    for unused in newest_first[MAX_SERVERS - 1 :]:
        unused.unlink()


def _start(sockets: Path, path: Path, environment: Environment) -> None:
    """Start a server. The socket is bound here, so that proxies can connect while the server imports."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen(socket.SOMAXCONN)
        program = (
            f"import sys; sys.path.insert(0, {str(_HERE.parents[2])!r}); "
            "from rlctl.system.warm.server import main; "
            f"del sys.path[0]; main({listener.fileno()}, {str(path)!r}, {IDLE_SECONDS})"
        )
        subprocess.run(
            [sys.executable, "-P", "-c", program.ljust(_TITLE_BYTES)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=environment.variables | {SERVER_TAG: _tag(sockets)},
            pass_fds=[listener.fileno()],
            start_new_session=True,
            check=False,
        )


def _tag(sockets: Path) -> str:
    return str(sockets).ljust(_TAG_BYTES)


def running(sockets: Path) -> list[psutil.Process]:
    return processes.tagged(SERVER_TAG, _tag(sockets), descendants=False)


def stop(sockets: Path) -> None:
    """End a home's servers. A check that was forked from one of them goes on."""
    for path in (sockets / "warm").glob("*.*"):
        path.unlink(missing_ok=True)
    processes.end_tagged(SERVER_TAG, _tag(sockets), descendants=False)
