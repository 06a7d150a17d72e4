"""Keeps downloads from remote stores in the user's cache folder. A file there is complete or absent.

A folder of the cache is named by a hash of its files' versions. So a file that is replaced in the store is
downloaded to another folder, and the runs that read the earlier version do not notice.
"""

import contextlib
import fcntl
import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

from rlctl.system.files import sync
from rlctl.system.remote.folder import TRANSFER_THREADS, RemoteFile, RemoteFolder, StoreError


def cache_folder(identity: object) -> Path:
    """Return the folder for the files that a JSON value identifies. Only this user can enter it."""
    root = platformdirs.user_cache_path("rlctl") / "downloads"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


@contextlib.contextmanager
def exclusively(target: Path) -> Iterator[Path]:
    """Wait until no other process downloads a file, and yield the path to which it can be downloaded.

    The next download overwrites what a killed download has left at that path.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    with target.with_name(f".{target.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)


def fetch(store: RemoteFolder, listed: Mapping[str, RemoteFile], targets: Mapping[str, Path]) -> None:
    """Download each file to its target, unless the target has it. It must still be as it was listed."""

    def fetch_file(name: str) -> None:
        target, expected = targets[name], listed[name]
        with exclusively(target) as partial:
            if expected.version and target.exists() and expected.size in (None, target.stat().st_size):
                return
            store.download(name, partial)
            if expected.size not in (None, partial.stat().st_size) or store.file(name) != expected:
                cause = f"{store.url_of(name)} changed during its download, or the download broke off"
                raise StoreError(store.place, cause, "Try again, once nothing writes to it.")
            sync(partial)
            partial.replace(target)

    with ThreadPoolExecutor(TRANSFER_THREADS) as pool:
        list(pool.map(fetch_file, targets))
