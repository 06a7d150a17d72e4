"""Builds the detailed report of a run: its attempts, its edits, and where its time went."""

import contextlib
import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from sqlite_utils import Database

from rlctl.daemon.files import folders
from rlctl.daemon.store import curves
from rlctl.daemon.store.access import Caller
from rlctl.daemon.store.queries import Queries
from rlctl.rpc.reports import Attempt, Run, RunDetail
from rlctl.run import edits
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.edits import AppliedEdits, RequestedEdits
from rlctl.run.events import Edit, Mirrored, Progress, Round, Worker
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, shareable

_TIME_CATEGORIES = {
    "sampling": ("time/sample",),
    "rewarding": ("time/reward",),
    "in tools": ("time/tools",),
    "training": ("time/train", "time/score"),
    "evaluating": ("time/eval",),
    "saving": ("time/checkpoint",),
}


@dataclass
class _FolderState:
    """What is read from a run's folder. A folder that is gone, is damaged or hangs gives the defaults."""

    checkpoints: list[int] | None = None
    requested: RequestedEdits = field(default_factory=RequestedEdits)
    applied: AppliedEdits = field(default_factory=AppliedEdits)
    pending_layouts: list[Edit] = field(default_factory=list)
    recipe: dict[str, Any] = field(default_factory=dict)
    starting_recipe: dict[str, Any] = field(default_factory=dict)


def _read_folder(folder: RunFolder) -> _FolderState:
    state = _FolderState()
    with contextlib.suppress(Exception):
        state.checkpoints = CheckpointFolder(folder.checkpoints).steps()
        state.requested, state.applied = edits.read_edits(folder)
        plan = Plan.read(folder.plan)
        state.pending_layouts = state.applied.pending_layouts(plan)
        state.recipe = edits.past_recipe_table(plan, state.applied.edits)
        state.starting_recipe = edits.past_recipe_table(plan, [])
    return state


async def run_detail(db: Database, run: Run, caller: Caller) -> RunDetail:
    """Report on a run. A caller who may not control the run gets only the shareable part of its recipe."""
    folder = RunFolder(Path(run.dir))
    warning = ""
    try:
        stored = await folders.call(folder.root, lambda: _read_folder(folder), folders.BRIEF_SECONDS)
    except folders.FolderHangs as error:
        stored = _FolderState()
        warning = f"{error.place}: {error.cause}, so the recipe, edits and pins are not shown"
    run = Queries(db).run(run.id)  # the run may have changed meanwhile
    if warning:
        run = msgspec.structs.replace(run, reason=f"{run.reason}\n{warning}".strip())
    (row,) = db.query("select * from runs where id = ?", [run.id])
    attempt_rows = list(db.query("select * from attempts where run = ? order by number", [run.id]))
    attempts = [_attempt_from_row(attempt_row) for attempt_row in attempt_rows]
    workers = attempt_rows[-1]["workers"] if attempts and attempts[-1].ended_at is None else "[]"

    def visible(recipe: dict[str, Any]) -> dict[str, Any]:
        return recipe if caller.may_steer(run) else shareable(recipe)

    def newest(kind: type[Mirrored | Progress | Round]) -> Any:
        query = "select body from events where run = ? and kind = ? order by seq desc limit 1"
        event_row = db.execute(query, [run.id, kind.__struct_config__.tag]).fetchone()
        return msgspec.msgpack.decode(event_row[0], type=kind) if event_row else None

    return RunDetail(
        **msgspec.structs.asdict(run),
        attempts=attempts,
        checkpoints=json.loads(row["checkpoints"]) if stored.checkpoints is None else stored.checkpoints,
        pinned=stored.requested.pinned,
        workers=msgspec.json.decode(workers, type=list[Worker]),
        edits=stored.applied.edits,
        pending_edits=stored.pending_layouts + stored.applied.pending(stored.requested),
        progress=newest(Progress),
        round=newest(Round),
        mirror=newest(Mirrored),
        metric_names=curves.metric_names(db, run.id),
        seq=db.execute("select max(seq) from events where run = ?", [run.id]).fetchone()[0],
        seconds=_time_breakdown(db, row, attempts),
        recipe=visible(stored.recipe),
        starting_recipe=visible(stored.starting_recipe),
    )


def _attempt_from_row(row: dict[str, Any]) -> Attempt:
    nodes = [node["name"] for node in json.loads(row["nodes"])]
    outcome = row["outcome"] if row["ended_at"] else None
    return msgspec.convert(row | {"nodes": nodes, "outcome": outcome}, Attempt)


def _time_breakdown(db: Database, row: dict[str, Any], attempts: list[Attempt]) -> dict[str, float]:
    """Split the run's time in the queue and in attempts by category. The current step is in `other`."""
    now = time.time()
    seconds: dict[str, float] = {"starting": 0}
    for attempt in attempts:
        seconds["starting"] += max(0, (attempt.running_at or attempt.ended_at or now) - attempt.started_at)
    for category, names in _TIME_CATEGORIES.items():
        seconds[category] = sum(curves.total(db, row["id"], name, row["forked_at"]) for name in names)
    seconds["redone"] = row["redone_seconds"]
    in_attempts = sum((attempt.ended_at or now) - attempt.started_at for attempt in attempts)
    queued = row["queued_seconds"] + (now - row["changed_at"] if row["state"] == "queued" else 0)
    return {"queued": queued, **seconds, "other": max(0.0, in_attempts - sum(seconds.values()))}
