"""Sampling with the default speculation and without any, on a model that was taught to edit a text.

Random weights would accept no draft. On a GPU, the model has Qwen3-0.6B's architecture, and a step samples 8
edits of each of 32 texts of 1,024 words. On a CPU, the model and the texts are tiny.

python -m benchmarks.speculation [KEY=VALUE ...]
"""

import hashlib
import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import editing, models
from benchmarks.harness import (
    gap_line,
    recipe_arguments,
    require_success,
    rlctl,
    run_recipe,
    workspace,
    write_rows,
)
from benchmarks.workloads import REWARD

ON_GPU = torch.cuda.is_available()
MODEL = models.qwen3() if ON_GPU else models.qwen3(64, layers=3, heads=2, vocabulary=256) | {"head_dim": 32}
PROMPTS, LENGTH, VOCABULARY = (32, 1024, 1024) if ON_GPU else (1, 32, 64)
RECIPE = f"""
    model.path = "model"
    data = {{ train = "rows.jsonl", max_prompt_tokens = {LENGTH} }}
    rollout.prompts_per_step = {PROMPTS}
    rollout.samples_per_prompt = {8 if ON_GPU else 2}
    rollout.max_response_tokens = {LENGTH}
    rollout.true_on_policy = true
    reward = [{{ type = "python", path = "reward.py" }}]
    train = {{ steps = 3, lr = 1e-7 }}
    checkpoint.save = "weights"
    resources.accelerator = "{"gpu" if ON_GPU else "cpu"}"
"""


def run(folder: Path, overrides: list[str]) -> tuple[list[dict[str, Any]], str]:
    """Return a run's steps after the first, which compiles kernels, and a hash of its final weights."""
    outcome = run_recipe(recipe_arguments(folder, RECIPE, overrides))
    require_success(outcome.run["id"])
    (weights,) = Path(outcome.run["dir"]).glob("checkpoints/*/weights-0.safetensors")
    with weights.open("rb") as file:
        return outcome.steps[1:], hashlib.file_digest(file, "sha256").hexdigest()


def main() -> None:
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU, so the model is tiny")
    with workspace() as folder:
        rlctl("daemon", "start")
        editing.write_model(MODEL, folder / "model", LENGTH, VOCABULARY)
        torch.cuda.empty_cache()
        texts = editing.prompts(3 * PROMPTS, LENGTH, VOCABULARY).tolist()
        write_rows(
            folder / "rows.jsonl", ({"prompt": " ".join(f"w{token}" for token in text)} for text in texts)
        )
        (folder / "reward.py").write_text(REWARD)
        runs = {
            method: run(folder, [*sys.argv[1:], f"rollout.speculation={method}"])
            for method in ("none", "auto")
        }
    seconds = {}
    for method, (steps, weights) in runs.items():
        names = ("time/sample", "time/step", "response_tokens/mean", "speculation/acceptance", "grad_norm")
        line = {name: round(median(step.get(name, 0) for step in steps), 3) for name in names}
        print(f"{method}: {json.dumps(line)}; weights {weights[:16]}; {gap_line(steps)}")
        seconds[method] = line["time/sample"]
    is_same = runs["none"][1] == runs["auto"][1]
    print(f"sampling is {seconds['none'] / seconds['auto']:.2f} times as fast; same final weights: {is_same}")
    sys.exit(0 if is_same else 1)


if __name__ == "__main__":
    main()
