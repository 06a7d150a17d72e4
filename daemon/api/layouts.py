"""Resumes a run on other devices or under another layout.

The layout is in the run's plan. The new plan is checked and written beside the old plan, and then replaces it
in one rename. The driver records the change among the run's edits, at the step from which it continues.
"""

import contextlib
import copy
import shutil
from pathlib import Path

from rlctl.client.jobs import run_job
from rlctl.config.layout_keys import layout_of, sets_layout, with_layout
from rlctl.config.load import recipe_file
from rlctl.config.placement import forget_cores, place
from rlctl.config.recipe import Recipe
from rlctl.daemon.api.intake import Intake
from rlctl.daemon.api.steering import Steering, parse_overrides
from rlctl.daemon.files import folders
from rlctl.daemon.scheduling.supervisor import Supervisor
from rlctl.daemon.store.access import Access, Caller
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.writer import Store
from rlctl.errors import BadInput, RlctlError
from rlctl.rpc import protocol
from rlctl.rpc.reports import Run, RunEnvironment
from rlctl.run import edits
from rlctl.run.events import UserAction
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment
from rlctl.system.files import sync
from rlctl.system.resources import Demand


class Layouts:
    def __init__(
        self,
        store: Store,
        queries: Queries,
        access: Access,
        intake: Intake,
        steering: Steering,
        supervisor: Supervisor,
    ) -> None:
        self._store, self._queries, self._access = store, queries, access
        self._intake, self._steering, self._supervisor = intake, steering, supervisor

    async def resume(
        self, caller: Caller, run: Run, request: protocol.ResumeWithLayout
    ) -> tuple[Run, list[str]]:
        """Change the layout, make any live edits, and queue the run. Also returns the check's new notes."""
        if run.state in ("starting", "running"):
            raise BadInput(run.id, f"the run is {run.state}", f"First use `rlctl pause {run.id}`.")
        folder = RunFolder(Path(run.dir))
        layout = [override for override in request.overrides if sets_layout(override)]
        live = [override for override in request.overrides if not sets_layout(override)]
        live_texts = parse_overrides(live)
        with self._steering.occupying(run, "having its layout checked"):
            plan = await folders.call(folder.root, lambda: Plan.read(folder.plan))
            plan.require_not_serving(run.id)
            recipe = await folders.call(folder.root, lambda: _laid_out(folder, plan, layout, live_texts))
            if not run.active and not live:
                await self._steering.require_resumable(run)
            try:
                new_plan = await self._check(caller, run, recipe, wait_for_nodes=request.wait_for_nodes)
                async with self._supervisor.lock(run.id):
                    await self._commit(caller, run, new_plan.demand, layout, live)
            finally:
                with contextlib.suppress(folders.FolderHangs):
                    await folders.delete_tree(folder.root, folder.layout_trial)
        return self._queries.run(run.id), [note for note in new_plan.notes if note not in plan.notes]

    async def _check(self, caller: Caller, run: Run, recipe: Recipe, *, wait_for_nodes: bool) -> Plan:
        cluster = await self._intake.run_environment()
        placed, demand = place(recipe, cluster.nodes)
        if not wait_for_nodes:
            demand.require(cluster.nodes)
        self._access.require_devices(run.owner, demand)
        nodes = None if wait_for_nodes else cluster
        folder = RunFolder(Path(run.dir))
        return await self._intake.check(caller, lambda: _new_plan(folder, placed, demand, caller.name, nodes))

    async def _commit(
        self, caller: Caller, before: Run, demand: Demand, layout: list[str], live: list[str]
    ) -> None:
        """Make the changes. Whatever can be refused comes before the plan is replaced."""
        self._access.confirm(caller)
        run, by = self._queries.run(before.id), caller.name
        if run.state != before.state:
            raise BadInput(run.id, f"the run was {run.state} during the check", "Repeat the command.")
        if live:
            run = await self._steering.edit(run, protocol.EditRun(run.id, live), caller)
        remark = "" if run.active else await self._steering.require_resumable(run)
        folder = RunFolder(Path(run.dir))

        def replace_plan() -> None:
            RunFolder(folder.layout_trial).plan.replace(folder.plan)
            sync(folder.root)

        def record() -> None:
            self._store.set_demand(run.id, demand)
            self._store.add_event(run.id, UserAction(by, "set", " ".join(layout)))
            if run.active:  # a queued run keeps its place, and a new layout need not wait for a backoff
                self._store.update(run.id, failures=0, not_before=0)
                if lowered := self._steering.limit_priority(run, caller):
                    self._store.add_event(run.id, UserAction(by, "resume", lowered))
            else:
                self._steering.requeue(run, caller, remark)

        await folders.change(folder.root, replace_plan, lambda _: self._store.write(record))


def _laid_out(folder: RunFolder, plan: Plan, overrides: list[str], live_texts: dict[str, str]) -> Recipe:
    """Return the plan's recipe under the new layout, which must also suit the run's live edits."""
    requested, applied = edits.read_edits(folder)
    edited = copy.deepcopy(edits.recipe_table_with(plan, applied.edits + applied.pending(requested)))
    overrides = [*overrides, *(f"{key}={text}" for key, text in live_texts.items() if key != "priority")]
    keys = [recipe_file.override(edited, override) for override in overrides]
    forget_cores(edited, keys)
    layout = layout_of(recipe_file.validate(edited, folder.root.name, keys).model_dump(mode="json"))
    return recipe_file.validate(with_layout(plan.recipe_table, layout), folder.root.name, keys)


def _new_plan(
    folder: RunFolder, recipe: Recipe, demand: Demand, by: str, cluster: RunEnvironment | None
) -> Plan:
    """Run the check with the run's own interpreter, whose rlctl is the one that its next attempt gets."""
    shutil.rmtree(folder.layout_trial, ignore_errors=True)  # a daemon that died may have left the folder
    environment = Environment.read(folder.environment)
    here = bool(cluster and cluster.single_machine)
    request = {"recipe": recipe.model_dump(mode="json"), "demand": demand, "by": by, "here": here}
    try:
        run_job("layout", environment, quiet=True, folder=str(folder.root), cluster=cluster, **request)
    except RlctlError as error:
        if "No module named 'rlctl.engine.jobs.layout'" not in error.cause:
            raise
        cause = f"the run's interpreter, {environment.interpreter}, has an rlctl that cannot change a layout"
        raise BadInput(folder.root.name, cause, "Upgrade rlctl for that interpreter.") from None
    return Plan.read(RunFolder(folder.layout_trial).plan)
