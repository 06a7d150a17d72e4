"""Guards the folder that an export goes to. One export writes there at a time, and replaces no file."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rlctl.errors import BadInput
from rlctl.system.files import sync
from rlctl.system.locks import try_lock

PREFIX = ".rlctl-export-"
CONFIGS = ("config.json", "adapter_config.json")


@contextlib.contextmanager
def writing(destination: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files move to `destination` if the block succeeds.

    The scratch folder is inside the destination, which may be a mount point or the shell's current folder.
    What a killed export leaves there is removed by the next export.
    """
    require_empty(destination)
    with exiting_on_signals(), _created(destination), _locked(destination):
        require_empty(destination)  # another export may have finished since the first check
        for leftover in destination.glob(f"{PREFIX}files-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=destination, prefix=f"{PREFIX}files-") as scratch:
            yield Path(scratch)
            _publish(Path(scratch), destination)


def require_empty(destination: Path) -> None:
    fix = "Choose another, or remove it first."
    if not destination.exists():
        return
    if not destination.is_dir():
        raise BadInput(str(destination), "it exists and is not an empty folder", fix)
    for path in destination.iterdir():
        if not path.name.startswith(PREFIX):
            raise BadInput(str(destination), f"it is not an empty folder: it holds {path.name}", fix)


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind the stack, as Ctrl-C does. Under `nohup`, SIGHUP stays ignored."""
    fatal = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Create the folder if it is missing, and remove it again if it stays empty."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()


@contextlib.contextmanager
def _locked(destination: Path) -> Iterator[None]:
    path = destination / f"{PREFIX}lock"
    busy = BadInput(str(destination), "another export is writing to this folder", "Choose another folder.")
    descriptor = try_lock(path)
    if descriptor is None:
        raise busy
    with os.fdopen(descriptor):
        # The last holder deletes the file, and a lock on a deleted file keeps nobody out.
        if not path.exists() or not os.path.samestat(path.stat(), os.fstat(descriptor)):
            raise busy
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _publish(scratch: Path, destination: Path) -> None:
    """Move every file, or none. Nothing loads a folder without its configuration, so that moves last."""
    for path in scratch.rglob("*"):
        sync(path)
    targets: list[Path] = []
    try:
        for path in sorted(scratch.iterdir(), key=lambda path: path.name in CONFIGS):
            target = destination / path.name
            _reserve(target, is_folder=path.is_dir())
            targets.append(target)
            path.replace(target)
    except BaseException:
        for target in targets:
            target.rename(scratch / target.name)
        raise
    sync(destination)


def _reserve(target: Path, *, is_folder: bool) -> None:
    """Create the name, which fails if it is taken. A rename alone would replace whatever has the name."""
    try:
        if is_folder:
            target.mkdir()
        else:
            target.touch(exist_ok=False)
    except FileExistsError:
        cause = "it was saved there during the export, which has a file of that name. Nothing was exported"
        raise BadInput(str(target), cause, "Export to another folder.") from None
