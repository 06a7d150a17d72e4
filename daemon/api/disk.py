"""Freeing disk on request: removing runs, and pruning the checkpoints of those that are not running."""

import contextlib
import functools
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from rlctl.daemon.files import folders
from rlctl.daemon.hooks.trackers import Tracking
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
from rlctl.run.events import Checkpoints, Steered
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, Source
from rlctl.system.files import disk_use
from rlctl.system.locks import is_locked


class Disk:
    def __init__(self, store: Store, queries: Queries, tracking: Tracking, supervisor: Supervisor) -> None:
        self._store, self._queries, self._tracking, self._supervisor = store, queries, tracking, supervisor

    async def use(self, ids: Iterable[str]) -> dict[str, int]:
        sizes = {}
        for id, dir, stored in self._queries.stored_bytes(list(ids)):
            sizes[id] = stored + await folders.call_long(Path(dir), functools.partial(disk_use, Path(dir)))
        return sizes

    async def remove(self, run: Run, by: str) -> None:
        """The files go before the rows, since the database's disk may be full. If this is cut short, the
        run is still listed, and can be removed again."""
        if run.active:
            raise BadInput(run.id, f"the run is {run.state}", f"End it first: rlctl cancel {run.id}")
        self._store.being_removed.add(run.id)
        try:
            await self._remove(run, by)
        finally:
            self._store.being_removed.remove(run.id)

    async def _remove(self, run: Run, by: str) -> None:
        folder = RunFolder(Path(run.dir))
        needy, source = await folders.call(folder.root, lambda: _relations(folder))
        if children := self._queries.waiting_for(run.id, needy):
            raise BadInput(run.id, f"these runs wait for it: {', '.join(children)}", "Cancel them first.")
        if source:
            with contextlib.suppress(Exception):
                await folders.call(Path(source.dir), lambda: lineage.forget_need(folder))
        doomed = folder.root.with_name(f"removed-{run.id}")

        def withdraw() -> None:
            with contextlib.suppress(FileNotFoundError):
                folder.root.rename(doomed)

        await folders.call(folder.root, withdraw)
        await folders.call_long(folder.root, lambda: shutil.rmtree(doomed, ignore_errors=True))
        await self._store.delete_history(run.id)
        self._store.write(lambda: self._store.remove(run.id, by))
        await self._tracking.end(run.id)
        # In its last moment, a tracker may have made the folder again.
        await folders.call_long(folder.root, lambda: shutil.rmtree(folder.root, ignore_errors=True))

    async def prune(self, caller: Caller, request: protocol.Prune) -> list[Pruned]:
        ids = [await self._named(caller, name) for name in request.runs]
        pruned = []
        for id in ids or [run.id for run in self._queries.runs() if run.owner == caller.name]:
            async with self._supervisor.lock(id):  # the run's state decides which checkpoints it needs
                if self._queries.exists(id):
                    pruned += await self._prune(self._queries.run(id), request, caller.name)
        return pruned

    async def _prune(self, run: Run, request: protocol.Prune, by: str) -> list[Pruned]:
        root = Path(run.dir)
        kept = CheckpointFolder(RunFolder(root).checkpoints)

        def withdraw() -> tuple[list[int], list[Pruned], list[Path]]:
            """One access, so that no attempt is launched between the look at the driver and the renames."""
            if _has_a_driver(run):
                return [], [], []
            steps, debris = _unwanted(run, kept, request), [*kept.leftovers(), *kept.root.glob("damaged-*")]
            pruned = [Pruned(run.id, path.name, disk_use(path)) for path in [*map(kept.path, steps), *debris]]
            return steps, pruned, [] if request.dry else [*debris, *map(kept.withdraw, steps)]

        steps, pruned, doomed = await folders.call(root, withdraw)
        for path in doomed:  # before the record is written, since the database's disk may be full
            await folders.call_long(root, functools.partial(shutil.rmtree, path, ignore_errors=True))
        if doomed:
            left = await folders.call(root, kept.steps)

            def record() -> None:
                self._store.update(run.id, checkpoints=json.dumps(left))
                self._store.add_event(run.id, Steered(by, "prune", f"steps {steps}"))
                self._store.add_event(run.id, Checkpoints(left))

            self._store.write(record)
        return pruned

    async def _named(self, caller: Caller, name: str) -> str:
        caller.require_own(run := self._queries.run(name))
        if await folders.call(Path(run.dir), lambda: _has_a_driver(run)):
            raise BadInput(
                run.id, "the run is running", f"Lower what it keeps: rlctl set {run.id} checkpoint.keep=1"
            )
        return run.id


def _relations(folder: RunFolder) -> tuple[list[str], Source | None]:
    """The runs that need this run's checkpoints, and the run that it starts from."""
    needy: list[str] = []
    source = None
    with contextlib.suppress(Exception):  # a folder that is damaged must be removable
        needy = list(edits.RequestedEdits.read(folder.requested_edits).needed)
    with contextlib.suppress(Exception):
        source = Plan.read(folder.plan).source
    return needy, source


def _has_a_driver(run: Run) -> bool:
    """A run stays `running` for a moment after its driver has ended."""
    return run.state == "starting" or (run.state == "running" and is_locked(RunFolder(Path(run.dir)).lock))


def _unwanted(run: Run, kept: CheckpointFolder, request: protocol.Prune) -> list[int]:
    if not (manifests := kept.manifests()):
        return []
    folder = RunFolder(Path(run.dir))
    orders, ledger = (
        edits.RequestedEdits.read(folder.requested_edits),
        edits.AppliedEdits.read(folder.applied_edits),
    )
    rules, spared = edits.recipe_with(Plan.read(folder.plan), []).checkpoint, orders.spared
    if request.all:
        rules.keep_best, rules.keep_every_steps = 0, None
    else:
        spared |= ledger.held_steps
    rules.keep = request.keep
    unfinished = run.state not in ("succeeded", "cancelled") or (
        run.state == "succeeded" and run.step < run.steps
    )
    wanted = checkpoints.worth_keeping(manifests, orders.widen(rules), spared, unfinished=unfinished)
    return [one.step for one in manifests if one.step not in wanted]
