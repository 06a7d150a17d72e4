"""What each demo gains on held-out prompts, against its noise over seeds, and how long it takes.

python -m benchmarks.demos [rft-demo] [distill-demo] [sdpo-demo] [SEED ...] [KEY=VALUE ...]
"""

import json
import sys
import time
from statistics import fmean, stdev

from benchmarks.harness import require_success, rlctl, workspace


def measure(demo: str, overrides: list[str]) -> dict[str, tuple[float, float]]:
    """Each held-out figure, before and after."""
    start = time.monotonic()
    require_success(run := rlctl("submit", demo, *(f"--set={item}" for item in overrides)).strip())
    seconds, steps = time.monotonic() - start, json.loads(rlctl("metrics", run, "--json"))
    print(rlctl("logs", run), file=sys.stderr)
    rlctl("rm", run)
    figures = {
        name: (steps[0][name], steps[-1][name])
        for name in ("eval/reward", "eval/divergence")
        if name in steps[0]
    }
    changes = "; ".join(f"{name} {before:.2f} to {after:.2f}" for name, (before, after) in figures.items())
    print(f"{demo} {overrides[-1]}: {steps[-1]['step']} steps in {seconds:.0f} s; {changes}", flush=True)
    return figures


def main() -> None:
    overrides = [word for word in sys.argv[1:] if "=" in word]
    seeds = [word for word in sys.argv[1:] if word.isdecimal()] or ["1", "2", "3"]
    demos = [word for word in sys.argv[1:] if word not in overrides + seeds]
    with workspace():
        for demo in demos or ["rft-demo", "distill-demo", "sdpo-demo"]:
            runs = [measure(demo, [*overrides, f"seed={seed}"]) for seed in seeds]
            for name in runs[0] if len(runs) > 1 else ():
                gains = [run[name][1] - run[name][0] for run in runs]
                print(
                    f"{demo} {name}: changes by {fmean(gains):+.2f}, with a deviation of {stdev(gains):.2f}"
                )


if __name__ == "__main__":
    main()
