"""Adds runs that were trained in the test's process to the database of a daemon that never starts Ray."""

import os
import shutil
from contextlib import closing

import msgspec

from rlctl.client.staging import new_id
from rlctl.daemon.store.ingest import Ingester
from rlctl.daemon.store.writer import Store, open_database
from rlctl.run import journal
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment
from rlctl.system.resources import Slots

TOO_MANY_CPUS = 999
"""A run that asks for these stays queued."""
STAY_QUEUED = (f"--set=resources.cpus={TOO_MANY_CPUS}", "--wait-for-nodes")


def add_to_database(cli, result, state=None):
    """Record a copy of a `local.Result`, and return the run's id and its checkpoints."""
    run = new_id()
    folder = RunFolder(shutil.copytree(result.folder.root, cli.home.runs / run))
    Environment.capture({"PYTHONPATH": cli.environment["PYTHONPATH"]}, (), os.environ).write(
        folder.environment
    )
    plan, checkpoints = Plan.read(folder.plan), CheckpointFolder(folder.checkpoints)
    demand = msgspec.structs.replace(plan.demand, each=Slots(cpus=TOO_MANY_CPUS))
    written = journal.Journal(folder.root / "recorded")
    for event in result.events:
        written.write(event)
    written.close()
    with closing(open_database(cli.home.database)) as database, database.atomic():
        store = Store(database)
        store.add_run(folder.root, msgspec.structs.replace(plan, demand=demand), "tester")
        ingest = Ingester(store, run, store.begin_attempt(run, []))
        while ingest.ingest(journal.read(folder.root / "recorded", ingest.offset())):
            pass
        store.update_attempt(run, 1, ended_at=1.0)
        store.set_state(run, state or result.state)
    return run, checkpoints
