"""The daemon with 10,000 runs and 10 million metric points: `python -m benchmarks.store`.

The record is filled through the code that takes in journals. Then a real daemon is asked for lists and
charts, and takes in a journal that this process writes as a driver would, while a subscriber reads nothing.
"""

import json
import os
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

from benchmarks.chaos import make_workload
from benchmarks.harness import rlctl, workspace
from rlctl import events, journal, locks, protocol
from rlctl.client import Client
from rlctl.daemon.cluster import Cluster
from rlctl.daemon.ingest import Ingest
from rlctl.daemon.recovery import Sequel
from rlctl.daemon.store import Store, open_database
from rlctl.paths import Home, RunFolder
from rlctl.plan import Plan
from rlctl.settings import Settings

NAMES = ["reward/mean", "time/step", *(f"metric/number_{index}" for index in range(38))]
CHART = ["reward/mean", "eval/reward"]  # what the UI asks for
RUNS, STEPS, LONG_STEPS, LIVE_STEPS = 10_000, 25, 10_000, 25_000


def steps(count: int) -> Iterator[events.Metrics]:
    return (events.Metrics(step, {name: random.random() for name in NAMES}) for step in range(1, count + 1))


def fill(home: Home, plan: Plan) -> int:
    """Returns the number of points. The first run is a long one, and the last is left running."""
    store = Store(open_database(home.database))
    with store.db.atomic():
        for index in range(RUNS + 1):
            id = f"a{index:07x}"
            store.add_run(home.runs / id, plan, "owner")
            ingest = Ingest(store, id, store.begin_attempt(id, []))
            if index < RUNS:
                entries = (
                    journal.Entry(time.time(), event, 0) for event in steps(STEPS if index else LONG_STEPS)
                )
                while ingest.take(entries):
                    pass
                store.end_attempt(id, 1, Sequel(events.Ended("succeeded"), "succeeded", "", 0), time.time())
    points: int = store.one("select count(*) from metrics")
    store.db.close()
    return points


def milliseconds(action: Callable[[], object], repeats: int = 21) -> float:
    spent = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        spent.append(time.perf_counter() - start)
    return round(1000 * median(spent), 1)


def command(*arguments: str) -> float:
    return milliseconds(lambda: subprocess.run(arguments, capture_output=True, check=True))


def ingest(home: Home, client: Client, folder: RunFolder, written: journal.Journal) -> dict[str, float]:
    stalled = zmq.Context.instance().socket(zmq.SUB)
    stalled.rcvhwm = 1
    stalled.connect(home.endpoint("events"))
    stalled.subscribe(b"")
    daemon, prepared = psutil.Process(client.ask(protocol.GetStatus()).pid), list(steps(LIVE_STEPS))
    start, slowest = time.perf_counter(), 0.0
    for event in prepared:
        written.write(event)
    while True:
        asked = time.perf_counter()
        step = client.ask(protocol.GetRun(folder.root.name)).step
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
        (scratch / "plan.json").write_text(rlctl("check", str(make_workload(scratch)), "--json"))
        home.create()
        report: dict[str, object] = {"runs": RUNS, "points": fill(home, Plan.read(scratch / "plan.json"))}
        report["database_mb"] = round(home.database.stat().st_size / 1e6)

        live = RunFolder(home.runs / f"a{RUNS:07x}")
        live.attempt(1).mkdir(parents=True)
        lock, written = locks.try_lock(live.lock), journal.Journal(live.journal(1))
        written.write(events.Started([]))
        Cluster(home, Settings()).ensure()  # without a Ray, the daemon would end the attempt
        rlctl("daemon", "start")
        report["bare_python_ms"] = bare = command(sys.executable, "-c", "pass")
        for options in ([], ["--all"], ["--json"]):
            spent = command(program, "ls", *options)
            report[" ".join(["ls", *options])] = {"ms": spent, "times_bare_python": round(spent / bare, 1)}
        with Client(home) as client:
            for title, run, names in [
                (f"chart_of_{STEPS}_steps_ms", "a0001388", CHART),
                (f"chart_of_{LONG_STEPS}_steps_ms", "a0000000", CHART),
                (f"all_40_metrics_of_{LONG_STEPS}_steps_ms", "a0000000", None),
            ]:
                report[title] = milliseconds(partial(client.ask, protocol.GetMetrics(run, names)), 5)
            report |= ingest(home, client, live, written)
        assert lock
        os.close(lock)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
