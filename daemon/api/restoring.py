"""Records a run whose folder a local client has filled from the run's mirror."""

import time
from pathlib import Path

from rlctl.daemon.files.folders import call
from rlctl.daemon.scheduling.supervisor import Supervisor
from rlctl.daemon.store.access import Caller
from rlctl.daemon.store.journals import JournalReader
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.writer import Store
from rlctl.errors import BadInput, Refused
from rlctl.rpc import protocol
from rlctl.rpc.reports import Run
from rlctl.run import events
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan


async def restore(
    store: Store, queries: Queries, supervisor: Supervisor, caller: Caller, request: protocol.Restore
) -> Run:
    """Add the run with one ended attempt, whose journal is the run's history. A repeated request waits."""
    if not caller.local:
        raise Refused("access", "only a local client can restore a run", "Do that on the daemon's host.")
    folder = RunFolder(Path(request.dir))
    id = folder.root.name
    if not folder.root.is_absolute() or not await call(folder.root, folder.mirror_state.is_file):
        raise BadInput(request.dir, "this is not a restored run folder", "Use `rlctl resume URL`.")
    plan = await call(folder.root, lambda: Plan.read(folder.plan))

    def record() -> None:
        state: events.State = "succeeded" if request.finished else "paused"
        store.add_run(folder.root, plan, caller.name)
        store.add_event(id, events.UserAction(caller.name, "restore", f"from {request.url}"))
        attempt = store.begin_attempt(id, [])
        store.record_ending(
            id, attempt, events.Ended(state, f"restored from {request.url}", cause="restored")
        )
        store.update_attempt(id, attempt, ended_at=time.time())
        store.update(id, steps=request.steps)
        store.set_state(id, state)
        store.db.execute("delete from notices where run = ?", [id])  # the run has not ended just now
        # If the daemon dies before the journal is ingested, the next daemon finds the backlog.
        store.update(id, backlog="its history is being restored")

    async with supervisor.lock(id):
        if not queries.exists(id):
            store.write(record)
        run = queries.run(id)
        if run.dir != request.dir:
            raise BadInput(id, "the daemon has this run already", f"Use `rlctl resume {id}`.")
        if store.backlog(id) and not run.active:
            await JournalReader(store, id, folder).clear_backlog(store.last_attempt(id))
    return queries.run(id)
