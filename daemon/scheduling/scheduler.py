"""Which queued runs start now, where, and which running ones make room. A pure function.

Runs are ordered by priority, then by when they were queued. Any run that fits starts, so small ones fill
gaps. A run that does not fit takes the place of runs that are behind it in that order, as soon as that would
let it start; they save a checkpoint and queue again. So a run only ever waits for runs that are ahead of it,
and no estimate of their length is needed.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rlctl.system.resources import Demand, Slots

Counts = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Job:
    id: str
    demand: Demand
    priority: int = 0
    queued_at: float = 0.0
    owner: str = ""
    nodes: Sequence[str] = ()
    """Where it runs; empty if it is queued."""
    leaving: bool = False
    """It has been told to stop."""
    backing_off: bool = False
    """Room is kept for it, but it does not start yet."""


@dataclass(frozen=True)
class Machine:
    name: str
    total: Slots
    drained: bool = False
    avoided: bool = False
    """Only for runs that the other nodes could never hold."""


@dataclass(frozen=True)
class Decision:
    start: dict[str, list[str]] = field(default_factory=dict)
    """The nodes of each."""
    preempt: dict[str, str] = field(default_factory=dict)
    """Why each is to leave."""
    waiting: dict[str, str] = field(default_factory=dict)
    """Why each of the other queued runs waits."""


def schedule(jobs: Sequence[Job], machines: Sequence[Machine], caps: Mapping[str, int]) -> Decision:
    """`jobs` are the queued and the running. `caps` has the most devices that each owner may hold."""
    order = sorted(jobs, key=lambda job: (-job.priority, job.queued_at))
    board = _Board(order, machines)
    held: Counter[str] = Counter()
    for job in order:
        held[job.owner] += job.demand.devices * bool(job.nodes)
    at_cap: set[str] = set()
    for place, job in enumerate(order):
        if job.nodes:
            board.secure(place)
            continue
        cap, devices = caps.get(job.owner), job.demand.devices
        if cap is not None and devices > cap:
            reason = f"it needs {devices} devices, and {job.owner} may hold {cap}"
        elif not (reason := board.never(job.demand)):
            if cap is not None and (job.owner in at_cap or held[job.owner] + devices > cap):
                at_cap.add(job.owner)  # or the owner's small runs could keep a large one out for ever
                reason = f"waiting for {job.owner}'s other runs: the cap is {cap} devices"
            else:
                reason, has_room = board.admit(job)
                held[job.owner] += devices * has_room
        if reason:
            board.decision.waiting[job.id] = reason
    return board.decision


class _Board:
    """What is free on each node, as the runs are gone through in order. Arrays are [kind, node]."""

    def __init__(self, order: Sequence[Job], machines: Sequence[Machine]) -> None:
        self.decision, self._order = Decision(), order
        usable = [machine for machine in machines if not machine.drained]
        self._names = [machine.name for machine in usable]
        self._total = np.array([machine.total.counts for machine in usable], np.int64).reshape(-1, 3).T.copy()
        self._healthy = np.array([not machine.avoided for machine in usable], bool)
        self._now = self._total.copy()
        """Free at this moment."""
        self._soon = self._total.copy()
        """Free once those who are leaving have left, and those for whom room is kept have started."""
        self._reach = self._total.copy()
        """The same, if every run behind the present one left too."""
        self._tenants: list[list[int]] = [[] for _ in usable]
        """The places in the order of the runs that could still be asked to leave."""
        self._last = np.full(len(usable), -1)
        self._homes: dict[int, list[int]] = {}
        self._suitable: dict[Demand, Mask | str] = {}

        numbers = {name: number for number, name in enumerate(self._names)}
        drained = {machine.name for machine in machines if machine.drained}
        taken = [[0] * len(usable) for _ in range(6)]
        for place, job in enumerate(order):
            homes = [numbers[name] for name in job.nodes if name in numbers]
            if not job.leaving and (closed := drained.intersection(job.nodes)):
                self.decision.preempt[job.id] = f"node {min(closed)} is being drained"
            staying = job.nodes and not job.leaving and job.id not in self.decision.preempt
            for node in homes:
                for kind, count in enumerate(job.demand.each.counts):
                    taken[kind][node] += count
                    taken[kind + 3][node] += count * bool(staying)
                if staying:
                    self._tenants[node].append(place)
                    self._last[node] = place
            if staying:
                self._homes[place] = homes
        self._now -= np.array(taken[:3], np.int64)
        self._soon -= np.array(taken[3:], np.int64)

    def secure(self, place: int) -> None:
        """A running job is ahead of all that are still to come."""
        for node in self._release(place):
            self._reach[:, node] -= self._order[place].demand.each.counts

    def _release(self, place: int) -> list[int]:
        homes = self._homes.pop(place, [])
        for node in homes:
            self._tenants[node].remove(place)
            self._last[node] = self._tenants[node][-1] if self._tenants[node] else -1
        return homes

    def never(self, demand: Demand) -> str:
        """Why the nodes could not hold this even if they were empty; nothing if they could."""
        if demand not in self._suitable:
            able = _fits(self._total, demand)
            healthy, count = able & self._healthy, np.count_nonzero(able)
            if count < demand.nodes:
                shortage = demand.shortage(self._total.max(1, initial=0).tolist(), int(count))
                self._suitable[demand] = f"waiting for nodes to join ({shortage})"
            else:
                self._suitable[demand] = healthy if np.count_nonzero(healthy) >= demand.nodes else able
        suitable = self._suitable[demand]
        return suitable if isinstance(suitable, str) else ""

    def admit(self, job: Job) -> tuple[str, bool]:
        """Why it waits, or nothing if it starts; and whether it has been given room."""
        demand, suitable = job.demand, self._suitable[job.demand]
        assert not isinstance(suitable, str)
        free = np.minimum(self._now, self._soon)
        fitting = np.flatnonzero(_fits(free, demand) & suitable)
        if len(fitting) >= demand.nodes:
            # The fullest nodes, which keeps whole ones for large runs; for a CPU run, those without devices.
            devices = free if demand.each.gpus or demand.each.npus else self._total
            spare = (devices[1] + devices[2]) * 2**20 + free[0]
            chosen = _smallest(fitting, spare, demand.nodes)
            self._take(chosen, demand, self._now, self._soon, self._reach)
            if job.backing_off:
                return "backing off", True
            self.decision.start[job.id] = [self._names[node] for node in chosen]
            return "", True

        reachable = np.flatnonzero(_fits(self._reach, demand) & suitable)
        if len(reachable) < demand.nodes or job.backing_off:
            most = free.max(1, initial=0, where=suitable).tolist()
            return f"waiting for {demand.shortage(most, len(fitting))}", False
        cost = np.where(_fits(self._soon, demand), -len(self._order), -self._last)
        chosen = _smallest(reachable, cost, demand.nodes)
        for node in chosen:
            self._evict(node, job)
        self._take(chosen, demand, self._soon, self._reach)
        return "waiting for other runs to save a checkpoint and leave", True

    def _take(self, nodes: list[int], demand: Demand, *arrays: Counts) -> None:
        for kind, count in enumerate(demand.each.counts):
            for array in arrays if count else ():
                for node in nodes:
                    array[kind, node] -= count

    def _evict(self, node: int, job: Job) -> None:
        """Of the runs behind `job` on a node, those nearest the front stay, as far as there is room."""
        room = Slots(*self._reach[:, node].tolist()) - job.demand.each
        for place in list(self._tenants[node]):
            tenant = self._order[place]
            if room.holds(tenant.demand.each):
                room -= tenant.demand.each
                continue
            self.decision.preempt[tenant.id] = f"it made room for {job.id}, which is ahead of it in the queue"
            for home in self._release(place):
                self._soon[:, home] += tenant.demand.each.counts


def _fits(free: Counts, demand: Demand) -> Mask:
    each = demand.each
    mask: Mask = (free[0] >= each.cpus) & (free[1] >= each.gpus) & (free[2] >= each.npus)
    return mask


def _smallest(nodes: NDArray[np.intp], cost: Counts, count: int) -> list[int]:
    if count == 1:
        return [int(nodes[cost[nodes].argmin()])]
    return sorted(nodes[np.argsort(cost[nodes], kind="stable")[:count]].tolist())
