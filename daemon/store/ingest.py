"""Ingests the entries of an attempt's journal into the database."""

import json
import time
from collections.abc import Iterable

import msgspec

from rlctl.daemon.store import curves
from rlctl.daemon.store.writer import Store
from rlctl.run import events
from rlctl.run.journal import Entry

_SLICE_SECONDS = 0.05  # the daemon answers requests between two slices


class Ingester:
    def __init__(self, store: Store, run: str, attempt: int) -> None:
        self._store = store
        self._run = run
        self._attempt = attempt

    def offset(self) -> int:
        """Return the journal offset up to which entries have been ingested."""
        return int(self._store.attempt_column(self._run, self._attempt, "journal_offset"))

    def ingest(self, entries: Iterable[Entry]) -> bool:
        """Ingest entries for one time slice, and return whether there were any.

        The entries and the journal's new offset are committed together, so each is ingested exactly once.
        """
        entry = None
        deadline = time.monotonic() + _SLICE_SECONDS
        with self._store.db.atomic():
            for entry in entries:
                event = self._apply(entry.event, entry.time)
                self._store.add_event(self._run, event, self._attempt, entry.time)
                if time.monotonic() > deadline:
                    break
            if entry:
                self._store.update_attempt(self._run, self._attempt, journal_offset=entry.end)
                self._store.update_summary(self._run)
        return entry is not None

    def ingest_state_only(self, entries: Iterable[Entry]) -> None:
        """Record only the run's state, step and checkpoints. `ingest` gets the same entries later."""
        for entry in entries:
            match entry.event:
                case events.Started() | events.Checkpoints() | events.GuardFired() | events.Ended():
                    self._apply(entry.event, entry.time)
                case events.Rewind(step):
                    self._store.update(self._run, step=max(0, step - 1))
                case events.Metrics(step, values) if "time/step" in values:
                    self._store.update(self._run, step=step)
                    self._store.update_attempt(self._run, self._attempt, progress_at=entry.time)

    def _has_ended(self) -> bool:
        return self._store.attempt_column(self._run, self._attempt, "ended_at") is not None

    def _apply(self, event: events.Event, at: float) -> events.Event:
        """Update the tables with an event, and return the event in the form that clients get."""
        store, db, run, attempt = self._store, self._store.db, self._run, self._attempt
        match event:
            case events.Started() | events.Ended() if self._has_ended():
                pass
            case events.Started(workers, version):
                # The driver sends `Started` again after it has replaced a worker.
                running_at = store.attempt_column(run, attempt, "running_at") or at
                store.update_attempt(run, attempt, version=version, running_at=running_at, progress_at=at)
                store.update_attempt(run, attempt, workers=msgspec.json.encode(workers).decode())
                store.set_state(run, "running")
                db.execute("update trackers set behind = 1 where run = ?", [run])
            case events.Rewind(step):
                lost_seconds = sum(curves.total(db, run, name, step - 1) for name in events.STEP_TIME_METRICS)
                store.increment(run, redone_seconds=lost_seconds)
                curves.delete_from(db, run, step)
                db.execute("update samples set replaced = 1 where run = ? and step >= ?", (run, step))
            case events.Metrics(step, values):
                rows = [(run, name, step, value) for name, value in values.items()]
                db.conn.executemany("insert or replace into metrics values (?, ?, ?, ?)", rows)
                store.update_attempt(run, attempt, progress_at=at)
                if step % curves.BLOCK == 0:
                    curves.roll_up(db, run, step - 1, step)
            case events.Samples(step, samples):
                store.drop_progress(run)
                self._mark_replaced(step, {sample.eval for sample in samples})
                self._add_samples(step, samples, at, provisional=False)
                return events.Samples(step, [])
            case events.Progress():
                db.execute("delete from events where run = ? and kind = 'progress'", [run])
                self._add_samples(event.step, event.completions, at, provisional=True)
                return msgspec.structs.replace(event, completions=[])
            case events.Mirrored():
                db.execute("delete from events where run = ? and kind = 'mirrored'", [run])
            case events.Round(steps=int(length)):
                store.update(run, steps=length)
            case events.Checkpoints(steps):
                if max(steps, default=0) > max(json.loads(store.column(run, "checkpoints")), default=0):
                    store.update(run, failures=0)
                store.update(run, checkpoints=json.dumps(steps))
            case events.GuardFired(step, guard, action, text):
                fields = {"event": "guard", "step": step, "guard": guard, "action": action, "reason": text}
                if store.attempt_column(run, attempt, "cause") != "restored":  # else it is old news
                    store.add_notification(run, f"guard {guard} {step}", fields)
                fired = store.column(run, "warnings").split()
                store.update(run, warnings=" ".join(dict.fromkeys([*fired, guard])))
                # The guard's action must hold even if the driver dies before it reports its ending.
                ending = event.ending()
                if ending and not self._has_ended():
                    store.record_ending(run, attempt, ending)
            case events.Ended():  # the run's state changes only once its processes are gone
                if event.state != "queued" or not store.reported_ending(run, attempt):
                    store.record_ending(run, attempt, event)
        return event

    def _mark_replaced(self, step: int, eval_flags: set[bool]) -> None:
        """Hide a step's earlier samples, since an evaluation after the last checkpoint can be repeated."""
        query = "update samples set replaced = 1 where run = ? and eval = ? and replaced = 0 and step = ?"
        for is_eval in eval_flags:
            self._store.db.execute(query, (self._run, is_eval, step))

    def _add_samples(self, step: int, samples: list[events.Sample], at: float, *, provisional: bool) -> None:
        query = """insert into samples (run, attempt, step, provisional, time, eval, row, reward, errored,
            body) values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""
        shared = (self._run, self._attempt, step, provisional, at)
        rows = []
        for sample in samples:
            body = msgspec.msgpack.encode(sample)
            rows.append((*shared, sample.eval, sample.row, sample.reward, bool(sample.error), body))
        self._store.db.conn.executemany(query, rows)
        self._store.increment(self._run, sample_bytes=sum(len(body) for *_, body in rows))
