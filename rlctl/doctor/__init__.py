"""`rlctl doctor`: what on this machine would keep a run from working. It starts no daemon and no Ray.

Each check returns what it found, or raises an error with a fix.
"""

from collections.abc import Callable, Iterator

import msgspec

from rlctl.doctor import compute, service, storage
from rlctl.errors import RlctlError, explaining_files
from rlctl.system import machine


class Finding(msgspec.Struct, frozen=True):
    check: str
    ok: bool
    finding: str
    fix: str = ""


def examine() -> Iterator[Finding]:
    found = machine.find_devices()
    yield _finding("devices", lambda: compute.devices(found))
    yield _finding("engines", lambda: compute.engine("vllm", found))
    yield _finding("engines", lambda: compute.engine("sglang", found))
    yield _finding("sandbox", compute.sandbox)
    yield _finding("disk", storage.home)
    yield _finding("disk", storage.runs)
    yield _finding("disk", storage.sockets)
    yield _finding("disk", lambda: storage.shared_memory(found))
    yield _finding("daemon", service.daemon)


def _finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        with explaining_files():
            return Finding(name, True, check())
    except RlctlError as error:
        finding = error.cause if error.place == name else f"{error.place}: {error.cause}"
        return Finding(name, False, finding, error.fix)
