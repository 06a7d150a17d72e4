"""Writes runs, attempts and events to SQLite. The daemon is the only writer."""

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
from rlctl.system.resources import Demand, Node

log = logging.getLogger(__name__)

T = TypeVar("T")
_ACTION_PRECEDENCE = ("queued", "paused", "cancelled")  # a later state overrides an earlier state
_RUN_TABLES = ("samples", "metrics", "blocks", "events", "notices", "trackers", "attempts", "dependencies")
_BATCH_ROWS = 200
# The tables in which one run can have gigabytes, and the columns that tell its rows apart.
_LARGE_TABLES = {"samples": "id", "events": "seq", "metrics": "name, step", "blocks": "name, step"}


def open_database(path: Path) -> Database:
    db = Database(private_file(path))
    Reserve(path).commit_using_reserve(lambda: _prepare(db, path))
    return db


def _prepare(db: Database, path: Path) -> None:
    db.enable_wal()
    db.execute("pragma temp_store = memory")  # /tmp may be on the disk that is full
    db.execute("pragma foreign_keys = on")
    db.execute(f"pragma journal_size_limit = {2**26}")
    known = {step.name for step in migrations.pending(Database(memory=True))}
    if any(step.name not in known for step in migrations.applied(db)):
        fix = "Upgrade rlctl, or use another RLCTL_HOME."
        raise RlctlError(str(path), "it was written by a newer rlctl", fix)
    migrations.apply(db)


async def with_retries(write: Callable[[], T]) -> T:
    """Retry until the database is neither locked nor full. Neither must end a run: its journal can wait."""
    warned = False
    while True:
        try:
            return write()
        except (sqlite3.OperationalError, DatabaseFull) as error:
            if not warned:
                log.warning("the database cannot be written (%s); trying again", error)
            warned = True
            await asyncio.sleep(2)


def _demand_columns(demand: Demand) -> dict[str, int]:
    counts = {"nodes": demand.nodes, "trainers_per_node": demand.trainers_per_node}
    return counts | msgspec.structs.asdict(demand.each)


class Store:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.new_event = asyncio.Event()
        """Set whenever an event is added."""
        self.being_removed: set[str] = set()
        """The runs that are still listed while their files and history are deleted."""
        path = self.scalar("select file from pragma_database_list where name = 'main'")
        self.reserve = Reserve(Path(path))

    def write(self, transaction: Callable[[], T]) -> T:
        """Commit a small transaction, even on a full disk. `transaction` may be called more than once."""

        def commit() -> T:
            with self.db.atomic():
                return transaction()

        return self.reserve.commit_using_reserve(commit)

    def has_space(self) -> bool:
        """Return whether samples, metrics and logs may be written. Pages freed by deletions count."""
        missing = self.reserve.refill()
        if not missing:
            return True
        return bool(missing <= self.scalar("pragma freelist_count") * self.scalar("pragma page_size"))

    def add_run(
        self, folder: Path, plan: Plan, owner: str, priority: int = 0, parents: Iterable[str] = ()
    ) -> None:
        run = folder.name
        notify = plan.recipe.notify
        hooks = {"webhook": notify.webhook or notify.webhook_secret, "command": notify.command}
        row = {"id": run, "name": plan.name, "dir": str(folder), "state": "queued", "steps": plan.steps}
        row |= {"owner": owner, "priority": priority}
        row |= {"hooks": json.dumps([hook for hook, target in hooks.items() if target])}
        row |= _demand_columns(plan.demand)
        row |= dict.fromkeys(("submitted_at", "queued_at", "changed_at"), time.time())
        with self.db.atomic():
            self.db.execute(f"insert into runs ({', '.join(row)}) values (:{', :'.join(row)})", row)
            for parent in parents:
                self.db.execute("insert or ignore into dependencies values (?, ?)", (run, parent))
            for tracker in plan.recipe.tracking.trackers:
                self.db.execute("insert into trackers (run, name) values (?, ?)", (run, tracker))
            self.add_event(run, events.StateChanged("queued"))

    def set_demand(self, run: str, demand: Demand) -> None:
        self.update(run, **_demand_columns(demand))

    def inherit_history(self, run: str, parent: str, step: int) -> None:
        """Give a fork its parent's metrics, and the checkpoint that it starts from."""
        with self.db.atomic():
            query = "insert into metrics select ?, name, step, value from metrics where run = ? and step <= ?"
            self.db.execute(query, (run, parent, step))
            curves.roll_up(self.db, run, 0, step + 1)
            self.update(run, forked_at=step, checkpoints=json.dumps([step]))
            self.update_summary(run)

    async def delete_history(self, run: str) -> None:
        """Delete the bulk of a run's rows in batches, before `remove`.

        In a single transaction, the WAL could need as much space as the rows, and requests would wait.
        """
        for table, key in _LARGE_TABLES.items():
            batch = f"select {key} from {table} where run = :run limit {_BATCH_ROWS}"
            same_run = "run = :run and" if table in ("metrics", "blocks") else ""
            query = f"delete from {table} where {same_run} ({key}) in ({batch})"
            while self.write(functools.partial(self.db.execute, query, {"run": run})).rowcount:
                await asyncio.sleep(0)

    def remove(self, run: str, by: str) -> None:
        with self.db.atomic():
            for table in _RUN_TABLES:
                self.db.execute(f"delete from {table} where run = ?", [run])
            self.db.execute("delete from dependencies where parent = ?", [run])
            self.db.execute("delete from runs where id = ?", [run])
            self.add_event(run, events.UserAction(by, "rm"))

    def set_state(self, run: str, state: events.State, reason: str = "", at: float | None = None) -> None:
        at = at or time.time()
        with self.db.atomic():
            self.db.execute(
                "update runs set queued_seconds = queued_seconds + (state = 'queued') * (:at - changed_at), "
                "changed_at = :at, state = :state, reason = :reason where id = :run",
                {"run": run, "at": at, "state": state, "reason": reason},
            )
            seq = self.add_event(run, events.StateChanged(state, reason), at=at)
            if state not in events.ACTIVE:
                self.add_notification(run, f"state {seq}", {"event": state, "reason": reason})

    def set_reasons(self, reasons: Mapping[str, str], announced: Iterable[str]) -> None:
        """Record why queued runs wait. Thousands change at a time, so only `announced` get an event."""
        with self.db.atomic():
            rows = [(reason, run) for run, reason in reasons.items()]
            self.db.conn.executemany("update runs set reason = ? where id = ?", rows)
            for run in announced:
                self.add_event(run, events.StateChanged("queued", reasons[run]))

    def backlog(self, run: str) -> str:
        return str(self.column(run, "backlog"))

    def set_backlog(self, run: str, text: str) -> None:
        """Record why a part of the run's journals is not ingested yet. Empty text clears the backlog."""

        def record() -> None:
            self.update(run, backlog=text)
            level: events.Level = "warning" if text else "info"
            self.add_event(run, events.Log("daemon", level, text or "the backlog has been recorded"))

        if text != self.backlog(run):
            self.write(record)

    def requeue(self, run: str) -> None:
        with self.db.atomic():
            self.update(run, queued_at=time.time(), failures=0, not_before=0)
            self.set_state(run, "queued")

    def release_dependencies(self, run: str) -> None:
        """Give a run its place in the queue, now that its parents have succeeded."""
        with self.db.atomic():
            self.db.execute("delete from dependencies where run = ?", [run])
            self.update(run, queued_at=time.time())

    def request_action(self, run: str, action: RequestedAction) -> None:
        earlier = self.requested_action(run)
        if not earlier or _ACTION_PRECEDENCE.index(action.state) > _ACTION_PRECEDENCE.index(earlier.state):
            self.update(run, wish=action.state, wish_reason=action.reason)

    def requested_action(self, run: str) -> RequestedAction | None:
        state, reason = self.db.execute("select wish, wish_reason from runs where id = ?", [run]).fetchone()
        return RequestedAction(state, reason) if state else None

    def last_attempt(self, run: str) -> int:
        return int(self.scalar("select coalesce(max(number), 0) from attempts where run = ?", run))

    def begin_attempt(self, run: str, nodes: list[Node]) -> int:
        number = self.last_attempt(run) + 1
        with self.db.atomic():
            self.db.execute(
                "insert into attempts (run, number, started_at, nodes) values (?, ?, ?, ?)",
                (run, number, time.time(), msgspec.json.encode(nodes).decode()),
            )
            self.set_state(run, "starting")
        return number

    def record_ending(self, run: str, attempt: int, end: events.Ended) -> None:
        fields = {"cause": end.cause, "reason": end.reason, "traceback": end.traceback, "blamed": end.node}
        self.update_attempt(run, attempt, outcome=end.state, **fields)

    def reported_ending(self, run: str, attempt: int) -> events.Ended | None:
        """Return the ending that the attempt's driver reported, if it reported any."""
        query = "select outcome, reason, traceback, cause, blamed from attempts where run = ? and number = ?"
        row = self.db.execute(query, (run, attempt)).fetchone()
        return events.Ended(*row) if row[0] else None

    def end_attempt(self, run: str, attempt: int, transition: Transition, at: float) -> None:
        with self.db.atomic():
            self.record_ending(run, attempt, transition.attempt)
            self.update_attempt(run, attempt, ended_at=at)
            self.drop_progress(run)
            if transition.attempt.state in ("failed", "cancelled"):  # the unfinished step's time is lost
                query = "select max(0, ? - progress_at) from attempts where run = ? and number = ?"
                self.increment(run, redone_seconds=self.scalar(query, at, run, attempt) or 0)
            not_before = time.time() + transition.delay
            self.update(run, wish=None, failures=transition.failures, not_before=not_before)
            self.set_state(run, transition.state, transition.reason)

    def drop_progress(self, run: str) -> None:
        """Delete the provisional samples and the progress event of the unfinished step."""
        rows = "from samples indexed by provisional_samples where run = ? and provisional"
        self.increment(run, sample_bytes=-self.scalar(f"select coalesce(sum(length(body)), 0) {rows}", run))
        self.db.execute(f"delete {rows}", [run])
        self.db.execute("delete from events where run = ? and kind = 'progress'", [run])

    def update_summary(self, run: str) -> None:
        """Copy the newest metrics to the run's row, so that listing runs reads no other table."""

        def newest(column: str, name: str, count: int = 1) -> Any:
            rows = f"select {column} as it from metrics where run = ? and name = ? order by step desc limit ?"
            return self.scalar(f"select avg(it) from ({rows})", run, name, count)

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
        body = msgspec.msgpack.encode(event)
        attempt = attempt or self.last_attempt(run)
        with self.db.atomic():
            if isinstance(event, events.Log):
                self.increment(run, log_bytes=len(body))
            added = self.db.execute(
                "insert into events (run, attempt, time, kind, body) values (?, ?, ?, ?, ?)",
                (run, attempt, at or time.time(), event.__struct_config__.tag, body),
            )
        self.new_event.set()
        return added.lastrowid or 0

    def add_notification(self, run: str, subject: str, fields: Mapping[str, object]) -> None:
        """Queue a notification for each of the run's hooks. A subject is sent once, across attempts."""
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

    def increment(self, run: str, **amounts: float) -> None:
        changes = ", ".join(f"{name} = {name} + :{name}" for name in amounts)
        self.db.execute(f"update runs set {changes} where id = :id", {**amounts, "id": run})

    def update_attempt(self, run: str, attempt: int, **fields: object) -> None:
        changes = ", ".join(f"{name} = :{name}" for name in fields)
        query = f"update attempts set {changes} where run = :run and number = :number"
        self.db.execute(query, {**fields, "run": run, "number": attempt})

    def scalar(self, query: str, *parameters: object) -> Any:
        return self.db.execute(query, parameters).fetchone()[0]

    def column(self, run: str, name: str) -> Any:
        return self.scalar(f"select {name} from runs where id = ?", run)

    def attempt_column(self, run: str, attempt: int, name: str) -> Any:
        return self.scalar(f"select {name} from attempts where run = ? and number = ?", run, attempt)
