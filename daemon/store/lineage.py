"""Resolves the model paths `run:NAME[@STEP|@best]` of runs that start from another run's weights."""

import contextlib
import dataclasses
from pathlib import Path

from sqlite_utils import Database

from rlctl.client.checkpoint_history import CheckpointHistory
from rlctl.daemon.store.queries import Queries
from rlctl.errors import BadInput
from rlctl.run import checkpoints
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.edits import RequestedEdits
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, SourceRun


def checkpoint_history(db: Database, run: str) -> CheckpointHistory:
    """Read a run's checkpoint history from the database. The other functions here read run folders."""
    queries = Queries(db)
    history = CheckpointHistory.read(queries.run(run), queries.events, queries.metrics)
    # A fork has its first checkpoint before any event lists it.
    (forked_at,) = db.execute("select forked_at from runs where id = ?", [history.run.id]).fetchone()
    if 0 < forked_at <= history.run.step:
        return dataclasses.replace(history, saved=history.saved | {forked_at})
    return history


def find_source(history: CheckpointHistory, which: str, *, later: bool) -> SourceRun:
    """Check that the parent has the checkpoint or, if `later`, that it will have it once it has succeeded."""
    parent = history.run
    folder = RunFolder(Path(parent.dir))
    place = f"model.path (run {parent.id})"
    plan = Plan.read(folder.plan)
    stored = CheckpointFolder(folder.checkpoints)
    is_future_step = checkpoints.is_step(which) and parent.step < int(which) <= parent.steps
    is_to_come = parent.state != "succeeded" and (is_future_step or which in ("", "best"))
    if is_to_come and later:
        if which == "best" and not plan.eval_rows:
            raise BadInput(place, "the run is not evaluated, so it has no best step", "Leave @best out.")
    elif is_to_come and not any(stored.steps()) and not any(history.saved):
        raise BadInput(place, "the run has no checkpoint", f"To wait for it, add --after {parent.id}.")
    else:
        history.choose_stored(stored, place, which)
    if plan.checkpoints_need_start:
        cause = "its checkpoints hold an adapter for the weights of yet another run or adapter"
        raise BadInput(place, cause, "Merge the two with `rlctl export`, and give that folder.")
    kind = plan.checkpoint_kind
    return SourceRun(parent.id, parent.dir, which, kind.lora, kind.is_native, kind.quantization)


def register_dependency(child: RunFolder, source: SourceRun) -> None:
    """Have the parent save, and keep, the checkpoint that the child will start from."""
    path = RunFolder(Path(source.dir)).requested_edits
    requested = RequestedEdits.read(path)
    requested.needed[child.root.name] = source.which
    requested.write(path)


def link_source_weights(child: RunFolder, parent: CheckpointHistory) -> None:
    source = Plan.read(child.plan).source
    if source and not child.start.exists():
        stored = CheckpointFolder(RunFolder(Path(source.dir)).checkpoints)
        step = parent.choose_stored(stored, f"model.path (run {source.run})", source.which)
        checkpoints.link_checkpoint(stored.path(step), child.start, checkpoints.WEIGHTS)


def unregister_dependency(child: RunFolder) -> None:
    with contextlib.suppress(FileNotFoundError):
        if source := Plan.read(child.plan).source:
            path = RunFolder(Path(source.dir)).requested_edits
            requested = RequestedEdits.read(path)
            if requested.needed.pop(child.root.name, None) is not None:
                requested.write(path)
