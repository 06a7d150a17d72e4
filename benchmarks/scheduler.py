"""How long one decision takes, for 10,000 queued runs on 1,000 nodes: `python -m benchmarks.scheduler`."""

import dataclasses
import json
import random
import time
from statistics import median

from rlctl.daemon.scheduling.scheduler import Job, Machine, schedule
from rlctl.system.resources import Demand, Slots


def queue(chance: random.Random, prefix: str, priority: int, *, small: bool) -> list[Job]:
    jobs = []
    for index in range(10_000):
        devices, nodes = (
            (1, 1) if small else (chance.choice([1, 1, 2, 4, 8]), chance.choice([1, 1, 1, 2, 4, 16]))
        )
        cores = devices * chance.randint(1, 12)
        each = chance.choices([Slots(cores, devices), Slots(cores, 0, devices), Slots(cores)], [7, 2, 1])[0]
        owner, rank = f"owner{chance.randrange(50)}", priority + chance.randint(0, 2)
        jobs.append(Job(f"{prefix}{index}", Demand(each, nodes, devices), rank, index, owner))
    return jobs


def main() -> None:
    chance, kinds = random.Random(1), [Slots(96, 8)] * 7 + [Slots(96, 0, 8)] * 2 + [Slots(64)]
    machines = [Machine(f"node{index}", kinds[index % 10], avoided=index % 97 == 0) for index in range(1000)]
    caps = {f"owner{index}": 256 for index in range(10)}
    tenants = queue(chance, "running", 0, small=True)
    placed = schedule(tenants, machines, caps).start
    running = [
        dataclasses.replace(job, nodes=placed[job.id], queued_at=-1) for job in tenants if job.id in placed
    ]
    cases = {
        "empty cluster, mixed sizes": queue(chance, "q", 0, small=False),
        "empty cluster, one device each": queue(chance, "q", 0, small=True),
        "full cluster, lower priorities": running + queue(chance, "q", -5, small=False),
        "full cluster, higher priorities, mixed sizes": running + queue(chance, "q", 5, small=False),
        "full cluster, higher priorities, one device each": running + queue(chance, "q", 5, small=True),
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
