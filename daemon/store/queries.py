"""Reads runs, metrics, samples and events from the database."""

import json
import math
from collections.abc import Iterable
from typing import Any

import msgspec
from sqlite_utils import Database

from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.rpc.reports import EventPage, EventRecord, Run, Step
from rlctl.run.events import ACTIVE, Event, Sample, State
from rlctl.system.resources import Demand, Slots

_EVENT = msgspec.msgpack.Decoder(Event)
_SAMPLE = msgspec.msgpack.Decoder(Sample)


# The backlog message is appended to the reason, except in a queued run, whose reason the scheduler compares.
_REASON = "iif(backlog = '' or state = 'queued', reason, ltrim(reason || char(10) || backlog, char(10)))"
_COLUMNS = (
    f"id, name, state, {_REASON}, step, steps, dir, owner, priority, submitted_at, queued_at, reward, "
    "eval_reward, step_seconds, warnings, cpus, gpus, npus, nodes, trainers_per_node"
)
_ENDED = "('succeeded', 'failed', 'cancelled')"


def _run_from_row(row: tuple[Any, ...]) -> Run:
    """Build a `Run` from positional arguments, which is faster for tens of thousands of runs."""
    return Run(*row[:-6], warnings=row[-6].split(), demand=Demand(Slots(*row[-5:-2]), *row[-2:]))  # type: ignore[misc]


class Queries:
    def __init__(self, db: Database) -> None:
        self._db = db

    def newest_seq(self) -> int:
        """Return the newest event's sequence number, which never decreases, whatever is deleted."""
        query = "select total(seq) from sqlite_sequence where name = 'events'"
        return int(self._db.execute(query).fetchone()[0])

    def _runs(self, clause: str, *parameters: object) -> list[Run]:
        rows = self._db.execute(f"select {_COLUMNS} from runs {clause}", parameters)
        return [_run_from_row(row) for row in rows]

    def runs(self, limit: int | None = None) -> list[Run]:
        """List runs, newest first. The limit applies only to runs that have ended."""
        if limit is None:
            return self._runs("order by number desc")
        ended = f"select number from runs where state in {_ENDED} order by number desc limit ?"
        return self._runs(f"where state not in {_ENDED} or number in ({ended}) order by number desc", limit)

    def runs_in(self, *states: State) -> list[Run]:
        return self._runs("where state in (select value from json_each(?))", json.dumps(states))

    def with_backlog(self) -> list[Run]:
        return self._runs("where backlog != ''")

    def queue_entries(self) -> list[tuple[str, float, str | None]]:
        """Return each active run's id, the time when it may start, and its requested state."""
        query = "select id, not_before, wish from runs where state in (?, ?, ?) order by number"
        return self._db.execute(query, ACTIVE).fetchall()

    def dependencies(self) -> list[tuple[str, Run]]:
        """Return a pair of child id and parent for each dependency that still holds a queued run."""
        query = "select run, parent from dependencies join runs on id = run where state = 'queued'"
        pairs = self._db.execute(query).fetchall()
        parents = {id: self.run(id) for id in {parent for _, parent in pairs}}
        return [(child, parents[parent]) for child, parent in pairs]

    def unfinished_children(self, parent: str, other_children: Iterable[str]) -> list[str]:
        """Return the ids of a run's children, and of `other_children`, that have not ended."""
        children = "select run from dependencies where parent = ? union select value from json_each(?)"
        query = f"select id from runs where state not in {_ENDED} and id in ({children})"
        return [id for (id,) in self._db.execute(query, (parent, json.dumps(list(other_children))))]

    def stored_bytes(self, ids: list[str]) -> list[tuple[str, str, int]]:
        """Return each run's id, its folder, and the size of its samples and logs."""
        query = (
            "select id, dir, sample_bytes + log_bytes from runs where id in (select value from json_each(?))"
        )
        return self._db.execute(query, [json.dumps(ids)]).fetchall()

    def exists(self, id: str) -> bool:
        return self._db.execute("select 1 from runs where id = ?", [id]).fetchone() is not None

    def run(self, run: str) -> Run:
        """Find a run by id, by name (the newest run of that name), or by a unique prefix of its id."""
        for column in ("id", "name"):
            if matches := self._runs(f"where {column} = ? order by number desc limit 1", run):
                return matches[0]
        matches = self._runs("where substr(id, 1, ?) = ? limit 5", len(run), run) if run else []
        if len(matches) > 1:
            ids = " or ".join(match.id for match in matches)
            raise BadInput(run, f"it could be {ids}", "Give more of the id.")
        if not matches:
            raise BadInput(run[:200], "there is no run with this id or name", "`rlctl ls` lists the runs.")
        return matches[0]

    def metrics(self, request: protocol.GetMetrics, before: int = 2**62) -> list[Step]:
        query = "select step, name, value from metrics where run = ? and step >= ? and step < ?"
        parameters: list[object] = [self.run(request.run).id, request.from_step, before]
        if request.names is not None:
            query += " and name in (select value from json_each(?))"
            parameters.append(json.dumps(request.names))
        steps: dict[int, Step] = {}
        for step, name, value in self._db.execute(query, parameters):
            steps.setdefault(step, {"step": step})[name] = math.nan if value is None else value
        return [steps[step] for step in sorted(steps)]

    def samples(self, request: protocol.GetSamples) -> list[Sample]:
        parameters = msgspec.structs.asdict(request) | {"run": self.run(request.run).id}
        where = "run = :run and eval = :eval and replaced = 0 and not provisional"
        if request.step is not None:
            where += " and step = :step"
        elif not request.errored:
            where += f" and step = (select max(step) from samples where {where})"
        if request.errored:
            where += " and errored"
        order = "reward nulls last, id" if request.worst else "id"
        query = f"select body from samples where {where} order by {order} limit :limit offset :offset"
        samples = [_SAMPLE.decode(body) for (body,) in self._db.execute(query, parameters)]
        if request.tokens:
            return samples
        return [msgspec.structs.replace(sample, segments=[], arrays={}) for sample in samples]

    def events(self, request: protocol.GetEvents) -> EventPage:
        parameters = msgspec.structs.asdict(request)
        where = "seq > :after"
        if request.run is not None:
            parameters["run"] = self.run(request.run).id
            where += " and run = :run"
        if request.kinds:
            where += " and kind = :kind"
        order = "seq desc" if request.last else "seq"
        query = f"""select seq, run, attempt, time, body from events
            where {where} order by {order} limit :limit"""
        # There is one query for each kind, since the index is ordered only within a kind.
        pages = (self._db.execute(query, parameters | {"kind": kind}) for kind in set(request.kinds or [""]))
        rows = sorted(row for page in pages for row in page)
        rows = rows[-request.limit :] if request.last else rows[: request.limit]
        records = [
            EventRecord(seq, run, attempt, at, _EVENT.decode(body)) for seq, run, attempt, at, body in rows
        ]
        more = len(records) == request.limit and not request.last
        return EventPage(records, records[-1].seq if more else self.newest_seq(), more)
