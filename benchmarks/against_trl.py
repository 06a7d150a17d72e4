"""rlctl beside TRL's GRPO: the time of a step, and on a CPU the learning curve.

    pip install --editable '.[trl]'
    python -m benchmarks.against_trl [--seeds 3] [--steps 15]

On a CPU, both train SmolLM2-135M-Instruct in float32, on the same prompts in the same order, with the same
reward and optimizer: 4 prompts a step, with 8 completions of at most 16 tokens each. They take turns, a seed
at a time.

On a GPU, both take the workload `dense-trl` of `benchmarks.reference_step` once, by default for 2 steps. It
has random weights, so it needs no download and has no learning curve. An empty CUDA_VISIBLE_DEVICES selects
the CPU.
"""

import argparse
import inspect
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median, variance

import torch
from huggingface_hub import snapshot_download

from benchmarks import trl_peer
from benchmarks.harness import gap_line, submit, workspace, write_rows
from benchmarks.reference_step import run_workloads
from benchmarks.workloads import WORKLOADS
from rlctl.engine.data.builtin import BUILTIN

MODEL, PROMPTS, SAMPLES, TOKENS, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 8, 16, 1e-5


def compute_score(data_source, solution_str, ground_truth, extra_info):
    return float(set(re.findall(r"\d+", solution_str)) == {ground_truth})


def rows(seed: int, steps: int) -> list[dict[str, str]]:
    return BUILTIN["builtin:reading"]()[seed * steps * PROMPTS :][: steps * PROMPTS]


def with_rlctl(folder: Path, model: str, seed: int, steps: int) -> list[dict[str, float]]:
    write_rows(folder / "rows.jsonl", rows(seed, steps))
    (folder / "reward.py").write_text("import re\n" + inspect.getsource(compute_score))
    recipe = f"""
        seed = {seed}
        model.path = "{model}"
        data = {{ train = "rows.jsonl", shuffle = false }}
        rollout.prompts_per_step = {PROMPTS}
        rollout.samples_per_prompt = {SAMPLES}
        rollout.max_response_tokens = {TOKENS}
        reward = [{{ type = "python", path = "reward.py" }}]
        train = {{ steps = {steps}, lr = {LR} }}
        checkpoint.save = "off"
        resources.accelerator = "cpu"
    """
    return submit(folder, recipe, [])


def with_trl(folder: Path, model: str, seed: int, steps: int) -> list[dict[str, float]]:
    """Train with TRL, without its defaults of bfloat16 and gradient checkpointing, which slow a CPU down."""

    def reward(completions, answer, **_):
        return [
            compute_score("", completion[0]["content"], truth, {})
            for completion, truth in zip(completions, answer, strict=True)
        ]

    chats = [row | {"prompt": [{"role": "user", "content": row["question"]}]} for row in rows(seed, steps)]
    logged = trl_peer.timed_steps(
        model,
        reward,
        chats,
        output_dir=str(folder / "trl"),
        seed=seed,
        max_steps=steps,
        per_device_train_batch_size=PROMPTS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=TOKENS,
        learning_rate=LR,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
    )
    return [{"time/step": step["time/step"], "reward/mean": step["reward"]} for step in logged]


def report(ours: list[list[dict[str, float]]], theirs: list[list[dict[str, float]]]) -> None:
    """Print the comparison. rlctl skips zero-variance groups, so steps that skipped none are also shown."""
    peer = median(step["time/step"] for run in theirs for step in run)
    print(f"TRL: a step takes {peer:.2f} s, at the median")
    every = [step for run in ours for step in run]
    unfiltered = [step for step in every if not step["zero_variance_fraction"]]
    for name, steps in (("steps", every), ("steps with no group left out", unfiltered)):
        if steps:
            seconds = median(step["time/step"] for step in steps)
            print(f"rlctl, {len(steps)} {name}: {seconds:.2f} s, {peer / seconds:.2f} times as fast")
    print(gap_line(every))
    means = []
    for name, runs in (("rlctl", ours), ("TRL", theirs)):
        curve = [fmean(step["reward/mean"] for step in seeds) for seeds in zip(*runs, strict=True)]
        means.append([fmean(step["reward/mean"] for step in run) for run in runs])
        print(f"{name:<6}reward by step: {' '.join(f'{value:.2f}' for value in curve)}")
        print(f"{'':<6}mean by seed:   {' '.join(f'{value:.2f}' for value in means[-1])}")
    if len(ours) > 1:
        noise = (sum(map(variance, means)) / len(ours)) ** 0.5
        print(
            f"difference of the means: {fmean(means[0]) - fmean(means[1]):+.3f}, standard error {noise:.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int)
    parser.add_argument(
        "--random-weights", action="store_true", help="on a CPU, try the GPU's workload, shrunk"
    )
    options = parser.parse_args()
    if torch.cuda.is_available() or options.random_weights:
        workload = WORKLOADS["dense-trl"] if torch.cuda.is_available() else WORKLOADS["dense-trl"].stand_in()
        sys.exit(run_workloads({"dense-trl": replace(workload, steps=options.steps or workload.steps)}, []))
    steps = options.steps or 15
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    ours, theirs = [], []
    for seed in range(options.seeds):
        with workspace() as folder:
            ours.append(with_rlctl(folder, model, seed, steps))
        with tempfile.TemporaryDirectory() as scratch, trl_peer.new_process() as fresh:
            theirs.append(fresh.submit(with_trl, Path(scratch), model, seed, steps).result())
    report(ours, theirs)


if __name__ == "__main__":
    main()
