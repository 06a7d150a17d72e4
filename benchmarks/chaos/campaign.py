"""Kills the processes of runs, and compares each run with an uninterrupted twin."""

import collections
import hashlib
import itertools
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.chaos import workloads
from benchmarks.chaos.kills import SURVIVED, Kill, Victim
from benchmarks.chaos.workloads import Workload
from benchmarks.harness import require_success, rlctl
from rlctl.client.connection import Client, connect
from rlctl.rpc import protocol
from rlctl.run import events
from rlctl.run.folder import RunFolder
from rlctl.system import processes

# Timings, and counts of the work that a cache saved.
_MEASURED = (
    "time/",
    "memory/",
    "tokens_per_s",
    "prefill_tokens",
    "eval/prefill_tokens",
    "selection/cached",
    "speculation/",
)


def kill_repeatedly(victim: Victim, workload: Workload, kinds: Iterator[str], most: int) -> list[Kill]:
    """Edit the run, and kill one process after another until the run ends or `most` kills have landed."""
    kills: list[Kill] = []
    if victim.await_training():
        rlctl("set", victim.id, *workload.edit)
    while len(kills) < most and victim.await_training():
        kind = next(kinds)
        for target in ("driver", kind) if kind == "start-up" and len(kills) + 1 < most else (kind,):
            if kill := victim.kill(target):
                kills.append(kill)
    require_success(victim.id)
    return kills


def result(client: Client, id: str) -> dict[str, Any]:
    """Return everything that a run and its twin must have in common."""
    run = client.ask(protocol.GetRun(id))
    final = RunFolder(Path(run.dir)).checkpoints / f"step-{run.steps:06}"
    return {
        "weights and optimizer": {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in final.glob("*.safetensors")
        },
        "metrics": [
            {name: repr(value) for name, value in step.items() if not name.startswith(_MEASURED)}
            for step in client.ask(protocol.GetMetrics(id))
        ],
        "samples": [
            client.ask(protocol.GetSamples(id, step, eval, tokens=True))
            for step in range(run.steps + 1)
            for eval in (False, True)
        ],
    }


def require_equal_to_twin(client: Client, id: str, workload: Workload, settings: Sequence[str]) -> None:
    """The twin has the same edit at the same step. No process of the twin is warm."""
    run = client.ask(protocol.GetRun(id))
    (edit,) = run.edits
    twin = rlctl("submit", str(workload.recipe), *settings, '--set=env.set.RLCTL_WARM="0"').strip()
    rlctl("set", twin, *workload.edit, f"--at={edit.step}")
    require_success(twin)
    expected, actual = result(client, twin), result(client, id)
    if differing := [part for part in expected if expected[part] != actual[part]]:
        raise AssertionError(f"run {id} differs from its unbroken twin {twin} in: {', '.join(differing)}")
    assert len(client.ask(protocol.GetRun(twin)).attempts) == 1
    assert expected["weights and optimizer"] and any(expected["samples"])
    for name in workload.exercised:
        assert any(float(step.get(name, 0)) > 0 for step in expected["metrics"]), f"{name} is never above 0"
    assert not processes.tagged(processes.ATTEMPT_TAG, run.dir), "processes are left"


def down_times(client: Client, id: str, kills: list[Kill]) -> Iterator[tuple[str, float]]:
    """For each kill that ends workers, its kind and the seconds until the run trained again.

    A kill is left out if the next kill came before that.
    """
    records = client.ask(protocol.GetEvents(run=id, kinds=["started"], limit=10_000)).records
    starts = [record.time for record in records if isinstance(record.event, events.Started)]
    for kill, following in itertools.zip_longest(kills, kills[1:]):
        back = next((at for at in starts if at > kill.at), None)
        if kill.kind not in SURVIVED and back and not (following and following.at < back):
            yield kill.kind, back - kill.at


def campaign(
    folder: Path,
    names: Sequence[str],
    kinds: Iterator[str],
    *,
    kills: int,
    steps: int,
    seed: int,
    overrides: Sequence[str] = (),
    most_workers: int = 2,
) -> dict[str, Any]:
    """In the current home, kill runs until each workload has had its share. Raises if a run differs."""
    rng, runs = random.Random(seed), collections.Counter[str]()
    landed: dict[str, list[Kill]] = {name: [] for name in names}
    down, causes = collections.defaultdict[str, list[float]](list), collections.Counter[str]()
    with connect() as client:
        for number, name in enumerate(names):
            while (left := (kills + number) // len(names) - len(landed[name])) > 0:
                runs[name] += 1
                workers = 1 + (runs[name] + seed) % most_workers
                workload = workloads.make(name, folder / f"{name}-{runs[name]}", steps, workers)
                settings = [f"--set={key}" for key in (f"seed={seed * 1000 + runs[name]}", *overrides)]
                victim = Victim(client, rlctl("submit", str(workload.recipe), *settings).strip(), rng)
                run_kills = kill_repeatedly(victim, workload, kinds, left)
                require_equal_to_twin(client, victim.id, workload, settings)
                print(f"{name} on {workers} workers: equal after {len(run_kills)} kills", file=sys.stderr)
                landed[name] += run_kills
                causes.update(
                    attempt.cause for attempt in client.ask(protocol.GetRun(victim.id)).attempts[:-1]
                )
                for kind, seconds in down_times(client, victim.id, run_kills):
                    down[kind].append(seconds)
    return {
        "runs": runs,
        "kills by workload": {name: len(run_kills) for name, run_kills in landed.items()},
        "kills": collections.Counter(kill.kind for run_kills in landed.values() for kill in run_kills),
        "causes": causes,
        "seconds down": {
            kind: {
                "median": round(median(times), 2),
                "mean": round(fmean(times), 2),
                "max": round(max(times), 2),
            }
            for kind, times in sorted(down.items())
        },
    }
