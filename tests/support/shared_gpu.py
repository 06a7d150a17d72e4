"""A daemon that takes one GPU for several, so that NCCL ranks can be tested on a single card.

NCCL refuses two ranks on one device of one host. With a host id for each rank, it takes them for separate
hosts, and connects them by sockets. That shows whether the ranks compute correctly, and nothing about speed.
"""

import contextlib
import os
from pathlib import Path

from rlctl.system import machine
from tests.support.cli import Cli

ACCELERATOR = os.environ.get("RANKS_ACCELERATOR", "gpu")
"""With `cpu`, the same tests run over gloo, which is how they are debugged without a GPU."""
_DEVICES = 8

# A worker imports this module after it has taken on the run's variables, and before it opens its device.
_OWN_HOST_ID = """
def give_each_worker_a_host_id(event, arguments):
    if event == "import" and arguments[0] == "rlctl.engine.workers.roles":
        os.environ.update(NCCL_HOSTID=f"worker-{os.getpid()}", NCCL_IB_DISABLE="1", NCCL_NET="Socket")


sys.addaudithook(give_each_worker_a_host_id)
"""


@contextlib.contextmanager
def daemon_on_one_gpu(folder):
    cli = Cli(folder)
    with Path(cli.mark, "sitecustomize.py").open("a") as file:
        file.write(_OWN_HOST_ID)
    # Ray gives each worker one entry of this list.
    cli.environment["CUDA_VISIBLE_DEVICES"] = ",".join(machine.find_gpus()[:1] * _DEVICES)
    cli("daemon", "start", f"--cpus={_DEVICES}")
    try:
        yield cli
    finally:
        cli.close()
