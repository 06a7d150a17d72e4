"""From a driver's journal to the record."""

import json
import time
from collections.abc import Iterable

import msgspec

from rlctl.daemon.store import curves
from rlctl.daemon.store.writer import Store
from rlctl.run import events
from rlctl.run.journal import Entry

_SLICE_SECONDS = 0.05  # requests are answered in between


class Ingest:
    def __init__(self, store: Store, run: str, attempt: int) -> None:
        self._store, self._db, self._run, self._attempt = store, store.db, run, attempt

    def offset(self) -> int:
        query = "select journal_offset from attempts where run = ? and number = ?"
        return int(self._store.one(query, self._run, self._attempt))

    def take(self, entries: Iterable[Entry]) -> bool:
        """Some entries and the journal's new offset go in together, so each is taken in exactly once."""
        last, deadline = None, time.monotonic() + _SLICE_SECONDS
        with self._db.atomic():
            for last in entries:
                self._store.add_event(self._run, self._apply(last.event, last.time), self._attempt, last.time)
                if time.monotonic() > deadline:
                    break
            if last:
                self._store.update_attempt(self._run, self._attempt, journal_offset=last.end)
                self._store.summarise(self._run)
        return last is not None

    def skim(self, entries: Iterable[Entry]) -> None:
        """Record only the run's state, step and checkpoints. `take` gets the same entries later."""
        for entry in entries:
            match entry.event:
                case events.Started() | events.Checkpoints() | events.Fired() | events.Ended():
                    self._apply(entry.event, entry.time)
                case events.Rewind(step):
                    self._store.update(self._run, step=max(0, step - 1))
                case events.Metrics(step, values) if "time/step" in values:
                    self._store.update(self._run, step=step)
                    self._store.update_attempt(self._run, self._attempt, progress_at=entry.time)

    def _is_over(self) -> bool:
        query = "select ended_at from attempts where run = ? and number = ?"
        return self._store.one(query, self._run, self._attempt) is not None

    def _apply(self, event: events.Event, at: float) -> events.Event:
        """Bring the tables up to date with an event, and return it as clients get it."""
        store, db, run, attempt = self._store, self._db, self._run, self._attempt
        match event:
            case events.Started() | events.Ended() if self._is_over():
                pass
            case events.Started(workers, version):
                listed = msgspec.json.encode(workers).decode()
                query = "select running_at from attempts where run = ? and number = ?"
                since = store.one(query, run, attempt) or at  # it is said again when a worker was replaced
                store.update_attempt(
                    run, attempt, workers=listed, version=version, running_at=since, progress_at=at
                )
                store.set_state(run, "running")
                db.execute("update trackers set behind = 1 where run = ?", [run])
            case events.Rewind(step):
                store.add_to(
                    run, redone_seconds=sum(curves.total(db, run, one, step - 1) for one in events.SPENT)
                )
                curves.forget(db, run, step)
                db.execute("update samples set replaced = 1 where run = ? and step >= ?", (run, step))
            case events.Metrics(step, values):
                rows = [(run, name, step, value) for name, value in values.items()]
                db.conn.executemany("insert or replace into metrics values (?, ?, ?, ?)", rows)
                store.update_attempt(run, attempt, progress_at=at)
                if step % curves.BLOCK == 0:
                    curves.roll_up(db, run, step - 1, step)
            case events.Samples(step, samples):
                store.drop_progress(run)
                self._replace_samples(step, {one.eval for one in samples})
                self._add_samples(step, samples, at, provisional=False)
                return events.Samples(step, [])
            case events.Progress(step=step, replies=replies):
                db.execute("delete from events where run = ? and kind = 'progress'", [run])
                self._add_samples(step, replies, at, provisional=True)
                return msgspec.structs.replace(event, replies=[])
            case events.Round(steps=int(length)):
                store.update(run, steps=length)
            case events.Checkpoints(steps):
                before = json.loads(store.one("select checkpoints from runs where id = ?", run))
                if max(steps, default=0) > max(before, default=0):
                    store.update(run, failures=0)
                store.update(run, checkpoints=json.dumps(steps))
            case events.Fired(step, guard, action, text):
                fields = {"event": "guard", "step": step, "guard": guard, "action": action, "reason": text}
                store.add_notice(run, f"guard {guard} {step}", fields)
                fired = store.one("select warnings from runs where id = ?", run).split()
                store.update(run, warnings=" ".join(dict.fromkeys([*fired, guard])))
                # So that it holds even if the driver dies before it says so.
                if (end := event.ending()) and not self._is_over():
                    store.note_ending(run, attempt, end)
            case events.Ended():  # the run's state waits until its processes are gone
                earlier = store.last_word(run, attempt)
                if not earlier or event.state != "queued":
                    store.note_ending(run, attempt, event)
        return event

    def _replace_samples(self, step: int, kinds: set[bool]) -> None:
        for eval in kinds:  # an evaluation after the last checkpoint can be repeated
            self._db.execute(
                "update samples set replaced = 1 where run = ? and eval = ? and replaced = 0 and step = ?",
                (self._run, eval, step),
            )

    def _add_samples(self, step: int, samples: list[events.Sample], at: float, *, provisional: bool) -> None:
        bodies = list(map(msgspec.msgpack.encode, samples))
        self._db.conn.executemany(
            "insert into samples (run, attempt, step, eval, row, provisional, time, reward, errored, body) "
            "values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (
                    self._run,
                    self._attempt,
                    step,
                    one.eval,
                    one.row,
                    provisional,
                    at,
                    one.reward,
                    bool(one.error),
                    body,
                )
                for one, body in zip(samples, bodies, strict=True)
            ],
        )
        self._store.add_to(self._run, sample_bytes=sum(map(len, bodies)))
