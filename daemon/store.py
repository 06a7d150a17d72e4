"""Writing the record: runs, attempts and events in SQLite. The daemon is the only writer."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from sqlite_utils import Database

from rlctl import events
from rlctl.daemon.migrations import migrations
from rlctl.errors import RlctlError
from rlctl.journal import Entry
from rlctl.plan import Plan


def open_database(path: Path) -> Database:
    db = Database(path)
    db.enable_wal()
    db.execute("pragma foreign_keys = on")
    known = {step.name for step in migrations.pending(Database(memory=True))}
    if any(step.name not in known for step in migrations.applied(db)):
        raise RlctlError(
            str(path), "it was written by a newer rlctl", "Upgrade rlctl, or use another RLCTL_HOME."
        )
    migrations.apply(db)
    return db


class Store:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add_run(self, folder: Path, plan: Plan) -> None:
        now = time.time()
        row = {
            "id": folder.name,
            "name": plan.name,
            "dir": str(folder),
            "state": "queued",
            "steps": plan.steps,
        }
        row |= {"cpus": plan.demand.cpus, "gpus": plan.demand.gpus, "submitted_at": now, "queued_at": now}
        with self._db.atomic():
            self._db.table("runs").insert(row)
            self._add_event(folder.name, 0, now, events.Changed("queued"))

    def set_state(self, run: str, state: events.State, reason: str = "") -> None:
        with self._db.atomic():
            self._update_run(run, state=state, reason=reason)
            self._add_event(run, self.last_attempt(run), time.time(), events.Changed(state, reason))

    def requeue(self, run: str) -> None:
        with self._db.atomic():
            self._update_run(run, queued_at=time.time())
            self.set_state(run, "queued")

    def set_wish(self, run: str, wish: events.State) -> None:
        with self._db.atomic():
            self._update_run(run, wish=wish)

    def wish(self, run: str) -> events.State | None:
        wish: events.State | None = self._one("select wish from runs where id = ?", run)
        return wish

    def last_attempt(self, run: str) -> int:
        return int(self._one("select coalesce(max(number), 0) from attempts where run = ?", run))

    def begin_attempt(self, run: str) -> int:
        number = self.last_attempt(run) + 1
        with self._db.atomic():
            self._db.table("attempts").insert({"run": run, "number": number, "started_at": time.time()})
            self.set_state(run, "starting")
        return number

    def end_attempt(self, run: str, attempt: int, end: events.Ended) -> None:
        with self._db.atomic():
            fields = {"outcome": end.state, "cause": end.reason, "traceback": end.traceback}
            self._update_attempt(run, attempt, ended_at=time.time(), **fields)
            self._update_run(run, wish=None)
            self.set_state(run, end.state, end.reason)

    def last_word(self, run: str, attempt: int) -> events.Ended | None:
        """How the driver said that it ended, if it did."""
        query = (
            "select outcome, cause, traceback from attempts where run = ? and number = ? and outcome not null"
        )
        row = self._db.execute(query, (run, attempt)).fetchone()
        return events.Ended(*row) if row else None

    def journal_offset(self, run: str, attempt: int) -> int:
        return int(
            self._one("select journal_offset from attempts where run = ? and number = ?", run, attempt)
        )

    def take_in(self, run: str, attempt: int, entries: Iterable[Entry]) -> int:
        """The entries and the journal's new offset go in together, so each is taken in exactly once."""
        count = 0
        with self._db.atomic():
            for entry in entries:
                self._add_event(run, attempt, entry.time, self._apply(run, attempt, entry.event))
                self._update_attempt(run, attempt, journal_offset=entry.end)
                count += 1
        return count

    def _apply(self, run: str, attempt: int, event: events.Event) -> events.Event:
        """Bring the tables up to date with an event, and return it as clients get it."""
        match event:
            case events.Started(workers):
                self._update_attempt(run, attempt, workers=msgspec.json.encode(workers).decode())
                self.set_state(run, "running")
            case events.Rewind(step):
                self._db.execute("delete from metrics where run = ? and step >= ?", (run, step))
                self._db.execute("update samples set replaced = 1 where run = ? and step >= ?", (run, step))
                self._summarise(run)
            case events.Metrics(step, values):
                rows = [(run, name, step, value) for name, value in values.items()]
                self._db.conn.executemany("insert or replace into metrics values (?, ?, ?, ?)", rows)
                self._summarise(run)
            case events.Samples(step, samples):
                self._db.conn.executemany(
                    "insert into samples (run, attempt, step, eval, reward, body) values (?, ?, ?, ?, ?, ?)",
                    [
                        (run, attempt, step, one.eval, one.reward, msgspec.msgpack.encode(one))
                        for one in samples
                    ],
                )
                return events.Samples(step, [])
            case events.Checkpoints(steps):
                self._update_run(run, checkpoints=msgspec.json.encode(steps).decode())
            case events.Ended(state, reason, traceback):
                # The run's state waits until its processes are gone.
                self._update_attempt(run, attempt, outcome=state, cause=reason, traceback=traceback)
        return event

    def _summarise(self, run: str) -> None:
        """Copy the newest figures to the run's own row, so that listing runs reads no other table."""

        def newest(column: str, name: str, count: int = 1) -> Any:
            rows = f"select {column} as it from metrics where run = ? and name = ? order by step desc limit ?"
            return self._one(f"select avg(it) from ({rows})", run, name, count)

        self._update_run(
            run,
            step=int(newest("step", "time/step") or 0),
            reward=newest("value", "reward/mean"),
            eval_reward=newest("value", "eval/reward"),
            step_seconds=newest("value", "time/step", 10),
        )

    def _add_event(self, run: str, attempt: int, at: float, event: events.Event) -> None:
        self._db.execute(
            "insert into events (run, attempt, time, kind, body) values (?, ?, ?, ?, ?)",
            (run, attempt, at, event.__struct_config__.tag, msgspec.msgpack.encode(event)),
        )

    def _update_run(self, run: str, **fields: object) -> None:
        changes = ", ".join(f"{name} = :{name}" for name in fields)
        self._db.execute(f"update runs set {changes} where id = :id", {**fields, "id": run})

    def _update_attempt(self, run: str, attempt: int, **fields: object) -> None:
        changes = ", ".join(f"{name} = :{name}" for name in fields)
        query = f"update attempts set {changes} where run = :run and number = :number"
        self._db.execute(query, {**fields, "run": run, "number": attempt})

    def _one(self, query: str, *parameters: object) -> Any:
        return self._db.execute(query, parameters).fetchone()[0]
