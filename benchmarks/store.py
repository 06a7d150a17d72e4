"""The daemon with 10,000 runs and 10 million metric points: `python -m benchmarks.store`.

The database is filled through the code that ingests journals. Then a real daemon is asked for lists and
charts, and ingests a journal that this process writes as a driver would, while a subscriber reads nothing.
"""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import zmq

from benchmarks.chaos import workloads
from benchmarks.harness import rlctl, workspace
from benchmarks.stage import Driver, Stage
from rlctl.client.connection import Client
from rlctl.rpc import protocol
from rlctl.run import events
from rlctl.run.plan import Plan
from rlctl.system.paths import Home

NAMES = ["reward/mean", "time/step", *(f"metric/number_{index}" for index in range(38))]
LIVE = "b0000000"
RUNS, STEPS, LONG_STEPS, LIVE_STEPS = 10_000, 25, 10_000, 25_000


def steps(count: int) -> Iterator[events.Metrics]:
    return (events.Metrics(step, {name: random.random() for name in NAMES}) for step in range(1, count + 1))


def fill(stage: Stage) -> int:
    """Returns the number of points. The first run is a long one."""
    with stage.store.db.atomic():
        for index in range(RUNS):
            stage.queue(id := f"a{index:07x}")
            stage.attempt(id, steps(STEPS if index else LONG_STEPS))
    return int(stage.store.scalar("select count(*) from metrics"))


def milliseconds(action: Callable[[], object], repeats: int = 21) -> float:
    spent = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        spent.append(time.perf_counter() - start)
    return round(1000 * median(spent), 1)


def command(*arguments: str) -> float:
    return milliseconds(lambda: subprocess.run(arguments, capture_output=True, check=True))


def ingest(home: Home, client: Client, driver: Driver) -> dict[str, float]:
    stalled = zmq.Context.instance().socket(zmq.SUB)
    stalled.rcvhwm = 1
    stalled.connect(home.endpoint("events"))
    stalled.subscribe(b"")
    daemon, prepared = psutil.Process(client.ask(protocol.GetStatus()).pid), list(steps(LIVE_STEPS))
    start, slowest = time.perf_counter(), 0.0
    for event in prepared:
        driver.write(event)
    while True:
        asked = time.perf_counter()
        step = client.ask(protocol.GetRun(LIVE)).step
        slowest = max(slowest, time.perf_counter() - asked)
        if step == LIVE_STEPS:
            break
        time.sleep(0.25)
    seconds, status = time.perf_counter() - start, Path(f"/proc/{daemon.pid}/status").read_text()
    stalled.close(linger=0)
    return {
        "points_per_s": round(LIVE_STEPS * len(NAMES) / seconds),
        "daemon_peak_mb": round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6),
        "slowest_answer_meanwhile_ms": round(1000 * slowest),
    }


def main() -> None:
    with workspace() as scratch:
        home, program = Home.current(), str(Path(sys.executable).with_name("rlctl"))
        recipe = workloads.make("grpo", scratch / "workload", steps=80, workers=1).recipe
        (scratch / "plan.json").write_text(rlctl("check", str(recipe), "--json"))
        stage = Stage(home, Plan.read(scratch / "plan.json"))
        report: dict[str, object] = {"runs": RUNS, "points": fill(stage)}
        stage.queue(LIVE)
        driver = stage.leave_running(LIVE, [events.Started([])])
        stage.store.db.close()
        report["database_mb"] = round(home.database.stat().st_size / 1e6)
        rlctl("daemon", "start")
        report["bare_python_ms"] = bare = command(sys.executable, "-c", "pass")
        for options in ([], ["--all"], ["--json"]):
            spent = command(program, "ls", *options)
            report[" ".join(["ls", *options])] = {"ms": spent, "times_bare_python": round(spent / bare, 1)}
        with Client(home) as client:
            for title, request in {
                f"nine_charts_of_{STEPS}_steps_ms": protocol.GetCurves(["a0001388"], NAMES[:9], 200),
                f"nine_charts_of_{LONG_STEPS}_steps_ms": protocol.GetCurves(["a0000000"], NAMES[:9], 200),
                f"every_point_of_one_metric_of_{LONG_STEPS}_steps_ms": protocol.GetMetrics(
                    "a0000000", NAMES[:1]
                ),
                f"every_point_of_40_metrics_of_{LONG_STEPS}_steps_ms": protocol.GetMetrics("a0000000"),
            }.items():
                report[title] = milliseconds(partial(client.ask, request), 5)
            report |= ingest(home, client, driver)
        driver.end()
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
