"""Writing the record of runs and attempts in SQLite. The daemon is the only writer."""

import asyncio
import functools
import json
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from sqlite_utils import Database

from rlctl.daemon.store import curves
from rlctl.daemon.store.migrations import migrations
from rlctl.daemon.store.reserve import DatabaseFull, Reserve
from rlctl.daemon.store.transitions import RequestedAction, Transition
from rlctl.errors import RlctlError
from rlctl.run import events
from rlctl.run.plan import Plan
from rlctl.system.files import private_file
from rlctl.system.resources import Node

log = logging.getLogger(__name__)

T = TypeVar("T")
_WISHES = ("queued", "paused", "cancelled")  # a later one outweighs an earlier one
_OF_A_RUN = ("samples", "metrics", "blocks", "events", "notices", "trackers", "attempts", "dependencies")
_ROWS_AT_ONCE = 200
# The tables in which one run can have gigabytes, and the columns that tell its rows apart.
_LARGE_TABLES = {"samples": "id", "events": "seq", "metrics": "name, step", "blocks": "name, step"}


def open_database(path: Path) -> Database:
    db = Database(private_file(path))
    Reserve(path).spend_on(lambda: _prepare(db, path))
    return db


def _prepare(db: Database, path: Path) -> None:
    db.enable_wal()
    db.execute("pragma temp_store = memory")  # /tmp may be on the disk that is full
    db.execute("pragma foreign_keys = on")
    db.execute(f"pragma journal_size_limit = {2**26}")
    known = {step.name for step in migrations.pending(Database(memory=True))}
    if any(step.name not in known for step in migrations.applied(db)):
        raise RlctlError(
            str(path), "it was written by a newer rlctl", "Upgrade rlctl, or use another RLCTL_HOME."
        )
    migrations.apply(db)


async def persistently(write: Callable[[], T]) -> T:
    """A database that is locked, or on a full disk, is no reason to end a run: the journal can wait."""
    warned = False
    while True:
        try:
            return write()
        except (sqlite3.OperationalError, DatabaseFull) as error:
            if not warned:
                log.warning("the database cannot be written (%s); trying again", error)
            warned = True
            await asyncio.sleep(2)


class Store:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.news = asyncio.Event()
        """Set by each new event."""
        self.being_removed: set[str] = set()
        """The runs that are still listed while their files and history are deleted."""
        self.reserve = Reserve(Path(self.one("select file from pragma_database_list where name = 'main'")))

    def write(self, transaction: Callable[[], T]) -> T:
        """Commit a small transaction, even on a full disk. `transaction` may be called more than once."""

        def commit() -> T:
            with self.db.atomic():
                return transaction()

        return self.reserve.spend_on(commit)

    def has_room(self) -> bool:
        """Whether samples, metrics and logs may be written. Pages that deleted rows have freed count."""
        lacking = self.reserve.refill()
        return not lacking or self.one("pragma freelist_count") * self.one("pragma page_size") >= lacking

    def add_run(
        self, folder: Path, plan: Plan, owner: str, priority: int = 0, parents: Iterable[str] = ()
    ) -> None:
        now, run, demand, notify = time.time(), folder.name, plan.demand, plan.recipe.notify
        hooks = {"webhook": notify.webhook or notify.webhook_secret, "command": notify.command}
        tracking = plan.recipe.tracking
        row = {"id": run, "name": plan.name, "dir": str(folder), "state": "queued", "steps": plan.steps}
        row |= {
            "owner": owner,
            "priority": priority,
            "hooks": json.dumps([hook for hook in hooks if hooks[hook]]),
        }
        row |= {"nodes": demand.nodes, "trainers_per_node": demand.trainers_per_node}
        row |= msgspec.structs.asdict(demand.each) | dict.fromkeys(
            ("submitted_at", "queued_at", "changed_at"), now
        )
        with self.db.atomic():
            self.db.execute(f"insert into runs ({', '.join(row)}) values (:{', :'.join(row)})", row)
            self.db.conn.executemany(
                "insert or ignore into dependencies values (?, ?)", [(run, one) for one in parents]
            )
            self.db.conn.executemany(
                "insert into trackers (run, name) values (?, ?)", [(run, name) for name in tracking.trackers]
            )
            self.add_event(run, events.Changed("queued"))

    def inherit(self, run: str, parent: str, step: int) -> None:
        """Give a fork its parent's metrics, and the checkpoint that it starts from."""
        with self.db.atomic():
            query = "insert into metrics select ?, name, step, value from metrics where run = ? and step <= ?"
            self.db.execute(query, (run, parent, step))
            curves.roll_up(self.db, run, 0, step + 1)
            self.update(run, forked_at=step, checkpoints=json.dumps([step]))
            self.summarise(run)

    async def delete_history(self, run: str) -> None:
        """Delete the bulk of a run's rows before `remove`. In one transaction, the WAL could need as much
        room as the rows take, and requests would wait.
        """
        for table, key in _LARGE_TABLES.items():
            chosen = f"select {key} from {table} where run = :run limit {_ROWS_AT_ONCE}"
            owned = "run = :run and" if table in ("metrics", "blocks") else ""
            delete = functools.partial(
                self.db.execute, f"delete from {table} where {owned} ({key}) in ({chosen})", {"run": run}
            )
            while self.write(delete).rowcount:
                await asyncio.sleep(0)

    def remove(self, run: str, by: str) -> None:
        with self.db.atomic():
            for table in _OF_A_RUN:
                self.db.execute(f"delete from {table} where run = ?", [run])
            self.db.execute("delete from dependencies where parent = ?", [run])
            self.db.execute("delete from runs where id = ?", [run])
            self.add_event(run, events.Steered(by, "rm"))

    def set_state(self, run: str, state: events.State, reason: str = "", at: float | None = None) -> None:
        at = at or time.time()
        with self.db.atomic():
            self.db.execute(
                "update runs set queued_seconds = queued_seconds + (state = 'queued') * (:at - changed_at), "
                "changed_at = :at, state = :state, reason = :reason where id = :run",
                {"run": run, "at": at, "state": state, "reason": reason},
            )
            seq = self.add_event(run, events.Changed(state, reason), at=at)
            if state not in events.ACTIVE:
                self.add_notice(run, f"state {seq}", {"event": state, "reason": reason})

    def set_reasons(self, reasons: Mapping[str, str], announced: Iterable[str]) -> None:
        """Why queued runs wait. That changes for thousands at a time, so only some get an event."""
        with self.db.atomic():
            self.db.conn.executemany(
                "update runs set reason = ? where id = ?", [(reasons[run], run) for run in reasons]
            )
            for run in announced:
                self.add_event(run, events.Changed("queued", reasons[run]))

    def backlog(self, run: str) -> str:
        return str(self.one("select backlog from runs where id = ?", run))

    def set_backlog(self, run: str, text: str) -> None:
        """Say why a part of the run's journals is not recorded yet. Empty text says that all of it is."""

        def record() -> None:
            self.update(run, backlog=text)
            level: events.Level = "warning" if text else "info"
            self.add_event(run, events.Log("daemon", level, text or "the record has caught up with the run"))

        if text != self.backlog(run):
            self.write(record)

    def requeue(self, run: str) -> None:
        with self.db.atomic():
            self.update(run, queued_at=time.time(), failures=0, not_before=0)
            self.set_state(run, "queued")

    def release(self, run: str) -> None:
        """Its parents have succeeded. Only now does it take a place in the queue."""
        with self.db.atomic():
            self.db.execute("delete from dependencies where run = ?", [run])
            self.update(run, queued_at=time.time())

    def set_wish(self, run: str, wish: RequestedAction) -> None:
        if not (earlier := self.wish(run)) or _WISHES.index(wish.state) > _WISHES.index(earlier.state):
            self.update(run, wish=wish.state, wish_reason=wish.reason)

    def wish(self, run: str) -> RequestedAction | None:
        state, reason = self.db.execute("select wish, wish_reason from runs where id = ?", [run]).fetchone()
        return RequestedAction(state, reason) if state else None

    def last_attempt(self, run: str) -> int:
        return int(self.one("select coalesce(max(number), 0) from attempts where run = ?", run))

    def begin_attempt(self, run: str, nodes: list[Node]) -> int:
        number = self.last_attempt(run) + 1
        with self.db.atomic():
            self.db.execute(
                "insert into attempts (run, number, started_at, nodes) values (?, ?, ?, ?)",
                (run, number, time.time(), msgspec.json.encode(nodes).decode()),
            )
            self.set_state(run, "starting")
        return number

    def note_ending(self, run: str, attempt: int, end: events.Ended) -> None:
        fields = {"cause": end.cause, "reason": end.reason, "traceback": end.traceback, "blamed": end.node}
        self.update_attempt(run, attempt, outcome=end.state, **fields)

    def last_word(self, run: str, attempt: int) -> events.Ended | None:
        """How the driver said that it ended, if it did."""
        query = "select outcome, reason, traceback, cause, blamed from attempts where run = ? and number = ?"
        row = self.db.execute(query, (run, attempt)).fetchone()
        return events.Ended(*row) if row[0] else None

    def end_attempt(self, run: str, attempt: int, sequel: Transition, at: float) -> None:
        with self.db.atomic():
            self.note_ending(run, attempt, sequel.attempt)
            self.update_attempt(run, attempt, ended_at=at)
            self.drop_progress(run)
            if sequel.attempt.state in ("failed", "cancelled"):  # the step that it was in
                query = "select max(0, ? - progress_at) from attempts where run = ? and number = ?"
                self.add_to(run, redone_seconds=self.one(query, at, run, attempt) or 0)
            self.update(run, wish=None, failures=sequel.failures, not_before=time.time() + sequel.delay)
            self.set_state(run, sequel.state, sequel.reason)

    def drop_progress(self, run: str) -> None:
        """What was told of a step while it was under way."""
        rows = "from samples indexed by provisional_samples where run = ? and provisional"
        self.add_to(run, sample_bytes=-self.one(f"select coalesce(sum(length(body)), 0) {rows}", run))
        self.db.execute(f"delete {rows}", [run])
        self.db.execute("delete from events where run = ? and kind = 'progress'", [run])

    def summarise(self, run: str) -> None:
        """Copy the newest figures to the run's own row, so that listing runs reads no other table."""

        def newest(column: str, name: str, count: int = 1) -> Any:
            rows = f"select {column} as it from metrics where run = ? and name = ? order by step desc limit ?"
            return self.one(f"select avg(it) from ({rows})", run, name, count)

        self.update(
            run,
            step=int(newest("step", "time/step") or 0),
            reward=newest("value", "reward/mean"),
            eval_reward=newest("value", "eval/reward"),
            step_seconds=newest("value", "time/step", 10),
        )

    def add_event(
        self, run: str, event: events.Event, attempt: int | None = None, at: float | None = None
    ) -> int:
        body, attempt = msgspec.msgpack.encode(event), attempt or self.last_attempt(run)
        with self.db.atomic():
            if isinstance(event, events.Log):
                self.add_to(run, log_bytes=len(body))
            added = self.db.execute(
                "insert into events (run, attempt, time, kind, body) values (?, ?, ?, ?, ?)",
                (run, attempt, at or time.time(), event.__struct_config__.tag, body),
            )
        self.news.set()
        return added.lastrowid or 0

    def add_notice(self, run: str, subject: str, fields: Mapping[str, object]) -> None:
        """For each of the run's hooks. A subject is told once, though a later attempt meets it again."""
        query = "select name, owner, step, steps, hooks from runs where id = ?"
        name, owner, step, steps, hooks = self.db.execute(query, [run]).fetchone()
        body = json.dumps({"run": run, "name": name, "owner": owner, "step": step, "steps": steps, **fields})
        self.db.conn.executemany(
            "insert or ignore into notices (run, hook, subject, body, due) values (?, ?, ?, ?, 0)",
            [(run, hook, subject, body) for hook in json.loads(hooks)],
        )

    def update(self, run: str, **fields: object) -> None:
        changes = ", ".join(f"{name} = :{name}" for name in fields)
        self.db.execute(f"update runs set {changes} where id = :id", {**fields, "id": run})

    def add_to(self, run: str, **amounts: float) -> None:
        changes = ", ".join(f"{name} = {name} + :{name}" for name in amounts)
        self.db.execute(f"update runs set {changes} where id = :id", {**amounts, "id": run})

    def update_attempt(self, run: str, attempt: int, **fields: object) -> None:
        changes = ", ".join(f"{name} = :{name}" for name in fields)
        query = f"update attempts set {changes} where run = :run and number = :number"
        self.db.execute(query, {**fields, "run": run, "number": attempt})

    def one(self, query: str, *parameters: object) -> Any:
        return self.db.execute(query, parameters).fetchone()[0]
