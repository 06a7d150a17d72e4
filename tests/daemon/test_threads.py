"""How long a worker's threads spin when they wait, as torch's OpenMP library reports it."""

import re
import subprocess
import sys

import psutil
import pytest

from rlctl.system.environment import Environment


def spin_counts(printed):
    return set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", printed))


@pytest.mark.parametrize(
    ("shell", "spins"),
    [({}, "1000"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "30000000000")],  # as libgomp's manual gives it
)
def test_a_runs_threads_soon_stop_spinning_unless_the_shell_says_otherwise(shell, spins, monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    library = next(area.path for area in psutil.Process().memory_maps() if "libgomp" in area.path)
    variables = Environment.capture({"OMP_DISPLAY_ENV": "VERBOSE"}, ()).with_secrets()
    load = [sys.executable, "-c", f"import ctypes; ctypes.CDLL({library!r})"]
    assert spin_counts(subprocess.run(load, env=variables, capture_output=True, text=True).stderr) == {spins}
