"""Finding and ending rlctl's own processes.

Each carries a tag in its environment, which its children inherit. That finds them after the daemon was
restarted or their parent died, and unlike a stored process id it can never name a stranger.
"""

import contextlib
import os
import time

import psutil

ATTEMPT_TAG = "RLCTL_ATTEMPT"
CLUSTER_TAG = "RLCTL_CLUSTER"
LOCK_DESCRIPTOR = "RLCTL_LOCK_FD"
"""Gives a driver the descriptor of its run's lock."""
DISK_FULL = 28
"""The exit status of a driver that has no room to say so in its journal."""
START_MINUTES = 10.0
"""The least that an attempt has to start in, before it counts as hung."""


def tagged(name: str, value: str, *, descendants: bool = True) -> list[psutil.Process]:
    """The living processes that carry a tag, and their descendants."""
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid() and process.environ().get(name) == value:
                found.update([process, *(process.children(recursive=True) if descendants else ())])
    return [process for process in found if process.pid != os.getpid() and is_alive(process)]


def is_alive(process: psutil.Process) -> bool:
    """A zombie counts as alive while it has threads: until they end, it may hold a GPU."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def end_tagged(name: str, value: str, timeout: float = 60.0, *, descendants: bool = True) -> bool:
    """Kill every process with a tag, and wait. Returns whether all are gone."""
    deadline = time.monotonic() + timeout
    dying: list[psutil.Process] = []
    while dying := list({*filter(is_alive, dying), *tagged(name, value, descendants=descendants)}):
        if time.monotonic() > deadline:
            return False
        for process in dying:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    return True
