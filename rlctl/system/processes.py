"""Finds and kills rlctl's own processes.

Each process has a tag in its environment, which its children inherit. The tag finds them after the daemon has
restarted or their parent has died, and unlike a stored process id it never names an unrelated process.
"""

import contextlib
import os
import time

import psutil

ATTEMPT_TAG = "RLCTL_ATTEMPT"
CLUSTER_TAG = "RLCTL_CLUSTER"
LOCK_DESCRIPTOR = "RLCTL_LOCK_FD"
"""The variable that gives a driver the descriptor of its run's lock."""
DISK_FULL = 28
"""The exit status of a driver whose disk is too full to say so in its journal."""
START_MINUTES = 10.0
"""The shortest time that an attempt gets to start in, before it counts as hung."""
WORKER_START_SECONDS = 180
"""The time that a worker gets to register with Ray. Until then it imports Ray, perhaps from a cold NFS."""


def tagged(name: str, value: str, *, descendants: bool = True) -> list[psutil.Process]:
    """Return the live processes that have a tag, and their descendants."""
    matches: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid() and process.environ().get(name) == value:
                children = process.children(recursive=True) if descendants else []
                matches.update([process, *children])
    return [process for process in matches if process.pid != os.getpid() and is_alive(process)]


def is_alive(process: psutil.Process) -> bool:
    """Whether a process is alive. A zombie counts while it has threads, since it may still hold a GPU."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def end_tagged(name: str, value: str, timeout: float = 60.0, *, descendants: bool = True) -> bool:
    """Kill every process with a tag, and wait. Returns whether all are gone."""
    deadline = time.monotonic() + timeout
    dying: set[psutil.Process] = set()
    while True:
        dying = {*filter(is_alive, dying), *tagged(name, value, descendants=descendants)}
        if not dying:
            return True
        if time.monotonic() > deadline:
            return False
        for process in dying:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
