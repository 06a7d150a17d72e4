"""Runs that start from another run's weights, by a model path `run:NAME[@STEP|@best]`."""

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
from rlctl.run.plan import Plan, Source


def checkpoint_history(db: Database, run: str) -> CheckpointHistory:
    """This reads the database, and the other functions here read run folders."""
    queries = Queries(db)
    history = CheckpointHistory.read(queries.run(run), queries.events, queries.metrics)
    # A fork has its first checkpoint before any event lists it.
    (forked_at,) = db.execute("select forked_at from runs where id = ?", [history.run.id]).fetchone()
    if 0 < forked_at <= history.run.step:
        return dataclasses.replace(history, saved=history.saved | {forked_at})
    return history


def find_source(history: CheckpointHistory, which: str, *, later: bool) -> Source:
    """If `later`, it is enough that the parent will have the checkpoint when it has succeeded."""
    parent = history.run
    folder, place = RunFolder(Path(parent.dir)), f"model.path (run {parent.id})"
    plan, kept = Plan.read(folder.plan), CheckpointFolder(folder.checkpoints)
    lora = plan.recipe.lora.model_dump()
    to_come = checkpoints.is_step(which) and parent.step < int(which) <= parent.steps
    if not later or parent.state == "succeeded" or not (to_come or which in ("", "best")):
        unsaved = not any(kept.steps()) and not any(history.saved)
        if not later and parent.state != "succeeded" and unsaved and (to_come or which in ("", "best")):
            raise BadInput(place, "the run has no checkpoint", f"To wait for it, add --after {parent.id}.")
        history.choose_stored(kept, place, which)
    elif which == "best" and not plan.eval_rows:
        raise BadInput(place, "the run is not evaluated, so it has no best step", "Leave @best out.")
    if plan.source and lora.get("rank"):
        cause = "its checkpoints hold an adapter for yet another run's weights"
        raise BadInput(place, cause, "Merge the two with `rlctl export`, and give that folder.")
    return Source(parent.id, parent.dir, which, lora)


def add_need(child: RunFolder, source: Source) -> None:
    """Have the parent save, and keep, what the child will start from."""
    path = RunFolder(Path(source.dir)).requested_edits
    orders = RequestedEdits.read(path)
    orders.needed[child.root.name] = source.which
    orders.write(path)


def take_source(child: RunFolder, parent: CheckpointHistory) -> None:
    if (source := Plan.read(child.plan).source) and not child.start.exists():
        kept = CheckpointFolder(RunFolder(Path(source.dir)).checkpoints)
        place = f"model.path (run {source.run})"
        step = parent.choose_stored(kept, place, source.which)
        checkpoints.share(kept.path(step), child.start, checkpoints.WEIGHTS)


def forget_need(child: RunFolder) -> None:
    with contextlib.suppress(FileNotFoundError):
        if source := Plan.read(child.plan).source:
            orders = RequestedEdits.read(path := RunFolder(Path(source.dir)).requested_edits)
            if orders.needed.pop(child.root.name, None) is not None:
                orders.write(path)
