"""Times the UI in a pseudo-terminal of 160 by 48, with 1,000 runs and a live one of 100,000 steps.

    python -m benchmarks.terminal [--events 1000000]

Times run from a key, or a line in the journal, to the first and to the last byte of the drawing that follows.
"""

import argparse
import fcntl
import json
import math
import os
import pty
import random
import select
import struct
import subprocess
import sys
import termios
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks.chaos import workloads
from benchmarks.harness import rlctl, workspace
from benchmarks.stage import Driver, Stage
from rlctl.client.connection import Client
from rlctl.rpc import protocol
from rlctl.run import events
from rlctl.run.plan import Plan
from rlctl.system.paths import Home

RUNS, STEPS, LIVE = 1000, 100_000, "b0000000"
NAMES = (
    *("entropy", "response_tokens/mean", "grad_norm", "kl", "loss", "truncated_fraction"),
    *("zero_variance_fraction", "logprob_gap/max", "time/step", "time/sample", "time/train"),
)
RIGHT, LEFT, UP, DOWN, PAGE_DOWN, ESCAPE = "\x1b[C", "\x1b[D", "\x1b[A", "\x1b[B", "\x1b[6~", "\x1b[27u"
_QUIET_SECONDS = 0.7


def metrics(first: int, last: int) -> Iterator[events.Metrics]:
    for step in range(first, last + 1):
        values = {name: math.sin(step / 9000 + len(name)) + 2 + random.gauss(0, 0.2) for name in NAMES}
        yield events.Metrics(step, values | {"reward/mean": step / STEPS + random.gauss(0, 0.1)})


def completions(step: int) -> events.Samples:
    """Make 256 completions of 1,000 words, except that the second has 16,000."""
    fixed = {"eval": False, "prompt": "A question", "rewards": {}, "finish": "stop", "error": None}
    fixed |= {"step": step, "reward": 1.0, "advantage": 0.0, "segments": [], "arrays": {}}
    lengths = [16_000 if index == 1 else 1000 for index in range(256)]
    return events.Samples(
        step,
        [
            events.Sample(row=n // 8, group=n // 8, response=f"w{n} " * words, response_tokens=words, **fixed)
            for n, words in enumerate(lengths)
        ],
    )


class Terminal:
    def __init__(self) -> None:
        self._pty, child_pty = pty.openpty()
        fcntl.ioctl(child_pty, termios.TIOCSWINSZ, struct.pack("HHHH", 48, 160, 0, 0))
        command, colors = [Path(sys.executable).with_name("rlctl"), "tui"], {"COLORTERM": "truecolor"}
        start, shown = time.perf_counter(), b""
        self._child = subprocess.Popen(
            command, stdin=child_pty, stdout=child_pty, stderr=child_pty, env=os.environ | colors
        )
        os.close(child_pty)
        while b"run-999" not in shown:
            shown += os.read(self._pty, 2**16)
        self.first_screen_seconds = time.perf_counter() - start
        self.process = psutil.Process(self._child.pid)
        self.drain(2)

    def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while select.select([self._pty], [], [], max(0, deadline - time.monotonic()))[0]:
            os.read(self._pty, 2**16)
            if time.monotonic() > deadline:
                return

    def time_redraw(self, cause: str | Callable[[], None]) -> tuple[float, float]:
        """Send keys or cause an event, and return the milliseconds to the first and last byte drawn."""
        start, drawn = time.perf_counter(), list[float]()
        if isinstance(cause, str):
            os.write(self._pty, cause.encode())
        else:
            cause()
        while select.select([self._pty], [], [], _QUIET_SECONDS if drawn else 10)[0]:
            os.read(self._pty, 2**16)
            drawn.append(1000 * (time.perf_counter() - start))
        assert drawn, f"nothing was drawn after {cause!r}"
        return drawn[0], drawn[-1]

    def idle_percent(self, seconds: float = 15) -> float:
        self.process.cpu_percent()
        self.drain(seconds)
        return self.process.cpu_percent()

    def close(self) -> None:
        os.write(self._pty, b"q")
        self._child.wait(10)


def latencies(terminal: Terminal, driver: Driver) -> dict[str, object]:
    report: dict[str, object] = {}

    def measure(title: str, *causes: str | Callable[[], None]) -> None:
        begun, done = zip(*map(terminal.time_redraw, causes), strict=True)
        report[title] = (
            f"begun within {max(begun):.0f} ms; done in {median(done):.0f}, at most {max(done):.0f}"
        )

    report["idle in the list, % of a core"] = terminal.idle_percent()
    measure("list: move", DOWN, DOWN, UP, UP)
    measure("list: page, sort", PAGE_DOWN, PAGE_DOWN, *"ssssss")
    measure("open the long run, first time", "\r")
    measure("back to the list", ESCAPE)
    measure("open the long run", "\r")
    report["idle in the charts, % of a core"] = terminal.idle_percent()
    measure("charts: cursor", LEFT, LEFT, LEFT, RIGHT, RIGHT, RIGHT)
    measure("charts: zoom, smooth, log", *"++++----ssssll")
    measure(
        "event: a step, in the charts",
        *(partial(driver.write, event) for event in metrics(STEPS + 1, STEPS + 9)),
    )
    measure("open the samples", "2")
    measure("samples: move, also to 16,000 words", DOWN, DOWN, UP, UP)
    measure("open the log", "3")
    lines = (events.Log("driver", "info", f"line {number}") for number in range(9))
    measure("event: a line, in the log", *(partial(driver.write, event) for event in lines))
    measure("change tabs", *"4512345")
    return report


def memory(terminal: Terminal, driver: Driver, count: int) -> list[int]:
    """Return the UI's resident megabytes after each tenth of the events, as it follows the charts or log."""
    sizes, step = [], STEPS + 9
    with Client(Home.current()) as client:
        for tenth in range(10):
            terminal.time_redraw("13"[tenth % 2])
            first = step + 1
            step += count // 100
            for event in metrics(first, step):
                for number in range(9):
                    driver.write(events.Log("reward", "output", f"step {event.step}, line {number}"))
                driver.write(event)
            while client.ask(protocol.ListRuns(0))[0].step < step:
                terminal.drain(0.5)
            sizes.append(round(terminal.process.memory_info().rss / 1e6))
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    options = parser.parse_args()
    with workspace() as scratch:
        recipe = workloads.make("grpo", scratch / "workload", steps=80, workers=1).recipe
        (scratch / "plan.json").write_text(rlctl("check", str(recipe), "--json"))
        stage = Stage(Home.current(), Plan.read(scratch / "plan.json"))
        with stage.store.db.atomic():
            for index in range(RUNS):
                id = f"a{index:07x}"
                stage.queue(id, name=f"run-{index}", steps=30)
                stage.attempt(id, metrics(1, 30))
            stage.queue(LIVE, name="long", steps=3 * STEPS)
            logs = (events.Log("driver", "info", f"step {step} is done") for step in range(STEPS))
            driver = stage.leave_running(
                LIVE, [events.Started([]), *metrics(1, STEPS), *logs, completions(STEPS)]
            )
        stage.store.db.close()
        rlctl("daemon", "start")
        try:
            starts = []
            for _ in range(4):
                terminal = Terminal()
                terminal.close()
                starts.append(terminal.first_screen_seconds)
            terminal = Terminal()
            report = {"first screen, s": round(median([*starts, terminal.first_screen_seconds]), 2)}
            print(json.dumps(report | latencies(terminal, driver), indent=2), flush=True)
            if options.events:
                sizes = memory(terminal, driver, options.events)
                print(json.dumps({"MB after each tenth of the events": sizes}))
            terminal.close()
        finally:
            driver.end()


if __name__ == "__main__":
    main()
