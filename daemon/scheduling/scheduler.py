"""Decides, as a pure function, which queued runs start, on which nodes, and which runs are preempted.

Runs are ordered by priority, then by when they were queued. Any run that fits starts, so small runs backfill
gaps. A run that does not fit preempts runs that are behind it in that order, as soon as that would let it
start; they save a checkpoint and are requeued. So a run only ever waits for runs that are ahead of it, and no
estimate of their length is needed.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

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
    """The nodes that the job runs on, or none if it is queued."""
    leaving: bool = False
    """Whether the job has been told to stop."""
    backing_off: bool = False
    """Whether the job waits for a retry. Its resources are reserved, but it does not start yet."""


@dataclass(frozen=True)
class Machine:
    name: str
    total: Slots
    drained: bool = False
    avoided: bool = False
    """Whether the node is used only for runs that the other nodes could never hold."""

    @property
    def state(self) -> Literal["ready", "avoided", "drained"]:
        if self.drained:
            return "drained"
        return "avoided" if self.avoided else "ready"


@dataclass(frozen=True)
class Decision:
    start: dict[str, list[str]] = field(default_factory=dict)
    """The jobs to start, each with its nodes."""
    preempt: dict[str, str] = field(default_factory=dict)
    """The jobs to preempt, each with the reason."""
    waiting: dict[str, str] = field(default_factory=dict)
    """The other queued jobs, each with the reason why it waits."""


def schedule(jobs: Sequence[Job], machines: Sequence[Machine], caps: Mapping[str, int]) -> Decision:
    """Schedule the queued and running jobs. `caps` has the most devices that each owner may hold."""
    order = sorted(jobs, key=lambda job: (-job.priority, job.queued_at))
    capacity = _Capacity(order, machines)
    held: Counter[str] = Counter()
    for job in order:
        if job.nodes:
            held[job.owner] += job.demand.devices
    at_cap: set[str] = set()
    for rank, job in enumerate(order):
        if job.nodes:
            capacity.protect(rank)
            continue
        cap = caps.get(job.owner)
        devices = job.demand.devices
        if cap is not None and devices > cap:
            reason = f"it needs {devices} devices, and {job.owner} may hold {cap}"
        elif infeasible := capacity.why_infeasible(job.demand):
            reason = infeasible
        elif cap is not None and (job.owner in at_cap or held[job.owner] + devices > cap):
            at_cap.add(job.owner)  # otherwise the owner's small runs could starve a large run
            reason = f"waiting for {job.owner}'s other runs: the cap is {cap} devices"
        else:
            reason, reserved = capacity.admit(job)
            if reserved:
                held[job.owner] += devices
        if reason:
            capacity.decision.waiting[job.id] = reason
    return capacity.decision


class _Capacity:
    """Tracks each node's free resources as the jobs are visited in order. Arrays are [kind, node]."""

    def __init__(self, order: Sequence[Job], machines: Sequence[Machine]) -> None:
        self.decision = Decision()
        self._order = order
        usable = [machine for machine in machines if not machine.drained]
        self._names = [machine.name for machine in usable]
        self._total = np.array([machine.total.counts for machine in usable], np.int64).reshape(-1, 3).T.copy()
        self._healthy = np.array([not machine.avoided for machine in usable], bool)
        self._free_now = self._total.copy()
        self._free_soon = self._total.copy()
        """What is free once the leaving jobs have left, and the jobs with a reservation have started."""
        self._obtainable = self._total.copy()
        """What would be free if, in addition, every job behind the current job were preempted."""
        self._victims: list[list[int]] = [[] for _ in usable]
        """For each node, the ranks in the queue of the running jobs that could still be preempted."""
        self._last_victim = np.full(len(usable), -1)
        self._nodes_of: dict[int, list[int]] = {}
        self._suitable: dict[Demand, Mask | str] = {}

        numbers = {name: number for number, name in enumerate(self._names)}
        drained = {machine.name for machine in machines if machine.drained}
        used_now = [[0] * len(usable) for _ in range(3)]  # lists, which are faster than arrays item by item
        used_soon = [[0] * len(usable) for _ in range(3)]
        for rank, job in enumerate(order):
            nodes = [numbers[name] for name in job.nodes if name in numbers]
            if not job.leaving and (draining := drained.intersection(job.nodes)):
                self.decision.preempt[job.id] = f"node {min(draining)} is being drained"
            staying = job.nodes and not job.leaving and job.id not in self.decision.preempt
            for node in nodes:
                for kind, count in enumerate(job.demand.each.counts):
                    used_now[kind][node] += count
                    used_soon[kind][node] += count if staying else 0
                if staying:
                    self._victims[node].append(rank)
                    self._last_victim[node] = rank
            if staying:
                self._nodes_of[rank] = nodes
        self._free_now -= np.array(used_now, np.int64)
        self._free_soon -= np.array(used_soon, np.int64)

    def protect(self, rank: int) -> None:
        """Protect a running job from preemption by the remaining jobs, which are all behind it."""
        for node in self._release(rank):
            self._obtainable[:, node] -= self._order[rank].demand.each.counts

    def _release(self, rank: int) -> list[int]:
        nodes = self._nodes_of.pop(rank, [])
        for node in nodes:
            self._victims[node].remove(rank)
            self._last_victim[node] = self._victims[node][-1] if self._victims[node] else -1
        return nodes

    def why_infeasible(self, demand: Demand) -> str:
        """Return why the nodes could not meet a demand even if they were empty, or "" if they could."""
        if demand not in self._suitable:
            fitting = _fits(self._total, demand)
            healthy = fitting & self._healthy
            count = np.count_nonzero(fitting)
            if count < demand.nodes:
                shortage = demand.shortage(self._total.max(1, initial=0).tolist(), int(count))
                self._suitable[demand] = f"waiting for nodes to join ({shortage})"
            else:
                self._suitable[demand] = healthy if np.count_nonzero(healthy) >= demand.nodes else fitting
        suitable = self._suitable[demand]
        return suitable if isinstance(suitable, str) else ""

    def admit(self, job: Job) -> tuple[str, bool]:
        """Try to place a job. Return why it waits ("" if it starts), and whether resources are reserved."""
        demand = job.demand
        suitable = self._suitable[demand]
        assert not isinstance(suitable, str)
        free = np.minimum(self._free_now, self._free_soon)
        fitting = np.flatnonzero(_fits(free, demand) & suitable)
        if len(fitting) >= demand.nodes:
            # Best fit keeps empty nodes for large runs. A CPU run prefers nodes without devices.
            devices = free if demand.each.gpus or demand.each.npus else self._total
            spare = (devices[1] + devices[2]) * 2**20 + free[0]
            chosen = _cheapest(fitting, spare, demand.nodes)
            self._allocate(chosen, demand, self._free_now, self._free_soon, self._obtainable)
            if job.backing_off:
                return "backing off", True
            self.decision.start[job.id] = [self._names[node] for node in chosen]
            return "", True

        obtainable = np.flatnonzero(_fits(self._obtainable, demand) & suitable)
        if len(obtainable) < demand.nodes or job.backing_off:
            most = free.max(1, initial=0, where=suitable).tolist()
            return f"waiting for {demand.shortage(most, len(fitting))}", False
        cost = np.where(_fits(self._free_soon, demand), -len(self._order), -self._last_victim)
        chosen = _cheapest(obtainable, cost, demand.nodes)
        for node in chosen:
            self._preempt(node, job)
        self._allocate(chosen, demand, self._free_soon, self._obtainable)
        return "waiting for other runs to save a checkpoint and leave", True

    def _allocate(self, nodes: list[int], demand: Demand, *arrays: Counts) -> None:
        for kind, count in enumerate(demand.each.counts):
            for array in arrays if count else ():
                for node in nodes:
                    array[kind, node] -= count

    def _preempt(self, node: int, job: Job) -> None:
        """Preempt jobs on a node until `job` fits. Those nearest the front of the queue stay if they fit."""
        spare = Slots(*self._obtainable[:, node].tolist()) - job.demand.each
        for rank in list(self._victims[node]):
            victim = self._order[rank]
            if spare.holds(victim.demand.each):
                spare -= victim.demand.each
                continue
            self.decision.preempt[victim.id] = f"it made way for {job.id}, which is ahead of it in the queue"
            for freed_node in self._release(rank):
                self._free_soon[:, freed_node] += victim.demand.each.counts


def _fits(free: Counts, demand: Demand) -> Mask:
    each = demand.each
    mask: Mask = (free[0] >= each.cpus) & (free[1] >= each.gpus) & (free[2] >= each.npus)
    return mask


def _cheapest(nodes: NDArray[np.intp], cost: Counts, count: int) -> list[int]:
    if count == 1:
        return [int(nodes[cost[nodes].argmin()])]
    return sorted(nodes[np.argsort(cost[nodes], kind="stable")[:count]].tolist())
