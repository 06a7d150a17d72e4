"""The checks of `rlctl doctor`, which find what would keep a run from working on this machine.

A check returns what it found, or raises an error with a fix. No check starts a daemon or Ray.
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


def run_checks() -> Iterator[Finding]:
    devices = machine.find_devices()
    yield _run_check("devices", lambda: compute.devices(devices))
    yield _run_check("engines", lambda: compute.engine("vllm", devices))
    yield _run_check("engines", lambda: compute.engine("sglang", devices))
    yield _run_check("sandbox", compute.sandbox)
    yield _run_check("disk", storage.home)
    yield _run_check("disk", storage.runs)
    yield _run_check("disk", storage.sockets)
    yield _run_check("disk", lambda: storage.shared_memory(devices))
    yield _run_check("daemon", service.daemon)


def _run_check(name: str, check: Callable[[], str]) -> Finding:
    try:
        with explaining_files():
            return Finding(name, True, check())
    except RlctlError as error:
        finding = error.cause if error.place == name else f"{error.place}: {error.cause}"
        return Finding(name, False, finding, error.fix)
