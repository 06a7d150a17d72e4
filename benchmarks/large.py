"""Large models on one GPU, with random weights. Without a GPU, tiny ones stand in.

python -m benchmarks.large [lora] [experts] [KEY=VALUE ...]

lora: Qwen3-8B's architecture takes three LoRA steps of 64 completions of 1,024 tokens.
experts: a small MoE model takes three steps with everything offloaded, and again with nothing.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import gap_line, rlctl, submit, workspace
from benchmarks.models import qwen3
from benchmarks.workloads import Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_EVERYTHING = 'train.offload=["parameters", "optimizer", "activations"]'

LORA = Workload(
    qwen3(hidden=4096, layers=36, heads=32) | {"num_key_value_heads": 8, "tie_word_embeddings": False},
    prompts=8,
    steps=3,
    lora_rank=16,
    # Micro-batches of four completions leave half of an H100 to the other workload.
    settings='train.lr = 1e-4\ntrain.micro_batch_tokens = 4352\nresources.cpus = 2\ncheckpoint.save = "off"',
)
EXPERTS = Workload(
    qwen3(layers=4, heads=8, vocabulary=32_000)
    | {"model_type": "qwen3_moe", "num_key_value_heads": 2, "tie_word_embeddings": False}
    | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512},
    prompts=4,
    completion_tokens=64,
    steps=3,
    settings="train.lr = 1e-5\ntrain.micro_batch_tokens = 2048\ntrain.deterministic = true\n"
    'resources.cpus = 2\ncheckpoint.save = "off"',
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
    workloads = {"lora": LORA, "experts": EXPERTS}
    overrides = [word for word in sys.argv[1:] if "=" in word]
    names = [word for word in sys.argv[1:] if "=" not in word] or list(workloads)
    if set(names) - set(workloads):
        sys.exit(f"The workloads are {', '.join(workloads)}.")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU, with tiny models")
    with workspace() as root, ThreadPoolExecutor(1) as pool:
        daemon = pool.submit(rlctl, "daemon", "start", *["--cpus=4"] * (DEVICE == "cuda"))
        for name in names:
            workload = workloads[name] if DEVICE == "cuda" else workloads[name].stand_in()
            (folder := root / name).mkdir()
            recipe = workload.make(folder)
            daemon.result()
            if name == "lora":
                run("LoRA", folder, recipe, overrides)
                continue
            offloaded = run("all offloaded", folder, recipe, [*overrides, _EVERYTHING])
            resident = run("nothing offloaded", folder, recipe, overrides)
            for metric in ("loss", "grad_norm", "reward/mean"):
                gaps = (
                    abs(step[metric] - other[metric]) for step, other in zip(offloaded, resident, strict=True)
                )
                print(f"  {metric} differs by {', '.join(format(gap, '.3g') for gap in gaps)}")


if __name__ == "__main__":
    main()
