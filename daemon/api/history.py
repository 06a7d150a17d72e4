"""A run's steps for those who follow it: each once it is whole, and word of any that were replaced."""

import msgspec
from sqlite_utils import Database

from rlctl.daemon.store import curves
from rlctl.daemon.store.queries import Queries
from rlctl.rpc import protocol
from rlctl.rpc.reports import NewSteps
from rlctl.run import events

_PAGE = 1000
_Stepped = events.Metrics | events.Rewind | events.Progress


def new_steps(db: Database, queries: Queries, request: protocol.GetNewSteps) -> NewSteps:
    """Nothing here awaits, so the steps and the number of the newest event are of one moment."""
    run = queries.run(request.run)
    touched = [] if request.after is None else _steps_of(db, run.id, ("metrics", "rewind"), request.after)
    first, names = min([request.first, *touched]), curves.names(db, run.id)
    newest = max((_newest_step(db, run.id, name) for name in names), default=-1)
    # An evaluation and a checkpoint add to a step, until the next one is under way.
    end = max([newest, *_steps_of(db, run.id, ("progress",), 0)]) if run.active else newest + 1
    until = max(first, min(end, first + _PAGE))
    steps = queries.metrics(protocol.GetMetrics(run.id, names, first), until)
    return NewSteps(steps, until, min(touched, default=None), queries.newest_seq(), run.state, until < end)


def _steps_of(db: Database, run: str, kinds: tuple[str, ...], after: int) -> list[int]:
    decode = msgspec.msgpack.Decoder(_Stepped).decode
    query = "select body from events where run = ? and kind = ? and seq > ?"
    return [decode(body).step for kind in kinds for (body,) in db.execute(query, (run, kind, after))]


def _newest_step(db: Database, run: str, name: str) -> int:
    query = "select max(step) from metrics where run = ? and name = ?"
    return int(db.execute(query, (run, name)).fetchone()[0])
