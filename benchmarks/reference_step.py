"""The time of a GRPO step on one GPU, against the floor that the same GPU allows, and against TRL.

Each workload prints a line of JSON when it ends, and its log goes to stderr. Without a GPU, tiny workloads
stand in.

python -m benchmarks.reference_step [WORKLOAD ...] [KEY=VALUE ...] [--steps N] [--profile [TOKENS]]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import floor, models, trl_peer
from benchmarks.floor import Rates
from benchmarks.harness import largest_gap, recipe_arguments, rlctl, run_recipe, workspace
from benchmarks.kernel_times import top_kernels
from benchmarks.workloads import WORKLOADS, Workload, path_with_hooks
from rlctl.engine.profiling.step_timer import PHASES

Line = dict[str, Any]


def _timed(steps: list[Any]) -> list[Any]:
    """Leave out step 1, which compiles kernels, and step 5, which runs beside the reference's checkpoint."""
    return steps[1:4] or steps


def _middle(steps: list[Line], metric: str) -> float:
    return float(median(step[metric] for step in _timed(steps)))


def _timings(steps: list[Line]) -> Line:
    phases = {phase: _middle(steps, f"time/{phase}") for phase in PHASES}
    line = {
        "step_s": _middle(steps, "time/step"),
        "phases_s": {phase: seconds for phase, seconds in phases.items() if seconds >= 0.001},
        "each_step_s": [step["time/step"] for step in steps],
        "logprob_gap": largest_gap(steps),
        "peak_gib": max(step["memory/peak_gib"] for step in steps),
    }
    if checkpoints := [step["time/checkpoint"] for step in steps if "time/checkpoint" in step]:
        line["checkpoints_s"] = checkpoints
    return line | {name: _middle(steps, name) for name in ("moe/entropy", "moe/max_load") if name in steps[0]}


def against_floor(workload: Workload, rates: Rates, steps: list[Line]) -> Line:
    """Compare steps with their floor, unless they did other work than the floor counts."""
    sizes = floor.Sizes.of(models.meta_model(workload.model))
    prompt, floors = workload.prompt_tokens, []
    for step, lengths in zip(steps, workload.lengths(), strict=False):
        if step.get("logprob_gap/tokens") != lengths.sum():
            return {"error": f"step {step['step']} did not train on the {lengths.sum()} tokens of its floor"}
        if not float(step["grad_norm"]) > 0:  # as when the weights are the file's zeros
            return {"error": f"step {step['step']} has a gradient norm of {step['grad_norm']}"}
        if sizes.experts and "moe/entropy" not in step:
            return {"error": "the run reports no moe/entropy, which the floor needs"}
        read = floor.decoding_bytes(sizes, prompt, lengths, step.get("moe/entropy", 1.0))
        flops = floor.training_flops(sizes, prompt, lengths, frozen=workload.lora_rank > 0)
        sample, train = read / rates.bytes_per_s, flops / rates.flops_per_s
        floors.append({"sample": sample, "train": train, "step": sample + train})
    return {
        "floor_s": {part: _middle(floors, part) for part in floors[0]},
        "ratio": _middle(steps, "time/step") / _middle(floors, "step"),
    }


def _run(
    workload: Workload, rates: Rates, recipe: list[str], timeout: float | None
) -> tuple[Line, list[Path]]:
    """Run a workload, and return its results and its traces."""
    try:
        outcome = run_recipe(recipe, timeout)
    except subprocess.CalledProcessError as error:  # the remaining workloads still run
        return {"error": f"`rlctl {error.cmd[3]}` failed, and stderr has its message"}, []
    steps = outcome.steps[: workload.steps]
    line = _timings(steps) | against_floor(workload, rates, steps) if steps else {}
    line |= {
        "oom_retries": sum(attempt["cause"] == "out_of_memory" for attempt in outcome.run["attempts"][:-1]),
        "start_up_s": outcome.start_up_seconds,
        "wall_s": outcome.seconds,
    }
    if outcome.run["state"] != "succeeded":
        line["error"] = f"{outcome.run['state']} after {len(steps)} steps: {outcome.run['reason'][:500]}"
    return line, list(Path(outcome.run["dir"], "traces").glob("*.json.gz"))


def _beside_trl(process: Executor, workload: Workload, folder: Path, ours: Line) -> Line:
    start = time.monotonic()
    with process:
        try:
            steps = process.submit(trl_peer.run_workload, workload, folder).result()
        except Exception as error:  # the remaining workloads still run
            return {"error": repr(error)[:500]}
    line = {
        "step_s": _middle(steps, "time/step"),
        "each_step_s": [step["time/step"] for step in steps],
        "completion_tokens": _middle(steps, "completions/mean_length"),
        "peak_gib": steps[-1]["memory/peak_gib"],
        "wall_s": time.monotonic() - start,
    }
    return line | ({"speed_up": line["step_s"] / ours["step_s"]} if "step_s" in ours else {})


def _print(line: Line) -> None:
    rounded = json.loads(json.dumps(line), parse_float=lambda number: float(f"{float(number):.4g}"))
    print(json.dumps(rounded), flush=True)


def _parse() -> tuple[dict[str, Workload], list[str], float | None]:
    """Return the workloads, the recipe overrides and a run's timeout."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"overrides, and workloads among {', '.join(WORKLOADS)}")
    parser.add_argument("--steps", type=int, help="the number of steps of every workload")
    parser.add_argument("--timeout", type=float, help="the seconds after which a run is cancelled")
    parser.add_argument(
        "--profile",
        nargs="?",
        type=int,
        const=128,
        default=0,
        metavar="TOKENS",
        help="trace one more step, with completions of 128 or TOKENS tokens, and print its top kernels",
    )
    options = parser.parse_intermixed_args()
    workloads = {}
    for name in [word for word in options.words if "=" not in word] or WORKLOADS:
        if name not in WORKLOADS:
            parser.error(f"the workloads are {', '.join(WORKLOADS)}")
        workload = WORKLOADS[name] if torch.cuda.is_available() else WORKLOADS[name].stand_in()
        steps = options.steps or workload.steps
        workloads[name] = replace(workload, steps=steps, profiled_tokens=options.profile)
    return workloads, [word for word in options.words if "=" in word], options.timeout


def run_workloads(workloads: dict[str, Workload], overrides: list[str], timeout: float | None = None) -> int:
    """Run the workloads in turn, print their results, and return the exit status."""
    start, lines = time.monotonic(), []
    os.environ["PYTHONPATH"] = path_with_hooks()  # so that the daemon's first fork server suits the runs
    with workspace() as root, ExitStack() as stack:
        peers = {
            name: stack.enter_context(trl_peer.new_process())
            for name, workload in workloads.items()
            if workload.beside_trl
        }
        imports = [process.submit(trl_peer.import_trl) for process in peers.values()]
        # Everything is prepared at once, and before the first run, so that nothing runs beside a timed step.
        with ThreadPoolExecutor(len(workloads)) as pool:
            daemon = pool.submit(rlctl, "daemon", "start")
            rates = floor.measure_rates()
            torch.cuda.empty_cache()
            recipes = {}
            for name, workload in workloads.items():
                (root / name).mkdir()
                recipes[name] = recipe_arguments(root / name, workload.make(root / name), overrides)
                daemon.result()
                pool.submit(rlctl, "check", *recipes[name], check=False)  # `submit` finds the probes cached
        for imported in imports:
            imported.exception()
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU, with tiny workloads"
        _print({"device": device, **rates._asdict(), "preparation_s": time.monotonic() - start})
        for name, workload in workloads.items():
            line, traces = _run(workload, rates, recipes[name], timeout)
            lines.append({"workload": name} | line)
            _print(lines[-1])
            for trace in traces:
                print("\n".join(top_kernels(trace)), flush=True)
            if name in peers:
                theirs = _beside_trl(peers[name], workload, root / name, lines[-1])
                lines.append({"workload": name, "peer": "TRL"} | theirs)
                _print(lines[-1])
    return 1 if any("error" in line for line in lines) else 0


if __name__ == "__main__":
    sys.exit(run_workloads(*_parse()))
