"""What each demo gains on held-out prompts, against its noise over seeds, and how long it takes.

The gain is counted from the end of any SFT warm-up. Self-play has no held-out prompts, so its tasks are
counted.

python -m benchmarks.demos [DEMO ...] [SEED ...] [KEY=VALUE ...]
"""

import json
import re
import sys
import time
from statistics import fmean, stdev
from typing import Any

from benchmarks.harness import require_success, rlctl, workspace


def measure(demo: str, overrides: list[str]) -> dict[str, tuple[float, float]]:
    """Run a demo, and return each held-out metric before and after."""
    start = time.monotonic()
    require_success(run := rlctl("submit", demo, *(f"--set={item}" for item in overrides)).strip())
    seconds, steps = time.monotonic() - start, json.loads(rlctl("metrics", run, "--json"))
    print(rlctl("logs", run), file=sys.stderr)
    warmup = json.loads(rlctl("show", run, "--json"))["recipe"]["priming"]
    tasks = [json.loads(line) for line in rlctl("tasks", run, "--json").splitlines()]
    rlctl("rm", run)
    first = next(step for step in steps if step["step"] >= warmup["steps"] * bool(warmup["data"]))
    names = [name for name in ("eval/reward", "eval/divergence", "eval/tools/calls") if name in first]
    metrics = {name: (first[name], steps[-1][name]) for name in names}
    changes = [f"{name} {before:.2f} to {after:.2f}" for name, (before, after) in metrics.items()]
    changes += [f"before the warm-up {steps[0]['eval/reward']:.2f}"] if names and warmup["data"] else []
    changes += [self_play(tasks, steps[warmup["steps"] :])] if tasks else []
    print(
        f"{demo} {overrides[-1]}: {steps[-1]['step']} steps in {seconds:.0f} s; {'; '.join(changes)}",
        flush=True,
    )
    return metrics


def self_play(tasks: list[dict[str, Any]], steps: list[dict[str, Any]]) -> str:
    def mean(name: str, some: list[dict[str, Any]]) -> float:
        return fmean(
            value for step in some for key, value in step.items() if re.match(f"selfplay/.*/{name}$", key)
        )

    rates, half = [task["solve_rate"] for task in tasks if task["step"]], len(steps) // 2
    early, late = mean("solved", steps[:half]), mean("solved", steps[half:])
    kept = f"{len(rates)} tasks kept, {sum(0 < rate < 1 for rate in rates)} of them sometimes solved"
    return f"valid {mean('valid', steps):.2f}; {kept}; solved {early:.2f}, then {late:.2f}"


def main() -> None:
    overrides = [word for word in sys.argv[1:] if "=" in word]
    seeds = [word for word in sys.argv[1:] if word.isdecimal()] or ["1", "2", "3"]
    demos = [word for word in sys.argv[1:] if word not in overrides + seeds]
    with workspace():
        for demo in demos or [
            "rft-demo",
            "distill-demo",
            "sdpo-demo",
            "tools-demo",
            "agent-demo",
            "selfplay-demo",
        ]:
            runs = [measure(demo, [*overrides, f"seed={seed}"]) for seed in seeds]
            for name in runs[0] if len(runs) > 1 else ():
                gains = [run[name][1] - run[name][0] for run in runs]
                print(
                    f"{demo} {name}: changes by {fmean(gains):+.2f}, with a deviation of {stdev(gains):.2f}"
                )


if __name__ == "__main__":
    main()
