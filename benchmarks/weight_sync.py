"""The seconds per GiB of weight sync from a trainer to a native rollout worker in another process.

On a GPU the model has Qwen3-1.7B's architecture. If there is only one GPU, both processes use it. On a CPU
the model is small.

python -m benchmarks.weight_sync [KEY=VALUE ...]
"""

import os
import sys
from dataclasses import replace
from statistics import median
from unittest import mock

import torch

from benchmarks import models
from benchmarks.harness import gap_line, rlctl, submit, workspace
from benchmarks.workloads import Workload, path_with_hooks
from rlctl.system import machine
from rlctl.system.resources import VISIBLE

_SETTINGS = """
    rollout.devices_per_node = 1
    rollout.true_on_policy = true
    guard = [{ name = "true_on_policy", action = "warn" }]
    checkpoint.save = "off"
    train.lr = 1e-4  # enough to change the bfloat16 weights, so that stale weights would show as a gap
"""
WORKLOAD = Workload(
    models.qwen3(hidden=2048), prompts=1, samples=4, completion_tokens=8, steps=6, settings=_SETTINGS
)


def start_daemon() -> None:
    """Start a daemon with two devices. A single GPU counts as two, once by its index and once by its UUID."""
    gpus, variables = machine.find_gpus(), {}
    if len(gpus) == 1:
        (gpu,) = (load for load in machine.measure_loads() if gpus[0] in (load.device, load.uuid))
        variables[VISIBLE["gpu"]] = f"{gpu.device},{gpu.uuid}"
    with mock.patch.dict(os.environ, variables):
        rlctl("daemon", "start", f"--cpus={max(2, machine.count_cpus())}")


def main() -> None:
    on_gpu = torch.cuda.is_available()
    workload, overrides = WORKLOAD, sys.argv[1:]
    if not on_gpu:
        workload = replace(workload, model=models.qwen3(512, layers=8, heads=4, vocabulary=8000))
        overrides = ["rollout.bucket_mib=16", *overrides]
    parameters = sum(parameter.numel() for parameter in models.meta_model(workload.model).parameters())
    gib = parameters * (2 if on_gpu else 4) / 2**30
    os.environ["PYTHONPATH"] = path_with_hooks()  # so that the daemon's first fork server suits the run
    with workspace() as folder:
        start_daemon()
        steps = submit(folder, workload.make(folder), overrides)
    seconds = [step["time/weights"] for step in steps]
    print(torch.cuda.get_device_name() if on_gpu else "No GPU, so the model is small")
    print(f"{gib:.2f} GiB of weights; time/weights of each step: {' '.join(f'{s:.3f}' for s in seconds)}")
    # The first sync creates the buffers, and the second may replace one that the first had to enlarge.
    print(f"{median(seconds[2:] or seconds) / gib:.3f} s per GiB")
    print(f"gradient norms: {', '.join(format(step['grad_norm'], '.4g') for step in steps)}")
    print(gap_line(steps))


if __name__ == "__main__":
    main()
