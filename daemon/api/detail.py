"""All about one run: its row, its attempts, its edits, and where its time went."""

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
from rlctl.daemon.store.queries import Queries
from rlctl.rpc.reports import Attempt, Run, RunDetail
from rlctl.run import edits
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.events import Progress, Round, Worker
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, shareable

_PARTS = {
    "sampling": ("time/sample",),
    "rewarding": ("time/reward",),
    "in tools": ("time/tools",),
    "training": ("time/train", "time/score"),
    "evaluating": ("time/eval",),
    "saving": ("time/checkpoint",),
}


@dataclass
class _InFolder:
    """What a run's folder says. A folder that is gone, is damaged or hangs gives the defaults."""

    checkpoints: list[int] | None = None
    orders: edits.RequestedEdits = field(default_factory=edits.RequestedEdits)
    ledger: edits.AppliedEdits = field(default_factory=edits.AppliedEdits)
    recipe: dict[str, Any] = field(default_factory=dict)
    starting_recipe: dict[str, Any] = field(default_factory=dict)


def _read(folder: RunFolder) -> _InFolder:
    found = _InFolder()
    with contextlib.suppress(Exception):
        found.checkpoints = CheckpointFolder(folder.checkpoints).steps()
        found.orders, found.ledger = (
            edits.RequestedEdits.read(folder.requested_edits),
            edits.AppliedEdits.read(folder.applied_edits),
        )
        plan = Plan.read(folder.plan)
        found.recipe, found.starting_recipe = edits.applied(plan, found.ledger.edits), edits.applied(plan, [])
    return found


async def detail(db: Database, run: Run, *, whole: bool) -> RunDetail:
    """Unless `whole`, the recipe has only what others may see."""
    folder, stored, hang = RunFolder(Path(run.dir)), _InFolder(), ""
    try:
        stored = await folders.call(folder.root, lambda: _read(folder), folders.BRIEF_SECONDS)
    except folders.FolderHangs as error:
        hang = f"{error.place}: {error.cause}, so the recipe, edits and pins are not shown"
    run = Queries(db).run(run.id)  # it may have changed meanwhile
    if hang:
        run = msgspec.structs.replace(run, reason=f"{run.reason}\n{hang}".strip())
    (row,) = db.query("select * from runs where id = ?", [run.id])
    rows = list(db.query("select * from attempts where run = ? order by number", [run.id]))
    attempts = [
        msgspec.convert(
            one
            | {"nodes": [node["name"] for node in json.loads(one["nodes"])]}
            | ({} if one["ended_at"] else {"outcome": None}),
            Attempt,
        )
        for one in rows
    ]
    living = rows[-1]["workers"] if rows and rows[-1]["ended_at"] is None else "[]"

    def shown(recipe: dict[str, Any]) -> dict[str, Any]:
        return recipe if whole or not recipe else shareable(recipe)

    def newest(kind: type[Progress | Round]) -> Any:
        query = "select body from events where run = ? and kind = ? order by seq desc limit 1"
        found = db.execute(query, [run.id, kind.__name__.lower()]).fetchone()
        return found and msgspec.msgpack.decode(found[0], type=kind)

    return RunDetail(
        **msgspec.structs.asdict(run),
        attempts=attempts,
        checkpoints=json.loads(row["checkpoints"]) if stored.checkpoints is None else stored.checkpoints,
        pinned=stored.orders.pinned,
        workers=msgspec.json.decode(living, type=list[Worker]),
        edits=stored.ledger.edits,
        pending_edits=stored.ledger.pending(stored.orders),
        progress=newest(Progress),
        round=newest(Round),
        metric_names=curves.names(db, run.id),
        seq=db.execute("select max(seq) from events where run = ?", [run.id]).fetchone()[0],
        seconds=_account(db, row, attempts),
        recipe=shown(stored.recipe),
        starting_recipe=shown(stored.starting_recipe),
    )


def _account(db: Database, row: dict[str, Any], attempts: list[Attempt]) -> dict[str, float]:
    """The parts add up to the time in the queue and in attempts. The step under way is in `other`."""
    now = time.time()
    seconds = {
        "starting": sum(max(0, (one.running_at or one.ended_at or now) - one.started_at) for one in attempts),
        **{
            part: sum(curves.total(db, row["id"], name, row["forked_at"]) for name in names)
            for part, names in _PARTS.items()
        },
        "redone": row["redone_seconds"],
    }
    held = sum((one.ended_at or now) - one.started_at for one in attempts)
    queued = row["queued_seconds"] + (now - row["changed_at"]) * (row["state"] == "queued")
    return {"queued": queued, **seconds, "other": max(0.0, held - sum(seconds.values()))}
