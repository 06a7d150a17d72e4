"""Which kind of worker each role has."""

from rlctl.config.schema.engine import Engine
from rlctl.engine.workers.group import title
from rlctl.engine.workers.train_worker import Lines, open_worker
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan


def open_role(plan: Plan, role: str, rank: int, folder: RunFolder, attempt: int, lines: Lines) -> object:
    """`role` is `trainer`, or the name of a pool. `lines` go to the teachers on other devices."""
    settings = plan.recipe.pools.get(role)
    if isinstance(settings, Engine) and settings.is_server:
        from rlctl.engine.workers.server_worker import ServerWorker

        return ServerWorker(plan, role, folder.output(attempt, f"{title(role)}-{rank}-{settings.engine}"))
    return open_worker(plan, role, rank, folder.rendezvous(attempt), lines)
