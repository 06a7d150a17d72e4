"""Brings a run back from its mirror, into a home that does not have the run."""

import os
from collections.abc import Callable
from pathlib import Path

from rlctl.client import staging
from rlctl.client.connection import Client, connect
from rlctl.client.jobs import run_job
from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.rpc.keys import Key
from rlctl.rpc.reports import Run
from rlctl.run import edits
from rlctl.run.export_folder import exiting_on_signals
from rlctl.run.folder import RunFolder
from rlctl.run.mirror import download
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment
from rlctl.text.urls import require_local, require_store_url


def restore(url: str, report: Callable[[str], None]) -> Run:
    """Add a mirrored run to the daemon, as paused or as succeeded. Its variables come from this shell."""
    require_store_url(download.PLACE, url)
    if Key.current():
        raise BadInput("RLCTL_KEY", "a remote client cannot restore a run", "Do that on the daemon's host.")
    store, id = download.locate(url)
    url = store.url_of(id)
    with connect() as client:
        chosen = require_local("RLCTL_RUNS", os.environ.get("RLCTL_RUNS", ""))
        runs = Path(chosen or client.ask(protocol.GetRunEnvironment()).runs).expanduser().resolve()
        _require_absent(client, runs / id)
    report(f"Restoring {url}.")
    with exiting_on_signals(), staging.new_folders(runs, [id]) as (folder,):
        restored = download.Download(store, folder, lambda text: report(f"warning: {text}")).run()
        plan = Plan.read(folder.plan)
        recipe = edits.recipe_with(plan, edits.RequestedEdits.read(folder.requested_edits).edits)
        environment = Environment.capture(recipe.env.set, recipe.secret_names)
        environment.write(folder.environment)
        if unset := [name for name in restored.secret_names if name not in environment.secrets]:
            report(f"warning: the run had these secrets, which this shell lacks: {', '.join(unset)}")
        if not restored.finished:
            _require_ready(folder, plan, environment)
    steps = restored.step if restored.finished else recipe.steps or plan.steps
    with connect() as client:  # the daemon may have been stopped during the download
        return client.ask_until_done(protocol.Restore(str(folder.root), url, steps, restored.finished))


def _require_absent(client: Client, folder: Path) -> None:
    id = folder.name
    if any(run.id == id for run in client.ask(protocol.ListRuns())):
        fix = f"Use `rlctl resume {id}`. To replace it by its mirror, first use `rlctl rm {id}`."
        raise BadInput(id, "the daemon has this run already", fix)
    if folder.exists():
        raise BadInput(
            str(folder), "the run's folder exists, and the daemon does not know it", "Move it away."
        )


def _require_ready(folder: RunFolder, plan: Plan, environment: Environment) -> None:
    """Repeat the checks that depend on this machine and its shell."""
    staging.require_hooks_ready(plan.recipe, environment)
    run_job("mirror", environment, url=plan.recipe.checkpoint.mirror)
    run_job("trial", environment, folder=str(folder.root), code=str(folder.code))
