"""A small MoE model with random weights takes three steps with everything offloaded, and again with nothing.

Without a GPU, a tiny model stands in.

python -m benchmarks.large [KEY=VALUE ...]
"""

import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import gap_line, submit, workspace
from benchmarks.models import qwen3
from benchmarks.workloads import Workload

_EVERYTHING = 'train.offload=["parameters", "optimizer", "activations"]'

EXPERTS = Workload(
    qwen3(layers=4, heads=8, vocabulary=32_000)
    | {"model_type": "qwen3_moe", "num_key_value_heads": 2, "tie_word_embeddings": False}
    | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512},
    prompts=4,
    completion_tokens=64,
    steps=3,
    settings="train.lr = 1e-5\ntrain.micro_batch_tokens = 2048\ntrain.deterministic = true\n"
    'checkpoint.save = "off"',
)


def run(title: str, folder: Path, recipe: str, overrides: list[str]) -> list[dict[str, Any]]:
    start = time.monotonic()
    steps = submit(folder, recipe, overrides)
    print(f"{title}: {time.monotonic() - start:.0f} s from submit to the end")
    for part in ("step", "sample", "train"):
        print(f"  {part:<7}{', '.join(format(step[f'time/{part}'], '.2f') for step in steps)} s")
    print(f"  peak memory: {max(step['memory/peak_gib'] for step in steps):.2f} GiB")
    print(f"  gradient norms: {', '.join(format(step['grad_norm'], '.4g') for step in steps)}")
    print(f"  {gap_line(steps)}", flush=True)
    return steps


def main() -> None:
    overrides = sys.argv[1:]
    on_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_gpu else "CPU, with a tiny model")
    with workspace() as folder:
        recipe = (EXPERTS if on_gpu else EXPERTS.stand_in()).make(folder)
        offloaded = run("all offloaded", folder, recipe, [*overrides, _EVERYTHING])
        resident = run("nothing offloaded", folder, recipe, overrides)
    for metric in ("loss", "grad_norm", "reward/mean"):
        gaps = (abs(step[metric] - other[metric]) for step, other in zip(offloaded, resident, strict=True))
        print(f"  {metric} differs by {', '.join(format(gap, '.3g') for gap in gaps)}")


if __name__ == "__main__":
    main()
