"""Fills a home with synthetic runs, through the code that ingests journals, for a real daemon to serve."""

import os
import time
from collections.abc import Iterable

import msgspec

from rlctl.config.schema.recovery import Recovery
from rlctl.daemon.scheduling.cluster import Cluster
from rlctl.daemon.scheduling.recovery import next_transition
from rlctl.daemon.store.ingest import Ingester
from rlctl.daemon.store.writer import Store, open_database
from rlctl.run import events, journal
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system import locks
from rlctl.system.daemon_settings import Settings
from rlctl.system.paths import Home
from rlctl.system.resources import Node, Slots

SUCCEEDED = events.Ended("succeeded")


class Driver:
    """A fake of a live driver: it holds the run's lock, and writes its journal."""

    def __init__(self, folder: RunFolder, attempt: int) -> None:
        folder.attempt(attempt).mkdir(parents=True)
        self._lock, self.write = locks.try_lock(folder.lock), journal.Journal(folder.journal(attempt)).write

    def end(self) -> None:
        self.write(SUCCEEDED)
        self.die()

    def die(self) -> None:
        assert self._lock
        os.close(self._lock)


class Stage:
    """Adds runs to a home's database. Use it before the daemon starts."""

    def __init__(self, home: Home, plan: Plan) -> None:
        home.create()
        self.home, self._plan, self.store = home, plan, Store(open_database(home.database))

    def queue(self, id: str, owner: str = "owner", **fields: object) -> RunFolder:
        """Queue a run whose plan has these `fields` replaced."""
        folder, plan = RunFolder(self.home.runs / id), msgspec.structs.replace(self._plan, **fields)
        folder.root.mkdir(parents=True)
        folder.plan.write_bytes(msgspec.json.encode(plan))
        self.store.add_run(folder.root, plan, owner)
        return folder

    def attempt(self, id: str, history: Iterable[events.Event], end: events.Ended | None = SUCCEEDED) -> int:
        number = self.store.begin_attempt(id, [Node("node-1", Slots())])
        entries = (journal.Entry(time.time(), event, 0) for event in history)
        while Ingester(self.store, id, number).ingest(entries):
            pass
        if end:
            self.store.end_attempt(id, number, next_transition(end, None, 0, Recovery()), time.time())
        return number

    def leave_running(self, id: str, history: Iterable[events.Event], cpus: int | None = None) -> Driver:
        Cluster(
            self.home, Settings(cpus=cpus)
        ).ensure_running()  # without a Ray, the daemon would end the attempt
        return Driver(RunFolder(self.home.runs / id), self.attempt(id, history, None))
