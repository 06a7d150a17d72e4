"""Sends an export to a remote store. One export writes to a folder at a time, and replaces no file."""

import contextlib
import secrets
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rlctl.errors import BadInput
from rlctl.run.export_folder import CONFIGS, PREFIX, exiting_on_signals
from rlctl.system.remote.folder import TRANSFER_THREADS, RemoteFolder, StoreError


@contextlib.contextmanager
def writing(url: str, parent: Path) -> Iterator[Path]:
    """Yield a scratch folder in `parent`, whose files are uploaded if the block succeeds."""
    store = RemoteFolder("DIR", url)
    _require_empty(store)
    store.require_writable()
    with exiting_on_signals(), tempfile.TemporaryDirectory(dir=parent, prefix=PREFIX) as scratch:
        yield Path(scratch)
        _upload(Path(scratch), store)


def _require_empty(store: RemoteFolder, own: str = "") -> None:
    names = [name for name in store.files_if_any() if name != own]
    fix = "Choose another URL, or delete those files first."
    if any(name.startswith(PREFIX) for name in names):
        raise BadInput(store.url, "another export is writing to this folder, or was killed there", fix)
    if names:
        raise BadInput(store.url, f"it is not an empty folder: it holds {names[0]}", fix)


def _upload(scratch: Path, store: RemoteFolder) -> None:
    """Upload every file, or none. Nothing loads a folder without its configuration, so that goes last."""
    names = sorted(str(path.relative_to(scratch)) for path in scratch.rglob("*") if path.is_file())
    # Of two exports that each write a claim and then look for other files, at most one goes on.
    claim = f"{PREFIX}{secrets.token_hex(8)}"
    begun: list[str] = []

    def upload(name: str) -> None:
        begun.append(name)
        store.upload(scratch / name, name)

    store.write(claim, b"This export is not complete.\n")
    try:
        _require_empty(store, claim)
        with ThreadPoolExecutor(TRANSFER_THREADS) as pool:
            list(pool.map(upload, [name for name in names if name not in CONFIGS]))
        for name in set(CONFIGS).intersection(names):
            upload(name)
    except BaseException:
        with contextlib.suppress(StoreError):  # the claim then stays, and marks the folder as incomplete
            for name in [*reversed(begun), claim]:
                store.delete(name)
        raise
    store.delete(claim)
