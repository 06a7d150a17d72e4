"""How long a check, a submit and a recovery take, on a tiny model.

    python -m benchmarks.start_up [--repeats 5] [--python INTERPRETER] [--gpu]

Only the command line is used, so `--python` may be the interpreter of another release of rlctl.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import tiny_model, write_rows

RECIPE = """
model.path = "model"
data = { train = "rows.jsonl", chat_template = "none" }
rollout = { prompts_per_step = 4, samples_per_prompt = 4, max_response_tokens = 12 }
reward = [{ type = "python", path = "reward.py" }]
train = { steps = 1, lr = 1e-3 }
checkpoint.every_steps = 3
recovery = { retries = 100, backoff_seconds = 0 }
"""
# A call's time marks that the run has sampled again.
REWARD = """
import pathlib, time, zlib

def compute_score(solution_str, **_):
    pathlib.Path({mark!r}).write_text(str(time.time()))
    return zlib.crc32(solution_str.encode()) / 2**32
"""
_SETTLING_SECONDS = 10.0  # a person takes at least this long between `daemon start` and the next command


class Bench:
    def __init__(self, folder: Path, python: str, accelerator: str) -> None:
        self._python, self._folder = python, folder
        self._variables = os.environ | {"RLCTL_HOME": f"{folder}/home", "XDG_CACHE_HOME": f"{folder}/cache"}
        tiny_model(folder / "model")
        rows = ({"question": f"w{n % 50} w{n // 50}", "answer": "1"} for n in range(100))
        write_rows(folder / "rows.jsonl", rows)
        (folder / "reward.py").write_text(REWARD.format(mark=str(folder / "rewarded")))
        (folder / "recipe.toml").write_text(f'{RECIPE}resources.accelerator = "{accelerator}"\n')

    def rlctl(self, *arguments: str) -> str:
        command = [self._python, "-P", "-m", "rlctl", *arguments]
        done = subprocess.run(command, cwd=self._folder, env=self._variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def _json(self, *arguments: str) -> Any:
        return json.loads(self.rlctl(*arguments, "--json"))

    def check(self) -> float:
        start = time.time()
        self.rlctl("check", "recipe.toml")
        return time.time() - start

    def submit(self) -> float:
        """Time a run from the start of `submit` to the end of step 1."""
        start = time.time()
        run = self.rlctl("submit", "recipe.toml")
        self._await_reward_after(time.time())
        assert self._json("wait", run)["state"] == "succeeded"
        return self._step_ends(run)[0] - start

    def _await_reward_after(self, moment: float) -> None:
        """Asking the daemon instead would take the cores that the run is starting on."""
        while (self._folder / "rewarded").stat().st_mtime < moment:
            assert time.time() < moment + 90, self.rlctl("ls")
            time.sleep(0.1)

    def _step_ends(self, run: str) -> list[float]:
        lines = self._json("logs", run)
        return [line["time"] for line in lines if line["text"].startswith("step ") and " s: " in line["text"]]

    def kills(self, role: str, count: int) -> list[float]:
        """Return the time from each kill to the end of the next step."""
        run, kills = self.rlctl("submit", "recipe.toml", "--set=train.steps=100000"), []
        for _ in range(count + 1):
            self._await_reward_after(time.time() + 0.5)
            time.sleep(2)  # for a new checkpoint
            if len(kills) < count:
                pid = next(
                    worker["pid"] for worker in self._json("show", run)["workers"] if worker["role"] == role
                )
                os.kill(pid, signal.SIGKILL)
                kills.append(time.time())
        self.rlctl("cancel", run)
        ends, starts = self._step_ends(run), self._json("events", run)
        resumed = [event["time"] for event in starts if event["kind"] == "rewind"]
        backs = [min(at for at in resumed if at > kill) for kill in kills]
        return [min(at for at in ends if at > back) - kill for kill, back in zip(kills, backs, strict=True)]


def report(name: str, seconds: list[float]) -> None:
    print(
        f"{name}: median {median(seconds):.2f} s, of {' '.join(f'{value:.2f}' for value in seconds)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--gpu", action="store_true", help="train on a GPU, in place of the CPU")
    options = parser.parse_args()

    def repeat(measure: Callable[[], float]) -> list[float]:
        return [measure() for _ in range(options.repeats)]

    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        bench = Bench(Path(folder), options.python, "gpu" if options.gpu else "cpu")
        report("check, no daemon, empty cache", [bench.check()])
        report("check, no daemon", repeat(bench.check))
        try:
            bench.rlctl("daemon", "start")
            time.sleep(_SETTLING_SECONDS)
            report("check, daemon running", repeat(bench.check))
            report("submit to the end of step 1, the daemon's first run", [bench.submit()])
            report("submit to the end of step 1", repeat(bench.submit))
            for role in ("trainer", "driver"):
                report(f"killed {role} to the end of the next step", bench.kills(role, options.repeats))
        finally:
            bench.rlctl("daemon", "stop", "--all", "--grace-seconds=0")


if __name__ == "__main__":
    main()
