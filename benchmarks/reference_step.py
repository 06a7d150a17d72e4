"""The time of a GRPO step on one GPU, against the floor that the same GPU allows.

python -m benchmarks.reference_step [reference] [inexact] [log-normal] [long] [KEY=VALUE ...]
"""

import sys
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from benchmarks.harness import gap_line, submit, workspace
from benchmarks.workloads import WORKLOADS, Workload


def seconds(work: Callable[[], object]) -> float:
    """The best of many short runs: the floor is what the card can do, before it slows down from heat."""
    times = []
    for _ in range(20):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return min(times)


def measure_card() -> tuple[float, float]:
    """Bytes per second of a large copy, read and written, and FLOP/s of a large bfloat16 matmul."""
    source = torch.randn(2**30, device="cuda")
    target = torch.empty_like(source)
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    return 2 * source.nbytes / seconds(lambda: target.copy_(source)), 2 * 8192**3 / seconds(
        lambda: left @ right
    )


def report(
    workload: Workload, parameters: int, card: tuple[float, float], steps: list[dict[str, Any]]
) -> float:
    """Print a run's timings, and return the time of its step."""
    for step, lengths in zip(steps, workload.lengths(), strict=True):
        assert step["logprob_gap/tokens"] == lengths.sum(), "the floor counts other completions"
        read, arithmetic = workload.floor_work(step["step"], parameters)
        step |= {"floor/sample": read / card[0], "floor/train": arithmetic / card[1]}
        step["floor/step"] = step["floor/sample"] + step["floor/train"]
        step["time/rest"] = step["time/step"] - step["time/sample"] - step["time/train"]
    timed = steps[1:4] or steps

    def middle(name: str) -> float:
        return median(step[name] for step in timed)

    print(
        f"  each step: {', '.join(format(step['time/step'], '.2f') for step in steps)} s; the first compiles"
    )
    for part in ("sample", "train", "step"):
        spent, floor = middle(f"time/{part}"), middle(f"floor/{part}")
        print(f"  {part:<7}{spent:6.2f} s  floor {floor:5.2f} s  {spent / floor:.2f}x")
    print(
        f"  rest   {middle('time/rest'):6.2f} s  {middle('time/rest') / middle('time/step'):.1%} of the step"
    )
    for step in (step for step in steps if "time/checkpoint" in step):
        print(f"  the checkpoint of step {step['step']} holds up the run for {step['time/checkpoint']:.2f} s")
    print(f"  peak memory: {max(step['memory/peak_gib'] for step in steps):.1f} GiB")
    print(f"  {gap_line(steps)}", flush=True)
    return middle("time/step")


def main() -> None:
    overrides = [word for word in sys.argv[1:] if "=" in word]
    names = [word for word in sys.argv[1:] if "=" not in word] or list(WORKLOADS)
    if not torch.cuda.is_available() or set(names) - set(WORKLOADS):
        sys.exit(f"This benchmark needs an NVIDIA GPU. Its workloads are {', '.join(WORKLOADS)}.")
    bandwidth, rate = card = measure_card()
    print(
        f"{torch.cuda.get_device_name()}: copy {bandwidth / 1e12:.2f} TB/s, matmul {rate / 1e12:.0f} TFLOP/s"
    )
    times = {}
    with workspace() as root:
        for name in names:
            (folder := root / name).mkdir()
            recipe, parameters = WORKLOADS[name].make(folder)
            torch.cuda.empty_cache()
            steps = submit(folder, recipe, overrides)
            print(name)
            times[name] = report(WORKLOADS[name], parameters, card, steps)
    if {"reference", "inexact"} <= set(times):
        print(f"exact against inexact: {times['reference'] / times['inexact'] - 1:+.1%}")


if __name__ == "__main__":
    main()
