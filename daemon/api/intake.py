"""New runs: folders that were checked here, recipes from remote clients, and forks."""

import asyncio
import copy
import shutil
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rlctl.client import staging
from rlctl.config.load import recipe_file
from rlctl.config.recipe import Recipe
from rlctl.daemon.files.folders import FolderHangs, call, call_long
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
from rlctl.run import checkpoints, code, edits, events
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.code import Code
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, Source
from rlctl.system.environment import Environment

T = TypeVar("T")
_CHECKS_AT_ONCE = 2
_TURN_SECONDS = 300.0
_REMEMBERED_SECONDS = 120.0


class Intake:
    def __init__(self, store: Store, queries: Queries, nodes: Nodes, access: Access, runs: Path) -> None:
        self._store = store
        self._queries = queries
        self._nodes = nodes
        self._access = access
        self._runs = runs
        self._turns = asyncio.Semaphore(_CHECKS_AT_ONCE)
        self._in_hand: dict[str, asyncio.Task[list[Plan]]] = {}

    async def run_environment(self) -> reports.RunEnvironment:
        present = [node.total for node in await self._nodes.known() if node.alive]
        return reports.RunEnvironment(present, self._nodes.cluster.single_machine, str(self._runs))

    async def source(self, path: str, *, later: bool) -> Source:
        name, _, which = path.removeprefix("run:").partition("@")
        history = lineage.checkpoint_history(self._store.db, name)
        return await call(Path(history.run.dir), lambda: lineage.find_source(history, which, later=later))

    async def submit(self, caller: Caller, request: protocol.Submit) -> list[Run]:
        if not caller.local:
            raise Refused("access", "only a local client can queue a folder", "Use `rlctl submit`.")
        folders = [RunFolder(Path(dir)) for dir in request.dirs]
        for folder in folders:
            if not folder.root.is_absolute() or not await call(folder.root, folder.plan.is_file):
                raise BadInput(str(folder.root), "this is no checked run folder", "Use `rlctl submit`.")
        if folders:
            await self._once(
                caller,
                [folder.root.name for folder in folders],
                lambda: self._queue(caller, folders, request.queueing),
            )
        return [self._queries.run(folder.root.name) for folder in folders]

    async def send(self, caller: Caller, request: protocol.Send) -> list[Plan]:
        async def work() -> list[Plan]:
            recipes = [recipe_file.validate(table, "recipe") for table in request.recipes.values()]
            paths, later = {recipe.model.path for recipe in recipes}, bool(request.queueing.after)
            sources = {
                path: await self.source(path, later=later) for path in paths if path.startswith("run:")
            }
            maker = await self._maker(request.code, request.queueing, sources, weights=not request.dry)
            async with self._new_folders(list(request.recipes)) as folders:
                plans = await self._check(caller, lambda: maker.fill_all(folders, recipes, request.secrets))
                if not request.dry:
                    return await self._queue(caller, folders, request.queueing)
            await self._remove(folders)
            return plans

        return await self._once(caller, list(request.recipes), work)

    async def fork(self, caller: Caller, request: protocol.Fork) -> list[Plan]:
        async def work() -> list[Plan]:
            parent = self._queries.run(request.run)
            origin = RunFolder(Path(parent.dir))
            plan, kept = await _plan_of(origin), CheckpointFolder(origin.checkpoints)
            place = f"{request.run}@{request.which}".rstrip("@")
            history = lineage.checkpoint_history(self._store.db, parent.id)
            step = await call(origin.root, lambda: history.choose(kept, place, request.which))
            own = caller.name == parent.owner
            recipe = await call(origin.root, lambda: _forked_recipe(parent, plan, step, request, own=own))
            before = await call(origin.root, lambda: Environment.read(origin.environment))
            vault = (before.secrets if own else {}) | request.secrets
            environment = msgspec.structs.replace(
                before,
                variables=before.variables | recipe.env.set,
                secrets={name: vault[name] for name in recipe.secret_names if name in vault},
            )
            stored_code = await call(origin.root, lambda: code.stored(plan.recipe_table, origin.code))
            maker = await self._maker(stored_code | request.code, request.queueing, {})

            def lay_out(folder: RunFolder) -> None:
                if step > 0:  # a fork of step 0 starts from the starting model, as a new run does
                    checkpoints.share(kept.path(step), CheckpointFolder(folder.checkpoints).path(step))
                if plan.source:
                    checkpoints.share(origin.start, folder.start)
                if origin.rounds.exists():
                    unfinished = shutil.ignore_patterns("*.partial")
                    shutil.copytree(
                        origin.rounds,
                        folder.rounds,
                        ignore=unfinished,
                        copy_function=checkpoints.link_or_copy,
                    )

            async with self._new_folders([request.id]) as (folder,):
                await call_long(
                    origin.root, lambda: lay_out(folder)
                )  # at once, before the parent can prune it
                await self._check(caller, lambda: maker.fill(folder, recipe, environment, [], origin))
                return await self._queue(caller, [folder], request.queueing, (parent, step))

        return await self._once(caller, [request.id], work)

    async def _once(
        self, caller: Caller, ids: list[str], work: Callable[[], Coroutine[Any, Any, list[Plan]]]
    ) -> list[Plan]:
        """A request that is repeated gets the outcome of the first, also while that is being worked on."""
        if any(self._queries.exists(id) and self._queries.run(id).owner != caller.name for id in ids):
            raise BadInput("submit", "one of the new ids is taken", "Submit again.")
        if ids[0] not in self._in_hand:
            if all(map(self._queries.exists, ids)):
                return [await _plan_of(RunFolder(Path(self._queries.run(id).dir))) for id in ids]
            if any(self._queries.exists(id) or id in self._in_hand for id in ids):
                raise BadInput("submit", "one of the new ids is taken", "Submit again.")
            self._in_hand[ids[0]] = task = asyncio.create_task(work())
            forget = asyncio.get_running_loop().call_later
            task.add_done_callback(lambda _: forget(_REMEMBERED_SECONDS, self._in_hand.pop, ids[0]))
        return await asyncio.shield(self._in_hand[ids[0]])

    @asynccontextmanager
    async def _new_folders(self, ids: Sequence[str]) -> AsyncIterator[list[RunFolder]]:
        """If the block fails, the folders are removed again."""

        def make() -> list[RunFolder]:
            for id in ids:  # a daemon died while it was checking these
                if not RunFolder(self._runs / id).attempt(1).parent.exists():
                    shutil.rmtree(self._runs / id, ignore_errors=True)
            with staging.new_folders(self._runs, ids) as made:
                return made

        made = await call_long(self._runs, make)
        try:
            yield made
        except BaseException:
            with suppress(FolderHangs):
                await self._remove(made)
            raise

    async def _remove(self, folders: Sequence[RunFolder]) -> None:
        for folder in folders:
            await call_long(self._runs, partial(shutil.rmtree, folder.root, ignore_errors=True))

    async def _maker(
        self, reward_code: Code, queueing: Queueing, sources: dict[str, Source], weights: bool = True
    ) -> staging.Layout:
        for name in queueing.after:
            self._queries.run(name)
        return staging.Layout(
            await self.run_environment(), reward_code, sources, queueing.wait_for_nodes, weights, quiet=True
        )

    async def _check(self, caller: Caller, job: Callable[[], T]) -> T:
        """A check reads the user's data and model, on mounts of which the daemon knows nothing. So a check
        that takes very long goes on, but gives its turn to the next."""
        async with self._turns:
            self._access.confirm(caller)
            checking = asyncio.create_task(call_long(self._runs, job))
            await asyncio.wait([checking], timeout=_TURN_SECONDS)
        with explaining_files():
            return await checking

    async def _queue(
        self,
        caller: Caller,
        folders: Sequence[RunFolder],
        queueing: Queueing,
        forked: tuple[Run, int] | None = None,
    ) -> list[Plan]:
        """All of them, or none."""
        if not self._store.has_room():
            raise DatabaseFull(self._store.reserve.database)
        plans, run_environment = [await _plan_of(folder) for folder in folders], await self.run_environment()
        cap = self._access.caps().get(caller.name)
        after = [self._queries.run(name).id for name in queueing.after]
        for folder, plan in zip(folders, plans, strict=True):
            if not queueing.wait_for_nodes:
                plan.demand.require(run_environment.nodes)
            if cap is not None and plan.demand.devices > cap:
                cause = f"the run needs {plan.demand.devices} devices, and {caller.name} may hold {cap}"
                raise BadInput("resources", cause, "Ask for fewer, or ask an admin for a higher cap.")
            if plan.source and not after and not await call(folder.root, folder.start.exists):
                history = lineage.checkpoint_history(self._store.db, plan.source.run)
                await call_long(Path(plan.source.dir), partial(lineage.take_source, folder, history))
        awaited: dict[RunFolder, list[str]] = {folder: list(after) for folder in folders}
        for folder, plan in zip(folders, plans, strict=True):
            if (source := plan.source) and not await call(folder.root, folder.start.exists):
                await self.source(f"run:{source.run}@{source.which}", later=True)
                await call(Path(source.dir), partial(lineage.add_need, folder, source))
                awaited[folder].append(source.run)
        self._access.confirm(caller)
        with self._store.db.atomic():
            for folder, plan in zip(folders, plans, strict=True):
                # A parent may have been removed meanwhile.
                parents = [self._queries.run(id).id for id in awaited[folder]]
                needed = {*parents, self._queries.run(forked[0].id).id} if forked else set(parents)
                if leaving := needed & self._store.being_removed:
                    raise BadInput(min(leaving), "the run is being removed", "Name another run.")
                self._store.add_run(folder.root, plan, caller.name, queueing.priority, parents)
                if forked:
                    parent, step = forked
                    self._store.inherit(folder.root.name, parent.id, step)
                    self._store.add_event(
                        folder.root.name,
                        events.Steered(caller.name, "fork", f"of {parent.id} at step {step}"),
                    )
        return plans


async def _plan_of(folder: RunFolder) -> Plan:
    return await call(folder.root, lambda: Plan.read(folder.plan))


def _forked_recipe(parent: Run, plan: Plan, step: int, request: protocol.Fork, *, own: bool) -> Recipe:
    """The parent's as it stood at the step, but as long as it is now, with the overrides."""
    origin = RunFolder(Path(parent.dir))
    manifest = (
        checkpoints.read_manifest(CheckpointFolder(origin.checkpoints).path(step)) if step > 0 else None
    )
    if manifest and not manifest.resumable:
        raise BadInput(
            f"{parent.id}@{step}",
            "the checkpoint has weights only",
            f'Start a new run from them, with model.path = "run:{parent.id}@{step}".',
        )
    ledger = edits.AppliedEdits.read(origin.applied_edits)
    table = copy.deepcopy(edits.applied(plan, ledger.until(step)))
    table["name"] = f"{parent.name[:59]}-fork"
    if table["algorithm"]["type"] == "rft":  # its `parent.steps` is only an estimate
        now = edits.applied(plan, ledger.edits)
        table["train"]["steps"] = now["train"]["steps"]
        table["algorithm"]["rounds"] = now["algorithm"]["rounds"]
    else:
        table["train"]["steps"] = parent.steps
    if not own:
        table["notify"], table["tracking"] = {}, {}
    keys = recipe_file.change(table, request.overrides, Path(request.base))
    moved = any(key.endswith((".devices_per_node", "resources.accelerator")) for key in keys)
    if moved and "resources.cpus" not in keys:
        table["resources"]["cpus"] = "auto"
    recipe = recipe_file.validate(table, "fork", keys)
    before = staging.fixed_settings(plan.recipe)
    for name, value in staging.fixed_settings(recipe).items():
        if value != before.get(name):
            raise BadInput(
                f"--set {name}",
                "a fork goes on with its parent's model, prompts and algorithm",
                f'Submit a new run with model.path = "run:{parent.id}@{step}".',
            )
    if manifest:
        recipe.algorithm.require_more_steps(recipe, manifest.step, manifest.state["algorithm"])
    return recipe
