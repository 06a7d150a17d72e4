"""How long one decision takes, for 10,000 queued runs on 1,000 nodes: `python -m benchmarks.scheduler`."""

import dataclasses
import json
import random
import time
from statistics import median

from rlctl.daemon.scheduling.scheduler import Job, Machine, schedule
from rlctl.system.resources import Demand, Slots


def queue(rng: random.Random, prefix: str, priority: int, *, small: bool) -> list[Job]:
    jobs = []
    for index in range(10_000):
        devices, nodes = (1, 1) if small else (rng.choice([1, 1, 2, 4, 8]), rng.choice([1, 1, 1, 2, 4, 16]))
        cores = devices * rng.randint(1, 12)
        each = rng.choices([Slots(cores, devices), Slots(cores, 0, devices), Slots(cores)], [7, 2, 1])[0]
        owner, rank = f"owner{rng.randrange(50)}", priority + rng.randint(0, 2)
        jobs.append(Job(f"{prefix}{index}", Demand(each, nodes, devices), rank, index, owner))
    return jobs


def main() -> None:
    rng, kinds = random.Random(1), [Slots(96, 8)] * 7 + [Slots(96, 0, 8)] * 2 + [Slots(64)]
    machines = [Machine(f"node{index}", kinds[index % 10], avoided=index % 97 == 0) for index in range(1000)]
    caps = {f"owner{index}": 256 for index in range(10)}
    earlier_jobs = queue(rng, "running", 0, small=True)
    placed = schedule(earlier_jobs, machines, caps).start
    running = [
        dataclasses.replace(job, nodes=placed[job.id], queued_at=-1)
        for job in earlier_jobs
        if job.id in placed
    ]
    cases = {
        "empty cluster, mixed sizes": queue(rng, "q", 0, small=False),
        "empty cluster, one device each": queue(rng, "q", 0, small=True),
        "full cluster, lower priorities": running + queue(rng, "q", -5, small=False),
        "full cluster, higher priorities, mixed sizes": running + queue(rng, "q", 5, small=False),
        "full cluster, higher priorities, one device each": running + queue(rng, "q", 5, small=True),
    }
    for name, jobs in cases.items():
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            decision = schedule(jobs, machines, caps)
            seconds.append(time.perf_counter() - start)
        counts = {
            "running": len(jobs) - 10_000,
            "started": len(decision.start),
            "preempted": len(decision.preempt),
        }
        print(json.dumps({"case": name, "seconds": round(median(seconds), 3), **counts}))


if __name__ == "__main__":
    main()
