"""python -m benchmarks.chaos [--kills 1000] [--seed 1] [--workloads grpo rft distill tools] [--gpu]"""

import argparse
import json
import random

import psutil

from benchmarks.chaos import workloads
from benchmarks.chaos.campaign import campaign
from benchmarks.chaos.kills import shuffled_kinds
from benchmarks.harness import rlctl, workspace
from rlctl.system import processes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=1000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--steps", type=int, default=200, help="of each run")
parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
parser.add_argument(
    "--gpu", action="store_true", help="one worker on a GPU, in place of one or two on the CPU"
)
options = parser.parse_args()
with workspace() as folder:
    rlctl("daemon", "start", "--cpus=2")
    report = campaign(
        folder,
        options.workloads,
        shuffled_kinds(random.Random(options.seed)),
        kills=options.kills,
        steps=options.steps,
        seed=options.seed,
        overrides=["resources.accelerator=gpu"] if options.gpu else [],
        most_workers=1 if options.gpu else 2,
    )
    rlctl("daemon", "stop", "--all")
    left = [
        process for process in psutil.process_iter(["environ"]) if str(folder) in str(process.info["environ"])
    ]
    assert not list(filter(processes.is_alive, left)), f"processes are left: {left}"
print(json.dumps(report, indent=2))
