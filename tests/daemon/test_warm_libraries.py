"""The real libraries in a fork server."""

import subprocess
import sys

import psutil
import pytest

from rlctl.system.warm import servers
from tests.support.cli import GATED_REWARD, Gate, pid_of
from tests.support.local import ACCELERATORS
from tests.support.recipes import write_recipe

# Without a GPU these calls do nothing, and with a GPU they would leave a forked worker with no CUDA context.
ASKING_FOR_CUDA = """
import os, torch
from rlctl.system.warm import libraries

def refuse(*_):
    __import__("traceback").print_stack()
    os._exit(1)

torch.backends.cuda.is_built = lambda: True
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = refuse
libraries.preload()
assert not libraries.obstacle(), libraries.obstacle()
"""


def test_importing_the_libraries_asks_nothing_of_cuda():
    subprocess.run([sys.executable, "-c", ASKING_FOR_CUDA], check=True)


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_a_driver_and_a_worker_are_forked_from_one_server_that_holds_no_device(
    accelerator, rlctl, model, tmp_path
):
    gate = Gate(tmp_path / "gate")
    recipe = write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward)
    run = rlctl.submit(recipe, f"resources.accelerator={accelerator}")
    shown = rlctl.reach(run, state="running")
    (server,) = {psutil.Process(pid_of(shown, role)).parent() for role in ("driver", "trainer")}
    assert server in servers.running(rlctl.home.sockets())
    assert not any(file.path.startswith("/dev/nvidia") for file in server.memory_maps())
    gate.allow(1)
    rlctl.reach(run, state="succeeded")
