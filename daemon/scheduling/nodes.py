"""Tracks the health of the cluster's nodes: which are drained, and which keep failing runs."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable

import msgspec
from sqlite_utils import Database

from rlctl.daemon.scheduling.cluster import Cluster
from rlctl.daemon.scheduling.scheduler import Machine
from rlctl.errors import BadInput, RlctlError
from rlctl.rpc.reports import NodeReport, Run
from rlctl.run.events import Worker
from rlctl.system.resources import NPU_PREFIX, Node, Slots

_FAULT_WINDOW_SECONDS = 86400.0
_FAULTS_TO_AVOID = 3
_DISCOVERY_SECONDS = 25.0


class Nodes:
    def __init__(self, db: Database, cluster: Cluster) -> None:
        self._db = db
        self.cluster = cluster

    async def known(self) -> list[Node]:
        """Return the cluster's nodes. A daemon that has just started waits a moment for the first report."""
        deadline = time.monotonic() + _DISCOVERY_SECONDS
        while self.cluster.nodes is None:
            if time.monotonic() > deadline:
                fix = "See daemon.log and census.log in the daemon's home."
                raise RlctlError("Ray", "it does not answer", fix)
            await asyncio.sleep(0.1)
        return self.cluster.nodes

    def names(self, placed: list[Node]) -> list[str]:
        """Return the nodes' current names. A node whose name clashes can be renamed by a new daemon."""
        if not placed or self.cluster.single_machine:
            return [node.name for node in self.cluster.nodes or () for _ in placed]
        names = {node.id: node.name for node in self.cluster.nodes or ()}
        return [names.get(node.id, node.name) for node in placed]

    def _faults(self) -> dict[str, int]:
        query = """select blamed, count(*) from attempts left join nodes on name = blamed
            where blamed != '' and ended_at > ? and ended_at > coalesce(forgiven_at, 0) group by blamed"""
        return dict(self._db.execute(query, [time.time() - _FAULT_WINDOW_SECONDS]).fetchall())

    def machines(self) -> list[Machine]:
        drained = {name for (name,) in self._db.execute("select name from nodes where drained")}
        faults = self._faults()
        return [
            Machine(node.name, node.total, node.name in drained, faults.get(node.name, 0) >= _FAULTS_TO_AVOID)
            for node in self.cluster.nodes or ()
            if node.alive
        ]

    def report(self, running: Iterable[tuple[Run, list[Node]]]) -> list[NodeReport]:
        states = {machine.name: machine.state for machine in self.machines()}
        faults = self._faults()
        holders = self._device_holders()
        runs_on: defaultdict[str, list[Run]] = defaultdict(list)
        for run, nodes in running:
            for name in self.names(nodes):
                runs_on[name].append(run)
        return [
            NodeReport(
                name=node.name,
                address=node.address,
                state=states.get(node.name, "lost"),
                total=node.total,
                used=sum((run.demand.each for run in runs_on[node.name]), Slots()),
                runs=[run.id for run in runs_on[node.name]],
                faults=faults.get(node.name, 0),
                loads=self.cluster.loads.get(node.id, []) if node.name in states else [],
                holders=holders.get(node.name, {}),
            )
            for node in self.cluster.nodes or ()
        ]

    def _device_holders(self) -> dict[str, dict[str, str]]:
        holders: dict[str, dict[str, str]] = {}
        query = """select run, workers, npus from runs join attempts on run = id
            where state = 'running' and ended_at is null"""
        for run, workers, npus in self._db.execute(query):
            prefix = NPU_PREFIX if npus else ""
            for worker in msgspec.json.decode(workers, type=list[Worker]):
                for device in filter(None, worker.device.split(",")):
                    holders.setdefault(worker.node, {})[prefix + device] = run
        return holders

    async def drain(self, name: str, *, undo: bool) -> None:
        """Drain a node, or undo that, which also clears the node's faults."""
        if name not in [node.name for node in await self.known()]:
            raise BadInput(name, "there is no node of this name", "`rlctl nodes` lists them.")
        self._db.execute(
            "insert into nodes values (:name, :drained, :at) on conflict (name) "
            "do update set drained = :drained, forgiven_at = max(forgiven_at, :at)",
            {"name": name, "drained": not undo, "at": time.time() if undo else 0.0},
        )
