"""Which queued runs start now: first come, first served."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rlctl.machine import Slots


@dataclass(frozen=True)
class Decision:
    start: list[str] = field(default_factory=list)
    waiting: dict[str, str] = field(default_factory=dict)
    """Why each of the others waits."""


def schedule(queue: Mapping[str, Slots], capacity: Slots, free: Slots) -> Decision:
    """`queue` has each run's demand, oldest first. A run that could never fit holds up no other."""
    decision, first_waiting = Decision(), None
    for run, demand in queue.items():
        if shortage := capacity.shortage(demand):
            decision.waiting[run] = f"needs more than this daemon has ({shortage})"
        elif first_waiting:
            decision.waiting[run] = f"behind {first_waiting} in the queue"
        elif shortage := free.shortage(demand):
            decision.waiting[run], first_waiting = f"waiting for {shortage}", run
        else:
            decision.start.append(run)
            free -= demand
    return decision
