"""Queues new runs: folders that a local client has checked, recipes from remote clients, and forks."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rlctl.client import staging
from rlctl.config.load import recipe_file
from rlctl.daemon.api import forks
from rlctl.daemon.files.folders import FolderHangs, call, call_long, delete_tree
from rlctl.daemon.scheduling.nodes import Nodes
from rlctl.daemon.store import lineage
from rlctl.daemon.store.access import Access, Caller
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.reserve import DatabaseFull
from rlctl.daemon.store.writer import Store
from rlctl.errors import BadInput, Refused, explaining_files
from rlctl.rpc import protocol, reports
from rlctl.rpc.protocol import Queueing
from rlctl.rpc.reports import Run
from rlctl.run import events
from rlctl.run.code import Code
from rlctl.run.folder import RunFolder
from rlctl.run.mirror import history as mirror_history
from rlctl.run.plan import Plan, SourceRun

T = TypeVar("T")
_ForkPoint = tuple[str, int]  # the id of the run that was forked, and the step
_MAX_CONCURRENT_CHECKS = 2
_CHECK_SLOT_SECONDS = 300.0
_OUTCOME_SECONDS = 120.0  # how long the outcome of a submission is kept for a client that repeats it


class Intake:
    def __init__(self, store: Store, queries: Queries, nodes: Nodes, access: Access, runs: Path) -> None:
        self._store = store
        self._queries = queries
        self._nodes = nodes
        self._access = access
        self._runs = runs
        self._check_slots = asyncio.Semaphore(_MAX_CONCURRENT_CHECKS)
        self._submissions: dict[str, asyncio.Task[list[Plan]]] = {}

    async def run_environment(self) -> reports.RunEnvironment:
        nodes = [node for node in await self._nodes.known() if node.alive]
        capacities, memory = [node.total for node in nodes], [node.memory for node in nodes]
        return reports.RunEnvironment(capacities, self._nodes.cluster.single_machine, str(self._runs), memory)

    async def find_source(self, path: str, *, later: bool) -> SourceRun:
        name, _, which = path.removeprefix("run:").partition("@")
        history = lineage.checkpoint_history(self._store.db, name)
        return await call(Path(history.run.dir), lambda: lineage.find_source(history, which, later=later))

    async def submit_folders(self, caller: Caller, request: protocol.Submit) -> list[Run]:
        if not caller.local:
            raise Refused("access", "only a local client can queue a folder", "Use `rlctl submit`.")
        folders = [RunFolder(Path(dir)) for dir in request.dirs]
        for folder in folders:
            if not folder.root.is_absolute() or not await call(folder.root, folder.plan.is_file):
                raise BadInput(str(folder.root), "this is not a checked run folder", "Use `rlctl submit`.")
        ids = [folder.root.name for folder in folders]
        if ids:
            await self._once(caller, ids, lambda: self._queue(caller, folders, request.queueing))
        return [self._queries.run(id) for id in ids]

    async def submit_recipes(self, caller: Caller, request: protocol.SubmitRecipes) -> list[Plan]:
        return await self._once(caller, list(request.recipes), lambda: self._submit_recipes(caller, request))

    async def fork(self, caller: Caller, request: protocol.Fork) -> list[Plan]:
        return await self._once(caller, [request.id], lambda: self._fork(caller, request))

    async def _submit_recipes(self, caller: Caller, request: protocol.SubmitRecipes) -> list[Plan]:
        if not request.dry:
            self._access.require_priority(caller, request.queueing.priority)
        recipes = [recipe_file.validate(table, "recipe") for table in request.recipes.values()]
        paths = {recipe.model.path for recipe in recipes if recipe.model.path.startswith("run:")}
        sources = {path: await self.find_source(path, later=bool(request.queueing.after)) for path in paths}
        stager = await self._stager(request.code, request.queueing, sources, weights=not request.dry)
        async with self._new_folders(list(request.recipes)) as folders:
            plans = await self.check(caller, lambda: stager.stage_all(folders, recipes, request.secrets))
            if not request.dry:
                return await self._queue(caller, folders, request.queueing)
        await self._remove(folders)
        return plans

    async def _fork(self, caller: Caller, request: protocol.Fork) -> list[Plan]:
        self._access.require_priority(caller, request.queueing.priority)
        parent = self._queries.run(request.run)
        origin = RunFolder(Path(parent.dir))
        history = lineage.checkpoint_history(self._store.db, parent.id)
        fork = await call(origin.root, lambda: forks.prepare(history, request, caller.name))
        stager = await self._stager(fork.code, request.queueing, {})
        async with self._new_folders([request.id]) as (folder,):
            # The checkpoint is linked before the slow check, during which the parent could prune it.
            await call_long(origin.root, lambda: fork.link_files(origin, folder))
            await self.check(caller, lambda: stager.stage(folder, fork.recipe, fork.environment, [], origin))
            if fork.recipe.checkpoint.mirror:
                inherited = self._queries.metrics(protocol.GetMetrics(parent.id), before=fork.step + 1)
                await call_long(folder.root, lambda: mirror_history.inherit(folder, inherited))
            return await self._queue(caller, [folder], request.queueing, (parent.id, fork.step))

    async def _once(
        self, caller: Caller, ids: list[str], work: Callable[[], Coroutine[Any, Any, list[Plan]]]
    ) -> list[Plan]:
        """Make a submission idempotent: a repeated request gets the outcome of the first, or waits for it."""
        existing = [self._queries.run(id) for id in ids if self._queries.exists(id)]
        taken = BadInput("submit", "one of the new ids is taken", "Submit again.")
        if any(run.owner != caller.name for run in existing):
            raise taken
        if ids[0] not in self._submissions:
            if len(existing) == len(ids):
                return [await _read_plan(RunFolder(Path(run.dir))) for run in existing]
            if existing or any(id in self._submissions for id in ids):
                raise taken
            self._submissions[ids[0]] = task = asyncio.create_task(work())
            loop = asyncio.get_running_loop()
            task.add_done_callback(lambda _: loop.call_later(_OUTCOME_SECONDS, self._submissions.pop, ids[0]))
        return await asyncio.shield(self._submissions[ids[0]])

    @asynccontextmanager
    async def _new_folders(self, ids: Sequence[str]) -> AsyncIterator[list[RunFolder]]:
        """Create run folders, and remove them again if the block fails."""

        def create() -> list[RunFolder]:
            for id in ids:  # a daemon that died during the check may have left the folder behind
                if not RunFolder(self._runs / id).attempt(1).parent.exists():
                    shutil.rmtree(self._runs / id, ignore_errors=True)
            with staging.new_folders(self._runs, ids) as folders:
                return folders

        folders = await call_long(self._runs, create)
        try:
            yield folders
        except BaseException:
            with suppress(FolderHangs):
                await self._remove(folders)
            raise

    async def _remove(self, folders: Sequence[RunFolder]) -> None:
        for folder in folders:
            await delete_tree(self._runs, folder.root)

    async def _stager(
        self, user_code: Code, queueing: Queueing, sources: dict[str, SourceRun], weights: bool = True
    ) -> staging.RunStager:
        for name in queueing.after:  # an unknown parent is refused before the slow check
            self._queries.run(name)
        cluster = await self.run_environment()
        return staging.RunStager(cluster, user_code, sources, queueing.wait_for_nodes, weights, quiet=True)

    async def check(self, caller: Caller, job: Callable[[], T]) -> T:
        """Run a check in one of a few slots. It reads the user's data and model, on mounts that the daemon
        cannot probe. So a check that takes very long continues, but gives up its slot."""
        async with self._check_slots:
            self._access.confirm(caller)
            checking = asyncio.create_task(call_long(self._runs, job))
            await asyncio.wait([checking], timeout=_CHECK_SLOT_SECONDS)
        with explaining_files():
            return await checking

    async def _queue(
        self, caller: Caller, folders: list[RunFolder], queueing: Queueing, fork: _ForkPoint | None = None
    ) -> list[Plan]:
        """Queue all of the runs, or none."""
        if not self._store.has_space():
            raise DatabaseFull(self._store.reserve.database)
        plans = {folder: await _read_plan(folder) for folder in folders}
        nodes = (await self.run_environment()).nodes
        after = [self._queries.run(name).id for name in queueing.after]
        for folder, plan in plans.items():
            if not queueing.wait_for_nodes:
                plan.demand.require(nodes)
            self._access.require_devices(caller.name, plan.demand)
            if plan.source and not after and not await call(folder.root, folder.start.exists):
                history = lineage.checkpoint_history(self._store.db, plan.source.run)
                await call_long(Path(plan.source.dir), partial(lineage.link_source_weights, folder, history))
        parents = {folder: list(after) for folder in folders}
        for folder, plan in plans.items():
            if plan.source and not await call(folder.root, folder.start.exists):
                await self.find_source(f"run:{plan.source.run}@{plan.source.which}", later=True)
                await call(Path(plan.source.dir), partial(lineage.register_dependency, folder, plan.source))
                parents[folder].append(plan.source.run)
        self._access.confirm(caller)
        self._access.require_priority(
            caller, queueing.priority
        )  # the limit may have changed during the check
        with self._store.db.atomic():
            for folder in folders:
                self._require_not_removed([*parents[folder], fork[0]] if fork else parents[folder])
                plan = plans[folder]
                self._store.add_run(folder.root, plan, caller.name, queueing.priority, parents[folder])
                if fork:
                    parent, step = fork
                    self._store.inherit_history(folder.root.name, parent, step)
                    event = events.UserAction(caller.name, "fork", f"of {parent} at step {step}")
                    self._store.add_event(folder.root.name, event)
        return list(plans.values())

    def _require_not_removed(self, ids: list[str]) -> None:
        """Refuse parents that were removed, or whose removal began, while the submission was checked."""
        existing = {self._queries.run(id).id for id in ids}
        if leaving := existing & self._store.being_removed:
            raise BadInput(min(leaving), "the run is being removed", "Name another run.")


async def _read_plan(folder: RunFolder) -> Plan:
    return await call(folder.root, lambda: Plan.read(folder.plan))
