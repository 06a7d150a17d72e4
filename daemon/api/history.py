"""Serves a run's metric history: completed steps for clients that follow it, and curves for charts."""

import asyncio

import msgspec
from sqlite_utils import Database

from rlctl.daemon.store import curves
from rlctl.daemon.store.queries import Queries
from rlctl.rpc import protocol
from rlctl.rpc.reports import Curve, NewSteps
from rlctl.run import events

_PAGE_STEPS = 1000
_Stepped = events.Metrics | events.Rewind | events.Progress


def new_steps(db: Database, request: protocol.GetNewSteps) -> NewSteps:
    """Return a page of completed steps. Nothing here awaits, so the steps and `seq` are consistent."""
    queries = Queries(db)
    run = queries.run(request.run)
    changed = [] if request.after is None else _steps_of(db, run.id, ("metrics", "rewind"), request.after)
    first = min([request.first, *changed])
    names = curves.metric_names(db, run.id)
    query = "select max(step) from metrics where run = ? and name = ?"
    newest = max((db.execute(query, (run.id, name)).fetchone()[0] for name in names), default=-1)
    # An evaluation or a checkpoint can add metrics to a step until the next step has begun.
    end = max([newest, *_steps_of(db, run.id, ("progress",), 0)]) if run.active else newest + 1
    until = max(first, min(end, first + _PAGE_STEPS))
    steps = queries.metrics(protocol.GetMetrics(run.id, names, first), until)
    return NewSteps(steps, until, min(changed, default=None), queries.newest_seq(), run.state, until < end)


async def get_curves(db: Database, request: protocol.GetCurves) -> list[Curve]:
    runs = [Queries(db).run(name) for name in request.runs]
    binned = []
    for run in runs:
        last = run.step if request.last is None else request.last
        for name in request.names:
            binned.append(curves.curve(db, run.id, name, request.first, last, request.points))
        await asyncio.sleep(0)
    return binned


def _steps_of(db: Database, run: str, kinds: tuple[str, ...], after: int) -> list[int]:
    decode = msgspec.msgpack.Decoder(_Stepped).decode
    query = "select body from events where run = ? and kind = ? and seq > ?"
    return [decode(body).step for kind in kinds for (body,) in db.execute(query, (run, kind, after))]
