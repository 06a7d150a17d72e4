"""Frees disk space on request, by removing runs or by pruning the checkpoints of runs that are not
running."""

import contextlib
import functools
import json
from collections.abc import Iterable
from pathlib import Path

from rlctl.daemon.files import folders
from rlctl.daemon.hooks.trackers import TrackerSupervisor
from rlctl.daemon.scheduling.supervisor import Supervisor
from rlctl.daemon.store import lineage
from rlctl.daemon.store.access import Caller
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.writer import Store
from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.rpc.reports import Pruned, Run
from rlctl.run import checkpoints, edits
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.events import Checkpoints, UserAction
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, SourceRun
from rlctl.system.files import disk_use
from rlctl.system.locks import is_locked


class Disk:
    def __init__(
        self, store: Store, queries: Queries, trackers: TrackerSupervisor, supervisor: Supervisor
    ) -> None:
        self._store = store
        self._queries = queries
        self._trackers = trackers
        self._supervisor = supervisor

    async def usage(self, ids: Iterable[str]) -> dict[str, int]:
        sizes = {}
        for id, dir, stored in self._queries.stored_bytes(list(ids)):
            sizes[id] = stored + await folders.call_long(Path(dir), functools.partial(disk_use, Path(dir)))
        return sizes

    async def remove(self, run: Run, by: str) -> str:
        """Delete a run's files and then its rows, in that order since the database's disk may be full. If
        this is interrupted, the run is still listed, and can be removed again."""
        if run.active:
            raise BadInput(run.id, f"the run is {run.state}", f"End it first: rlctl cancel {run.id}")
        self._store.being_removed.add(run.id)
        try:
            await self._remove(run, by)
        finally:
            self._store.being_removed.remove(run.id)
        return run.id

    async def _remove(self, run: Run, by: str) -> None:
        folder = RunFolder(Path(run.dir))
        dependents, source = await folders.call(folder.root, lambda: _relations(folder))
        if children := self._queries.unfinished_children(run.id, dependents):
            raise BadInput(run.id, f"these runs wait for it: {', '.join(children)}", "Cancel them first.")
        if source:
            with contextlib.suppress(Exception):
                await folders.call(Path(source.dir), lambda: lineage.unregister_dependency(folder))
        trash = folder.root.with_name(f"removed-{run.id}")

        def withdraw() -> None:
            with contextlib.suppress(FileNotFoundError):
                folder.root.rename(trash)

        await folders.call(folder.root, withdraw)
        await folders.delete_tree(folder.root, trash)
        await self._store.delete_history(run.id)
        self._store.write(lambda: self._store.remove(run.id, by))
        await self._trackers.stop_trackers(run.id)
        # In its last moment, a tracker may have made the folder again.
        await folders.delete_tree(folder.root, folder.root)

    async def prune(self, caller: Caller, request: protocol.Prune) -> list[Pruned]:
        ids = [await self._prunable_id(caller, name) for name in request.runs]
        pruned = []
        for id in ids or [run.id for run in self._queries.runs() if run.owner == caller.name]:
            async with self._supervisor.lock(id):  # the run's state decides which checkpoints it needs
                if self._queries.exists(id):
                    pruned += await self._prune(self._queries.run(id), request, caller.name)
        return pruned

    async def _prune(self, run: Run, request: protocol.Prune, by: str) -> list[Pruned]:
        root = Path(run.dir)
        stored = CheckpointFolder(RunFolder(root).checkpoints)

        def withdraw() -> tuple[list[int], list[Pruned], list[Path]]:
            """This is one access, so that no attempt starts between the driver check and the renames."""
            if _has_a_driver(run):
                return [], [], []
            steps = _steps_to_prune(run, stored, request)
            debris = [*stored.leftovers(), *stored.root.glob("damaged-*")]
            paths = [stored.path(step) for step in steps] + debris
            pruned = [Pruned(run.id, path.name, disk_use(path)) for path in paths]
            return steps, pruned, [] if request.dry else debris + [stored.withdraw(step) for step in steps]

        steps, pruned, trash = await folders.call(root, withdraw)
        for path in trash:  # before the database is written, since its disk may be full
            await folders.delete_tree(root, path)
        if trash:
            remaining = await folders.call(root, stored.steps)

            def record() -> None:
                self._store.update(run.id, checkpoints=json.dumps(remaining))
                self._store.add_event(run.id, UserAction(by, "prune", f"steps {steps}"))
                self._store.add_event(run.id, Checkpoints(remaining))

            self._store.write(record)
        return pruned

    async def _prunable_id(self, caller: Caller, name: str) -> str:
        run = self._queries.run(name)
        caller.require_owner(run)
        if await folders.call(Path(run.dir), lambda: _has_a_driver(run)):
            fix = f"Lower what it keeps: rlctl set {run.id} checkpoint.keep=1"
            raise BadInput(run.id, "the run is running", fix)
        return run.id


def _relations(folder: RunFolder) -> tuple[list[str], SourceRun | None]:
    """Return the ids of the runs that need this run's checkpoints, and the run that it starts from."""
    dependents: list[str] = []
    source = None
    with contextlib.suppress(Exception):  # a folder that is damaged must be removable
        dependents = list(edits.RequestedEdits.read(folder.requested_edits).needed)
    with contextlib.suppress(Exception):
        source = Plan.read(folder.plan).source
    return dependents, source


def _has_a_driver(run: Run) -> bool:
    """Check the driver's lock too, since a run stays `running` for a moment after its driver has ended."""
    return run.state == "starting" or (run.state == "running" and is_locked(RunFolder(Path(run.dir)).lock))


def _steps_to_prune(run: Run, stored: CheckpointFolder, request: protocol.Prune) -> list[int]:
    manifests = stored.manifests()
    if not manifests:
        return []
    folder = RunFolder(Path(run.dir))
    requested, applied = edits.read_edits(folder)
    rules = edits.recipe_with(Plan.read(folder.plan), []).checkpoint
    rules.keep = request.keep
    spared = requested.spared
    if request.all:
        rules.keep_best = 0
        rules.keep_every_steps = None
    else:
        spared |= applied.held_steps
    finished = run.state == "cancelled" or (run.state == "succeeded" and run.step >= run.steps)
    keep = checkpoints.steps_to_keep(
        manifests, requested.retention_rules(rules), spared, unfinished=not finished
    )
    return [manifest.step for manifest in manifests if manifest.step not in keep]
