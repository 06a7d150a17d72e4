"""Which kind of worker each role has."""

from rlctl.engine.group import title
from rlctl.engine.worker import Lines, open_worker
from rlctl.paths import RunFolder
from rlctl.plan import Plan
from rlctl.recipe import Recipe
from rlctl.recipe_engines import Engine


def open_role(plan: Plan, role: str, rank: int, folder: RunFolder, attempt: int, lines: Lines) -> object:
    """`role` is `trainer`, or the name of a pool. `lines` go to the teachers on other devices."""
    settings = Recipe.model_validate(plan.recipe).pools.get(role)
    if isinstance(settings, Engine) and settings.is_server:
        from rlctl.engine.servers.replica import Replica

        return Replica(plan, role, folder.output(attempt, f"{title(role)}-{rank}-{settings.engine}"))
    return open_worker(plan, role, rank, folder.rendezvous(attempt), lines)
