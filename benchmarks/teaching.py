"""Step times of distillation and rejection sampling, and how distillation's memory grows.

On a GPU, Qwen3-1.7B's architecture teaches Qwen3-0.6B's. On a CPU, two tiny models with their vocabulary do.

python -m benchmarks.teaching [reverse_kl] [k1] [rft] [memory] [KEY=VALUE ...]
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.harness import gap_line, submit, workspace
from benchmarks.models import qwen3, write_model
from benchmarks.workloads import Workload

ON_GPU = torch.cuda.is_available()
STUDENT = (
    Workload()
    if ON_GPU
    else Workload(qwen3(hidden=64, layers=2, heads=2), prompts=4, samples=8, completion_tokens=32)
)
TAUGHT = 'teacher = [{ path = "teacher" }]\ncheckpoint.save = "off"\n'
DISTILL = TAUGHT + 'algorithm.type = "distill"\n'
RFT = f"""{TAUGHT}
    algorithm.type = "rft"
    algorithm.rounds = 1
    algorithm.prompts_per_round = {STUDENT.prompts}
    algorithm.keep_per_prompt = 4
    algorithm.outcome_threshold = 0
    algorithm.keep_truncated = true
    train.batch_size = {STUDENT.prompts}
"""


def run(root: Path, student: Workload, overrides: list[str]) -> list[dict[str, Any]]:
    folder = Path(tempfile.mkdtemp(dir=root))
    recipe = student.make(folder)
    wider = {key: 2 * student.model[key] for key in ("hidden_size", "intermediate_size")}
    write_model(student.model | wider, folder / "teacher")
    steps = submit(folder, recipe, overrides)
    shutil.rmtree(folder)
    return steps


def times(steps: list[dict[str, Any]]) -> str:
    return ", ".join(
        f"{part} {median(step.get(f'time/{part}', 0) for step in steps):.2f} s"
        for part in ("step", "sample", "score", "train")
    )


def peak(steps: list[dict[str, Any]]) -> float:
    return float(max(step["memory/peak_gib"] for step in steps))


def distillation(divergence: str, root: Path, overrides: list[str]) -> None:
    """The first step is left out, because it also compiles kernels."""
    settings = f'{DISTILL}algorithm.divergence = "{divergence}"'
    steps = run(root, replace(STUDENT, settings=settings), overrides)
    print(f"distill, {divergence}: {times(steps[1:])}; peak {peak(steps):.1f} GiB; {gap_line(steps)}")


def rejection_sampling(root: Path, overrides: list[str]) -> None:
    """The first step has the teacher's sampling, and also compiles kernels."""
    steps = run(root, replace(STUDENT, settings=RFT), overrides)
    print(f"rft, the round's first step: {times(steps[:1])}; {steps[0]['selection/examples']:.0f} selected")
    print(f"rft, each later one: {times(steps[1:])}; peak {peak(steps):.1f} GiB")


def memory(root: Path, overrides: list[str]) -> None:
    """Memory grows with tokens, for activations, and with the vocabulary, for weights. What grows with their
    product is the difference between the two vocabularies' growth with tokens."""
    base = replace(
        STUDENT, steps=1, spread=0, completion_tokens=STUDENT.completion_tokens // 4 if ON_GPU else 128
    )
    settings = f"{DISTILL}train.micro_batch_tokens = 65536\ntrain.gradient_checkpointing = true"
    base = replace(base, settings=settings)
    few, many = (2, 10) if ON_GPU else (1, 5)
    vocabularies, growth = (base.model["vocab_size"] // 4, base.model["vocab_size"]), []
    for vocabulary in vocabularies:
        model = base.model | {"vocab_size": vocabulary}
        runs = [run(root, replace(base, model=model, prompts=prompts), overrides) for prompts in (few, many)]
        for steps in runs:
            tokens = steps[0]["trained_tokens"]
            print(f"{tokens:6.0f} tokens in a micro-batch, vocabulary {vocabulary:6}: {peak(steps):.2f} GiB")
        growth.append(peak(runs[1]) - peak(runs[0]))
    logits = (many - few) * base.samples * base.completion_tokens * (vocabularies[1] - vocabularies[0])
    print(
        f"growth with tokens x vocabulary: {growth[1] - growth[0]:+.2f} GiB; "
        f"one float32 copy of those logits has {4 * logits / 2**30:.2f} GiB"
    )


def main() -> None:
    parts = {
        "reverse_kl": partial(distillation, "reverse_kl"),
        "k1": partial(distillation, "k1"),
        "rft": rejection_sampling,
        "memory": memory,
    }
    overrides = [word for word in sys.argv[1:] if "=" in word]
    names = [word for word in sys.argv[1:] if "=" not in word] or list(parts)
    if set(names) - set(parts):
        sys.exit(f"The parts of this benchmark are {', '.join(parts)}.")
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU, so the models are tiny")
    with workspace() as root:
        for name in names:
            parts[name](root, overrides)


if __name__ == "__main__":
    main()
