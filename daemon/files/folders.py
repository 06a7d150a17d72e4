"""Accesses run folders, which may be on a network mount that hangs.

The event loop never touches a run folder. Each folder has a thread that runs its short accesses in order, so
a hanging folder blocks one thread, and a read-modify-write needs no other lock. A system call cannot be
interrupted: the caller stops waiting, and the thread is left behind.
"""

import asyncio
import contextlib
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rlctl.errors import RlctlError

T = TypeVar("T")
TIMEOUT_SECONDS = 10.0
BRIEF_SECONDS = 3.0
"""The timeout of a caller that can do without the folder. Clients that follow a run wait 5 s."""
_PROBE_SECONDS = 2.0


class FolderHangs(RlctlError):
    def __init__(self, folder: Path, outlook: str = "") -> None:
        fix = f"Check the mount that holds it. {outlook}".strip()
        super().__init__(str(folder), "the folder does not answer", fix)


@dataclass
class _Queue:
    waiting: deque[tuple[Future[Any], Callable[[], Any]]] = field(default_factory=deque)
    busy_since: float = field(default_factory=time.monotonic)


_queues: dict[Path, _Queue] = {}
_queues_lock = threading.Lock()
_late_changes: set[asyncio.Task[None]] = set()


def busy_seconds(folder: Path) -> float:
    """Return how long the folder's current access has taken so far."""
    queue = _queues.get(folder)
    return time.monotonic() - queue.busy_since if queue else 0.0


def hanging() -> set[str]:
    """Return the folders for which `call` raises `FolderHangs` at once."""
    return {str(folder) for folder in list(_queues) if busy_seconds(folder) >= TIMEOUT_SECONDS}


async def call(folder: Path, work: Callable[[], T], seconds: float | None = None) -> T:
    """Run a short access to a folder. `work` runs in another thread, so it must not use the database.

    Raises `FolderHangs` once this access, or an access ahead of it, has taken `seconds`.
    """
    future = _submit(folder, work, seconds or TIMEOUT_SECONDS)
    try:
        return await _wait_for(folder, future, seconds or TIMEOUT_SECONDS)
    finally:
        future.cancel()


async def change(folder: Path, work: Callable[[], T], record: Callable[[T], object]) -> T:
    """Like `call`, for a write that the database must reflect. `record` gets the result, in the event loop.

    A write that has begun cannot be undone, so it is recorded even if it ends after the timeout.
    """
    future = _submit(folder, work, TIMEOUT_SECONDS)

    async def record_late() -> None:
        with contextlib.suppress(RlctlError, OSError):
            record(await asyncio.wrap_future(future))

    try:
        result = await _wait_for(folder, future, TIMEOUT_SECONDS)
    except FolderHangs:
        if future.cancel():
            raise
        task = asyncio.create_task(record_late())
        _late_changes.add(task)
        task.add_done_callback(_late_changes.discard)
        raise FolderHangs(folder, "The change has begun, and takes effect if the folder answers.") from None
    record(result)
    return result


async def call_long(folder: Path, work: Callable[[], T]) -> T:
    """Run work that may take minutes, such as a copy, in parallel with the folder's short accesses.

    Raises `FolderHangs` when the folder's file system stops answering.
    """

    def probe() -> None:
        with contextlib.suppress(OSError):
            os.statvfs(folder)  # NFS answers `stat` from its cache, but asks the server for this

    await call(folder, probe)
    task = asyncio.create_task(in_thread(work))
    try:
        while True:
            await asyncio.wait([task], timeout=_PROBE_SECONDS)
            if task.done():
                return task.result()
            await call(folder, probe)
    finally:
        task.cancel()


async def delete_tree(folder: Path, path: Path) -> None:
    """Delete what can be deleted of `path`, which is on the same file system as `folder`."""
    await call_long(folder, lambda: shutil.rmtree(path, ignore_errors=True))


async def in_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but the thread is in no pool, and the process exits without joining it."""
    future: Future[T] = Future()
    threading.Thread(target=_run_into, args=(future, work), daemon=True).start()
    return await asyncio.wrap_future(future)


def command_in(folder: Path, command: Sequence[str]) -> list[str]:
    """Wrap a command so that it enters a folder by itself. Use this in place of `cwd=`.

    Starting a process blocks the caller until the child has entered `cwd` and loaded its program.
    """
    return ["/bin/sh", "-c", 'cd "$1" && shift && exec "$@"', "rlctl", str(folder), *command]


def _submit(folder: Path, work: Callable[[], T], seconds: float) -> Future[T]:
    if busy_seconds(folder) >= seconds:
        raise FolderHangs(folder)
    future: Future[T] = Future()
    with _queues_lock:
        if folder not in _queues:
            threading.Thread(target=_work_through_queue, args=(folder,), daemon=True).start()
            _queues[folder] = _Queue()
        _queues[folder].waiting.append((future, work))
    return future


def _work_through_queue(folder: Path) -> None:
    while True:
        with _queues_lock:
            queue = _queues[folder]
            if not queue.waiting:
                del _queues[folder]
                return
            queue.busy_since = time.monotonic()
            future, work = queue.waiting.popleft()
        _run_into(future, work)


def _run_into(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


async def _wait_for(folder: Path, future: Future[T], seconds: float) -> T:
    waiter = asyncio.wrap_future(future)
    try:
        while not future.done():
            seconds_left = seconds - busy_seconds(folder)
            if seconds_left <= 0:
                raise FolderHangs(folder)
            await asyncio.wait([waiter], timeout=seconds_left)
        return future.result()
    finally:
        # The outcome is read from `future`. Without this, asyncio logs the copy's exception as lost.
        waiter.add_done_callback(lambda done: done.cancelled() or done.exception())
