"""Assembles the daemon's parts, and routes each request to its handler."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, assert_never

import zmq

import rlctl
from rlctl.daemon.api import browsing, history, restoring
from rlctl.daemon.api.detail import run_detail
from rlctl.daemon.api.disk import Disk
from rlctl.daemon.api.intake import Intake
from rlctl.daemon.api.layouts import Layouts
from rlctl.daemon.api.steering import Steering
from rlctl.daemon.hooks import notifications
from rlctl.daemon.hooks.trackers import TrackerSupervisor
from rlctl.daemon.scheduling.cluster import Cluster
from rlctl.daemon.scheduling.nodes import Nodes
from rlctl.daemon.scheduling.supervisor import Supervisor
from rlctl.daemon.store import retention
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
        self.home = home
        self.settings = settings
        self._draining = draining
        db = open_database(home.database)
        self.cluster = Cluster(home, settings)
        self.store = store = Store(db)
        self.queries = queries = Queries(db)
        self.access = Access(db, home)
        self._nodes = Nodes(db, self.cluster)
        self.supervisor = Supervisor(store, queries, self._nodes, self.access, draining=draining)
        self.trackers = TrackerSupervisor(store, queries, home)
        self._intake = Intake(store, queries, self._nodes, self.access, Path(settings.runs or home.runs))
        self._steering = Steering(store, queries, self.supervisor, self.access)
        self._layouts = Layouts(store, queries, self.access, self._intake, self._steering, self.supervisor)
        self._disk = Disk(store, queries, self.trackers, self.supervisor)
        self.stopping: asyncio.Future[protocol.Stop] = asyncio.get_running_loop().create_future()

    def stop(self, request: protocol.Stop) -> None:
        if not self.stopping.done():
            self.stopping.set_result(request)

    def background_loops(self) -> list[Coroutine[Any, Any, None]]:
        loops = [
            self.supervisor.schedule_periodically(),
            self.supervisor.clear_backlogs(),
            notifications.deliver_all(self.store),
            self.trackers.supervise(),
            retention.enforce_retention(self.store, self.settings),
        ]
        return loops if self._draining else [*loops, self.cluster.monitor_nodes(self.supervisor.schedule)]

    async def handle(self, caller: Caller, request: protocol.AnyRequest) -> object:
        """Check the caller's role, and answer. Any request that is not read-only reschedules the queue."""
        caller.require(request.needs)
        if request.needs == "viewer":
            return await self._dispatch(caller, request)
        try:
            return await self._dispatch(caller, request)
        except sqlite3.OperationalError as error:
            if is_full(error):
                raise DatabaseFull(self.home.database) from None
            raise
        finally:
            self.supervisor.schedule()

    async def _dispatch(self, caller: Caller, request: protocol.AnyRequest) -> object:
        db, queries = self.store.db, self.queries
        match request:
            # Reading
            case protocol.GetStatus():
                return self._status(caller)
            case protocol.ListRuns(limit):
                return queries.runs(limit)
            case protocol.GetRun(name):
                return await run_detail(db, queries.run(name), caller)
            case protocol.GetDiskUse(runs):
                return await self._disk.usage(runs)
            case protocol.GetMetrics():
                return queries.metrics(request)
            case protocol.GetSamples():
                return queries.samples(request)
            case protocol.GetEvents():
                return queries.events(request)
            case protocol.GetNewSteps():
                return history.new_steps(db, request)
            case protocol.GetCurves():
                return await history.get_curves(db, request)
            case protocol.FindSamples(name):
                return await browsing.find_samples(db, queries.run(name), request)
            case protocol.ReadSample():
                return await browsing.read_sample(db, request)
            case protocol.FindTasks(name):
                return await browsing.find_tasks(queries.run(name), request)
            case protocol.FindLogs(name):
                return await browsing.find_logs(db, queries.run(name), request)
            case protocol.ListNodes(loads):
                return await self._list_nodes(loads)
            # New runs
            case protocol.GetRunEnvironment():
                return await self._intake.run_environment()
            case protocol.GetSource(path, later):
                return await self._intake.find_source(path, later=later)
            case protocol.Submit():
                return await self._intake.submit_folders(caller, request)
            case protocol.SubmitRecipes():
                return await self._intake.submit_recipes(caller, request)
            case protocol.Fork():
                return await self._intake.fork(caller, request)
            case protocol.Restore():
                return await restoring.restore(self.store, queries, self.supervisor, caller, request)
            # Existing runs
            case protocol.Steer(name, "resume"):
                async with self._locked_run(caller, name) as run:
                    return await self._steering.resume(run, caller)
            case protocol.Steer(name, action):  # pausing and cancelling must not wait for the lock
                return self._steering.halt(self._owned_run(caller, name), action, caller.name)
            case protocol.ReplaceCode(name, code):  # this takes minutes, so it must not hold the lock
                return await self._steering.replace_code(self._owned_run(caller, name), code, caller.name)
            case protocol.ResumeWithLayout(name):  # this takes the lock itself, after its check
                return await self._layouts.resume(caller, self._owned_run(caller, name), request)
            case protocol.EditRun(name):
                async with self._locked_run(caller, name) as run:
                    return await self._steering.edit(run, request, caller)
            case protocol.Pin(name):
                async with self._locked_run(caller, name) as run:
                    return await self._steering.pin(run, request, caller.name)
            case protocol.Remove(name):
                async with self._locked_run(caller, name) as run:
                    return await self._disk.remove(run, caller.name)
            case protocol.Prune():
                return await self._disk.prune(caller, request)
            # Administration
            case protocol.ListKeys():
                return self.access.members()
            case protocol.AddKey(member):
                return self._add_key(member)
            case protocol.LimitKey():
                self.store.write(lambda: self.access.limit(request))
            case protocol.RemoveKey(name):
                self.store.write(lambda: self.access.remove(name))
            case protocol.Drain(node, undo):
                await self._nodes.drain(node, undo=undo)
            case protocol.Stop():
                self.stop(request)
            case _:
                assert_never(request)
        return None

    def _owned_run(self, caller: Caller, name: str) -> reports.Run:
        run = self.queries.run(name)
        caller.require_owner(run)
        return run

    @asynccontextmanager
    async def _locked_run(self, caller: Caller, name: str) -> AsyncIterator[reports.Run]:
        id = self._owned_run(caller, name).id
        async with self.supervisor.lock(id):
            yield self.queries.run(id)  # the run may have changed during the wait

    def _status(self, caller: Caller) -> reports.Status:
        alive = [node for node in self.node_reports() if node.state != "lost"]
        return reports.Status(
            pid=os.getpid(),
            version=rlctl.__version__,
            home=str(self.home.root),
            capacity=sum((node.total for node in alive), Slots()),
            free=sum((node.total - node.used for node in alive if node.state != "drained"), Slots()),
            ray_running=self.cluster.is_running(),
            seq=self.queries.newest_seq(),
            you=caller.name,
            role=caller.role,
        )

    async def _list_nodes(self, with_loads: bool) -> list[reports.NodeReport]:
        await self._nodes.known()
        if with_loads:
            await self.cluster.measure_loads()
        return self.node_reports()

    def node_reports(self) -> list[reports.NodeReport]:
        attempts = self.supervisor.attempts
        return self._nodes.report((self.queries.run(id), attempt.nodes) for id, attempt in attempts.items())

    def _add_key(self, member: protocol.AuthorizedKey) -> reports.Listener:
        if not self.settings.listen:
            fix = "Start it with --listen HOST[:PORT]."
            raise BadInput("keys", "the daemon takes no remote clients", fix)
        self.access.add(member)
        return reports.Listener(self.settings.listen, zmq.curve_public(self.access.server_secret()).decode())
