"""Qwen3-8B's architecture takes steps of 16 completions of 1,024 tokens, with LoRA and with QLoRA.

The memory is the whole device's, from `submit` to the end of the run, with the CUDA context and the
allocator's cache. A case that is limited runs while this process holds the rest of the device's memory.

python -m benchmarks.qlora [CASE ...] [KEY=VALUE ...]
"""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import models
from benchmarks.harness import largest_gap, recipe_arguments, run_recipe, workspace
from benchmarks.workloads import Workload, path_with_hooks

_GIB = 2**30
_LORA = Workload(models.QWEN3_8B, prompts=2, steps=2, lora_rank=16)
_CARD_BYTES = int(15.5 * _GIB)  # a card that is sold with 16 GB leaves about this much to a program
CASES = {
    "lora": (_LORA, None),
    "nf4": (replace(_LORA, quantization="nf4"), None),
    "nf4-limited": (replace(_LORA, quantization="nf4"), _CARD_BYTES),
    "int8-limited": (replace(_LORA, quantization="int8"), _CARD_BYTES),
}


@contextmanager
def _watching_memory(limit: int | None) -> Iterator[list[int]]:
    """Leave only `limit` bytes free, and yield readings of the bytes that are taken from now on."""
    ballast = torch.empty(
        torch.cuda.mem_get_info()[0] - limit if limit else 0, dtype=torch.uint8, device="cuda"
    )
    free, readings, done = torch.cuda.mem_get_info()[0], [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(free - torch.cuda.mem_get_info()[0])

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
        del ballast
        torch.cuda.empty_cache()


def _measure(folder: Path, workload: Workload, limit: int | None, overrides: list[str]) -> dict[str, object]:
    folder.mkdir()
    with _watching_memory(limit) as readings:
        outcome = run_recipe(recipe_arguments(folder, workload.make(folder), overrides))
    steps = outcome.steps
    return {
        "state": outcome.run["state"],
        "attempts": len(outcome.run["attempts"]),
        **{
            f"{part}_s": [round(step[f"time/{part}"], 2) for step in steps]
            for part in ("step", "sample", "train")
        },
        "tokens": [step["logprob_gap/tokens"] for step in steps],
        "grad_norm": [step["grad_norm"] for step in steps],
        "logprob_gap": largest_gap(steps),
        "allocated_gib": round(max((step["memory/peak_gib"] for step in steps), default=0), 2),
        "device_gib": round(max(readings) / _GIB, 2),
        "wall_s": round(outcome.seconds),
    }


def main() -> None:
    names = [word for word in sys.argv[1:] if "=" not in word] or CASES
    overrides = [word for word in sys.argv[1:] if "=" in word]
    os.environ["PYTHONPATH"] = path_with_hooks()  # so that the daemon's first fork server suits the runs
    print(torch.cuda.get_device_name(), flush=True)
    with workspace() as root:
        for name in names:
            print(json.dumps({"case": name} | _measure(root / name, *CASES[name], overrides)), flush=True)


if __name__ == "__main__":
    main()
