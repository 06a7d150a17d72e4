"""Reading the record."""

import json
import math
from typing import Any

import msgspec
from sqlite_utils import Database

from rlctl import protocol
from rlctl.errors import BadInput
from rlctl.events import Event, Sample, State, Worker
from rlctl.machine import Slots
from rlctl.protocol import Attempt, Record, Records, Run, RunDetail

_EVENT = msgspec.msgpack.Decoder(Event)
_SAMPLE = msgspec.msgpack.Decoder(Sample)


def _run_fields(row: dict[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in Run.__struct_fields__ if name != "demand"} | {
        "demand": Slots(row["cpus"], row["gpus"])
    }


class Queries:
    def __init__(self, db: Database) -> None:
        self._db = db

    def newest_seq(self) -> int:
        return int(self._db.execute("select coalesce(max(seq), 0) from events").fetchone()[0])

    def runs(self) -> list[Run]:
        """Newest first."""
        return [Run(**_run_fields(row)) for row in self._db.query("select * from runs order by number desc")]

    def runs_in(self, *states: State) -> list[Run]:
        """In the order in which they were queued."""
        query = (
            "select * from runs where state in (select value from json_each(?)) order by queued_at, number"
        )
        return [Run(**_run_fields(row)) for row in self._db.query(query, [json.dumps(states)])]

    def exists(self, id: str) -> bool:
        return self._db.execute("select 1 from runs where id = ?", [id]).fetchone() is not None

    def _row(self, run: str) -> dict[str, Any]:
        """By id, by name (the newest of that name), or by a unique start of an id."""
        for condition in ("id = :run", "name = :run"):
            query = f"select * from runs where {condition} order by number desc limit 1"
            if rows := list(self._db.query(query, {"run": run})):
                return rows[0]
        query = "select * from runs where :run != '' and substr(id, 1, length(:run)) = :run limit 5"
        rows = list(self._db.query(query, {"run": run}))
        if len(rows) > 1:
            raise BadInput(
                run, f"it could be {' or '.join(row['id'] for row in rows)}", "Give more of the id."
            )
        if not rows:
            raise BadInput(run, "there is no run with this id or name", "`rlctl ls` lists the runs.")
        return rows[0]

    def run(self, run: str) -> Run:
        return Run(**_run_fields(self._row(run)))

    def detail(self, run: str) -> RunDetail:
        row = self._row(run)
        attempts = list(self._db.query("select * from attempts where run = ? order by number", [row["id"]]))
        living = attempts[-1]["workers"] if attempts and attempts[-1]["ended_at"] is None else "[]"
        return RunDetail(
            **_run_fields(row),
            attempts=[msgspec.convert(attempt, Attempt) for attempt in attempts],
            checkpoints=json.loads(row["checkpoints"]),
            workers=msgspec.json.decode(living, type=list[Worker]),
        )

    def metrics(self, request: protocol.GetMetrics) -> list[dict[str, float]]:
        query = "select step, name, value from metrics where run = ? and step >= ?"
        parameters: list[object] = [self._row(request.run)["id"], request.from_step]
        if request.names is not None:
            query += " and name in (select value from json_each(?))"
            parameters.append(json.dumps(request.names))
        steps: dict[int, dict[str, float]] = {}
        for step, name, value in self._db.execute(query, parameters):
            steps.setdefault(step, {"step": step})[name] = math.nan if value is None else value
        return [steps[step] for step in sorted(steps)]

    def samples(self, request: protocol.GetSamples) -> list[Sample]:
        parameters = msgspec.structs.asdict(request) | {"run": self._row(request.run)["id"]}
        where = "run = :run and eval = :eval and replaced = 0"
        if request.step is not None:
            where += " and step = :step"
        elif not request.errored:
            where += f" and step = (select max(step) from samples where {where})"
        if request.errored:
            where += " and reward is null"
        order = "reward nulls last, id" if request.worst else "id"
        query = f"select body from samples where {where} order by {order} limit :limit offset :offset"
        samples = [_SAMPLE.decode(body) for (body,) in self._db.execute(query, parameters)]
        return (
            samples
            if request.tokens
            else [msgspec.structs.replace(one, segments=[], arrays={}) for one in samples]
        )

    def events(self, request: protocol.GetEvents) -> Records:
        parameters = msgspec.structs.asdict(request)
        where = "seq > :after" + (" and kind = :kind" if request.kind else "")
        if request.run is not None:
            where += " and run = :run"
            parameters["run"] = self._row(request.run)["id"]
        order = "seq desc" if request.last else "seq"
        query = (
            f"select seq, run, attempt, time, body from events where {where} order by {order} limit :limit"
        )
        rows = sorted(self._db.execute(query, parameters))
        records = [
            Record(seq, run, attempt, time, _EVENT.decode(body)) for seq, run, attempt, time, body in rows
        ]
        more = len(records) == request.limit and not request.last
        return Records(records, records[-1].seq if more else self.newest_seq(), more)
