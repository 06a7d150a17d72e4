"""The files that an attempt's processes print to, secrets and all."""

import contextlib
from pathlib import Path

from rlctl.run.folder import RunFolder
from rlctl.system.environment import Environment
from rlctl.system.files import write_atomically

_KEPT_BYTES = 2**16
_STACK_DUMP = "Timeout ("  # how faulthandler begins one


def _end_of(folder: RunFolder, path: Path) -> str:
    try:
        with path.open("rb") as file:
            cut = file.seek(max(0, path.stat().st_size - _KEPT_BYTES))
            data = file.read()
    except FileNotFoundError:
        return ""
    if cut:  # from a whole line on, or half a secret could be left
        data = data.partition(b"\n")[2]
    return Environment.read(folder.environment).redact(data.decode(errors="replace"))


def tail(folder: RunFolder, path: Path) -> str:
    return _end_of(folder, path)[-4000:].strip()


def stacks(folder: RunFolder, attempt: int) -> str:
    """The last stacks that each process dumped. The driver mostly waits for the others, so it comes last."""
    paths = sorted(folder.attempt(attempt).glob("*.out"), key=lambda path: (path.stem == "driver", path.stem))
    texts = {path.stem: _end_of(folder, path).rpartition(_STACK_DUMP) for path in paths}
    dumps = [f"{role}: {mark}{dump[:6000]}" for role, (_, mark, dump) in texts.items() if mark]
    return "\n".join(dumps)[: 2**17] or "No process dumped its stacks: they may have been stopped."


def tidy(folder: RunFolder, attempt: int) -> None:
    """Once the processes are gone, keep only the end of what they printed, without the secrets."""
    for path in folder.attempt(attempt).glob("*.out"):
        try:
            write_atomically(path, _end_of(folder, path).encode())
        except OSError:
            with contextlib.suppress(OSError):
                path.unlink()
