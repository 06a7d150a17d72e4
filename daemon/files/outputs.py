"""Reads the files that an attempt's processes print to, and redacts the secrets in them."""

import contextlib
from pathlib import Path

from rlctl.run.folder import RunFolder
from rlctl.system.environment import Environment
from rlctl.system.files import write_atomically

_TAIL_BYTES = 2**16
_STACK_DUMP = "Timeout ("  # how faulthandler begins a stack dump


def _redacted_tail(folder: RunFolder, path: Path) -> str:
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            data = file.read()
    except FileNotFoundError:
        return ""
    if start > 0:  # drop the partial first line, which could hold half a secret
        data = data.partition(b"\n")[2]
    return Environment.read(folder.environment).redact(data.decode(errors="replace"))


def tail(folder: RunFolder, path: Path) -> str:
    return _redacted_tail(folder, path)[-4000:].strip()


def stacks(folder: RunFolder, attempt: int) -> str:
    """Return each process's last stack dump. The driver mostly waits for the others, so it comes last."""
    paths = sorted(folder.attempt(attempt).glob("*.out"), key=lambda path: (path.stem == "driver", path.stem))
    dumps = []
    for path in paths:
        _, marker, dump = _redacted_tail(folder, path).rpartition(_STACK_DUMP)
        if marker:
            dumps.append(f"{path.stem}: {marker}{dump[:6000]}")
    return "\n".join(dumps)[: 2**17] or "No process dumped its stacks: they may have been stopped."


def truncate_and_redact(folder: RunFolder, attempt: int) -> None:
    """Replace each output file by its redacted tail. The attempt's processes must be gone."""
    for path in folder.attempt(attempt).glob("*.out"):
        try:
            write_atomically(path, _redacted_tail(folder, path).encode())
        except OSError:
            with contextlib.suppress(OSError):
                path.unlink()
