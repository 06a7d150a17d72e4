"""The daemon's parts, put together, and which of them answers each request."""

import asyncio
import os
import sqlite3
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import zmq

import rlctl
from rlctl.daemon.api import browsing, history
from rlctl.daemon.api.detail import detail
from rlctl.daemon.api.disk import Disk
from rlctl.daemon.api.intake import Intake
from rlctl.daemon.api.steering import Steering
from rlctl.daemon.files import folders
from rlctl.daemon.hooks import notifications
from rlctl.daemon.hooks.trackers import Tracking
from rlctl.daemon.scheduling.cluster import Cluster
from rlctl.daemon.scheduling.nodes import Nodes
from rlctl.daemon.scheduling.supervisor import Supervisor
from rlctl.daemon.store import curves, retention
from rlctl.daemon.store.access import Access, Caller
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.reserve import DatabaseFull, is_full
from rlctl.daemon.store.writer import Store, open_database
from rlctl.errors import BadInput
from rlctl.rpc import protocol, reports
from rlctl.system.daemon_settings import Settings
from rlctl.system.paths import Home
from rlctl.system.resources import Slots


class Service:
    def __init__(self, home: Home, settings: Settings, *, draining: bool) -> None:
        self.home, self.settings, self._draining = home, settings, draining
        db, self.cluster = open_database(home.database), Cluster(home, settings)
        self._store, self.queries = Store(db), Queries(db)
        self.news = self._store.news
        self.access, self._nodes = Access(db, home), Nodes(db, self.cluster)
        self.supervisor = Supervisor(self._store, self.queries, self._nodes, self.access, draining=draining)
        self._intake = Intake(
            self._store, self.queries, self._nodes, self.access, Path(settings.runs or home.runs)
        )
        self.tracking = Tracking(self._store, self.queries, home)
        self._steering = Steering(self._store, self.queries, self.supervisor)
        self._disk = Disk(self._store, self.queries, self.tracking, self.supervisor)
        self.stopping: asyncio.Future[protocol.Stop] = asyncio.get_running_loop().create_future()

    def stop(self, how: protocol.Stop) -> None:
        if not self.stopping.done():
            self.stopping.set_result(how)

    def chores(self) -> list[Coroutine[Any, Any, None]]:
        chores = [
            self.supervisor.keep_time(),
            self.supervisor.clear_backlogs(),
            notifications.deliver_all(self._store),
            self.tracking.keep_up(),
            retention.keep_within_limits(self._store, self.settings),
        ]
        return chores if self._draining else [*chores, self.cluster.keep_watch(self.supervisor.schedule)]

    async def answer(self, caller: Caller, request: protocol.AnyRequest) -> object:
        caller.require(request.needs)
        if request.needs == "viewer":
            return await self._report(caller, request)
        try:
            if isinstance(request, protocol.Steering):
                return await self._steer(caller, request)
            return await self._act(caller, request)
        except sqlite3.OperationalError as error:
            if is_full(error):
                raise DatabaseFull(self.home.database) from None
            raise
        finally:
            self.supervisor.schedule()

    async def _report(self, caller: Caller, request: protocol.AnyRequest) -> object:
        queries = self.queries
        match request:
            case protocol.GetStatus():
                usable = [node for node in self._node_reports() if node.state != "lost"]
                return reports.Status(
                    pid=os.getpid(),
                    version=rlctl.__version__,
                    home=str(self.home.root),
                    capacity=sum((node.total for node in usable), Slots()),
                    free=sum((node.total - node.used for node in usable if node.state != "drained"), Slots()),
                    ray_running=self.cluster.is_running(),
                    seq=queries.newest_seq(),
                    you=caller.name,
                    role=caller.role,
                )
            case protocol.GetRunEnvironment():
                return await self._intake.run_environment()
            case protocol.GetSource(path, later):
                return await self._intake.source(path, later=later)
            case protocol.ListRuns(limit):
                return queries.runs(limit)
            case protocol.GetRun(name):
                return await detail(self._store.db, run := queries.run(name), whole=caller.may_steer(run))
            case protocol.GetDiskUse(runs):
                return await self._disk.use(runs)
            case protocol.GetMetrics():
                return queries.metrics(request)
            case protocol.GetNewSteps():
                return history.new_steps(self._store.db, queries, request)
            case protocol.GetSamples():
                return queries.samples(request)
            case protocol.GetEvents():
                return queries.events(request)
            case protocol.GetCurves():
                return await self._curves(request)
            case protocol.FindSamples(name):
                return await browsing.find_samples(self._store.db, queries.run(name).id, request)
            case protocol.ReadSample():
                return await browsing.read_sample(self._store.db, request)
            case protocol.FindTasks(name):
                folder = Path(queries.run(name).dir)
                return await folders.call(folder, lambda: browsing.find_tasks(folder, request))
            case protocol.FindLogs(name):
                newest = queries.newest_seq()
                found = await browsing.find_logs(self._store.db, queries.run(name).id, request, newest)
                return reports.Records(found, newest, more=False)
            case protocol.ListNodes(loads):
                await self._nodes.known()
                if loads:
                    await self.cluster.measure()
                return self._node_reports()
        raise NotImplementedError(request)

    async def _curves(self, request: protocol.GetCurves) -> list[reports.Curve]:
        found = []
        for run in list(map(self.queries.run, request.runs)):
            span = request.first, run.step if request.last is None else request.last, request.points
            found += [curves.curve(self._store.db, run.id, name, *span) for name in request.names]
            await asyncio.sleep(0)
        return found

    def _node_reports(self) -> list[reports.NodeReport]:
        attempts = self.supervisor.attempts
        return self._nodes.report((self.queries.run(id), attempt.nodes) for id, attempt in attempts.items())

    async def _steer(self, caller: Caller, request: protocol.Steering[Any]) -> object:
        caller.require_own(run := self.queries.run(request.run))
        halting = isinstance(request, protocol.Steer) and request.action != "resume"
        if halting or isinstance(
            request, protocol.ReplaceCode
        ):  # a halt must not wait, and mending takes minutes
            return await self._steer_run(caller, run, request)
        async with self.supervisor.lock(run.id):
            return await self._steer_run(caller, self.queries.run(run.id), request)

    async def _steer_run(self, caller: Caller, run: reports.Run, request: protocol.Steering[Any]) -> object:
        match request:
            case protocol.Steer(_, action):
                await self._steering.steer(run, action, caller.name)
            case protocol.Change():
                await self._steering.change(run, request, caller.name)
            case protocol.ReplaceCode(_, code):
                return await self._steering.mend(run, code, caller.name)
            case protocol.Pin():
                return await self._steering.pin(run, request, caller.name)
            case protocol.Remove():
                await self._disk.remove(run, caller.name)
                return run.id
        return self.queries.run(run.id)

    async def _act(self, caller: Caller, request: protocol.AnyRequest) -> object:
        match request:
            case protocol.Submit():
                return await self._intake.submit(caller, request)
            case protocol.Send():
                return await self._intake.send(caller, request)
            case protocol.Fork():
                return await self._intake.fork(caller, request)
            case protocol.Prune():
                return await self._disk.prune(caller, request)
            case protocol.Drain(node, undo):
                await self._nodes.drain(node, undo=undo)
            case protocol.ListKeys():
                return self.access.members()
            case protocol.AddKey(member):
                if not self.settings.listen:
                    raise BadInput(
                        "keys", "the daemon takes no remote clients", "Start it with --listen HOST[:PORT]."
                    )
                self.access.add(member)
                return reports.Door(
                    self.settings.listen, zmq.curve_public(self.access.server_secret()).decode()
                )
            case protocol.RemoveKey(name):
                self._store.write(lambda: self.access.remove(name))
            case protocol.Stop():
                self.stop(request)
        return None
