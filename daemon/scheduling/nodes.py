"""The health of the cluster's nodes: which are drained, and which keep failing runs."""

import asyncio
import time
from collections.abc import Iterable

import msgspec
from sqlite_utils import Database

from rlctl.daemon.scheduling.cluster import Cluster
from rlctl.daemon.scheduling.scheduler import Machine
from rlctl.errors import BadInput, RlctlError
from rlctl.rpc.reports import NodeReport, Run
from rlctl.run.events import Worker
from rlctl.system.resources import NPU_PREFIX, Node, Slots

_MEMORY_SECONDS = 86400.0
_FAULTS_TO_AVOID = 3
_PATIENCE_SECONDS = 25.0


class Nodes:
    def __init__(self, db: Database, cluster: Cluster) -> None:
        self._db, self.cluster = db, cluster

    async def known(self) -> list[Node]:
        """A daemon that has just started takes a moment to hear of them."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.cluster.nodes is None:
            if time.monotonic() > deadline:
                raise RlctlError(
                    "Ray", "it does not answer", "See daemon.log and census.log in the daemon's home."
                )
            await asyncio.sleep(0.1)
        return self.cluster.nodes

    def names(self, placed: list[Node]) -> list[str]:
        """As they are called now: a node that shares its name can get another under a new daemon."""
        if not placed or self.cluster.single_machine:
            return [node.name for node in self.cluster.nodes or () for _ in placed]
        now = {node.id: node.name for node in self.cluster.nodes or ()}
        return [now.get(node.id, node.name) for node in placed]

    def _faults(self) -> dict[str, int]:
        query = """select blamed, count(*) from attempts left join nodes on name = blamed
            where blamed != '' and ended_at > ? and ended_at > coalesce(forgiven_at, 0) group by blamed"""
        return dict(self._db.execute(query, [time.time() - _MEMORY_SECONDS]).fetchall())

    def machines(self) -> list[Machine]:
        drained = {name for (name,) in self._db.execute("select name from nodes where drained")}
        faults = self._faults()
        return [
            Machine(node.name, node.total, node.name in drained, faults.get(node.name, 0) >= _FAULTS_TO_AVOID)
            for node in self.cluster.nodes or ()
            if node.alive
        ]

    def report(self, running: Iterable[tuple[Run, list[Node]]]) -> list[NodeReport]:
        machines, faults = {machine.name: machine for machine in self.machines()}, self._faults()
        tenants: dict[str, list[Run]] = {}
        for run, nodes in running:
            for name in self.names(nodes):
                tenants.setdefault(name, []).append(run)
        found, holders = [], self._holders()
        for node in self.cluster.nodes or ():
            one, runs = machines.get(node.name), tenants.get(node.name, [])
            found.append(
                NodeReport(
                    name=node.name,
                    address=node.address,
                    state="lost"
                    if not one
                    else "drained"
                    if one.drained
                    else "avoided"
                    if one.avoided
                    else "ready",
                    total=node.total,
                    used=sum((run.demand.each for run in runs), Slots()),
                    runs=[run.id for run in runs],
                    faults=faults.get(node.name, 0),
                    loads=self.cluster.loads.get(node.id, []) if one else [],
                    holders=holders.get(node.name, {}),
                )
            )
        return found

    def _holders(self) -> dict[str, dict[str, str]]:
        holders: dict[str, dict[str, str]] = {}
        query = """select run, workers, npus from runs join attempts on run = id
            where state = 'running' and ended_at is null"""
        for run, workers, npus in self._db.execute(query):
            for worker in msgspec.json.decode(workers, type=list[Worker]):
                for device in filter(None, worker.device.split(",")):
                    holders.setdefault(worker.node, {})[NPU_PREFIX * bool(npus) + device] = run
        return holders

    async def drain(self, name: str, *, undo: bool) -> None:
        """Undoing it also forgives the node's faults."""
        if name not in [node.name for node in await self.known()]:
            raise BadInput(name, "there is no node of this name", "`rlctl nodes` lists them.")
        self._db.execute(
            "insert into nodes values (:name, :drained, :at) on conflict (name) "
            "do update set drained = :drained, forgiven_at = max(forgiven_at, :at)",
            {"name": name, "drained": not undo, "at": time.time() * undo},
        )
