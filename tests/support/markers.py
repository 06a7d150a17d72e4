"""The markers that say what a test needs. Nothing else may skip a test."""

import functools
import os
import shutil

import pytest
import torch

from tests.support.hosts import can_make_hosts


def _has_landlock():
    try:
        import py_landlock

        return py_landlock.get_abi_version() > 0
    except Exception:
        return False


_NEEDS = {
    "gpu": ("an NVIDIA GPU", torch.cuda.is_available),
    "landlock": ("a kernel with Landlock", _has_landlock),
    "namespaces": ("user namespaces and iproute2", can_make_hosts),
    "vllm": ("vLLM, with its interpreter in VLLM_PYTHON", lambda: os.environ.get("VLLM_PYTHON")),
    "sglang": ("SGLang, with its interpreter in SGLANG_PYTHON", lambda: os.environ.get("SGLANG_PYTHON")),
    "fish": ("the fish shell", lambda: shutil.which("fish")),
    "zsh": ("the zsh shell", lambda: shutil.which("zsh")),
}
_DAEMON_FIXTURES = {"rlctl", "own_rlctl"}


@functools.cache
def _missing(marker):
    """What this machine lacks for a marker, or None."""
    if marker not in _NEEDS:
        return None
    need, is_met = _NEEDS[marker]
    return None if is_met() else need


def pytest_configure(config):
    config.addinivalue_line("markers", "daemon: starts a daemon or Ray, so `make test-fast` leaves it out")
    for marker, (need, _) in _NEEDS.items():
        config.addinivalue_line("markers", f"{marker}: needs {need}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _DAEMON_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.daemon)
        for marker in list(item.iter_markers()):
            if need := _missing(marker.name):
                item.add_marker(pytest.mark.skip(reason=f"needs {need}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not any(_missing(marker.name) for marker in item.iter_markers()):
        report.outcome = "failed"
        report.longrepr = f"Only a marker of {__name__} may skip a test: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"Only a marker of {__name__} may skip a file: {report.longrepr}"
    return report
