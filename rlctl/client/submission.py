"""Submits, checks and forks runs, for both the command line and the Python API."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rlctl.client import staging
from rlctl.client.connection import Client, connect, is_running
from rlctl.client.tracker_checks import require_same_destination
from rlctl.errors import BadInput, Unreachable
from rlctl.rpc import protocol, reports
from rlctl.rpc.keys import Key
from rlctl.rpc.protocol import Queueing
from rlctl.run import code
from rlctl.run.code import Code
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, SourceRun
from rlctl.system import machine
from rlctl.system.paths import Home
from rlctl.system.remote.variables import pick_secrets
from rlctl.text.urls import require_local

if TYPE_CHECKING:
    from rlctl.config.recipe import Recipe


def submit(client: Client, recipes: Sequence["Recipe"], queueing: Queueing) -> dict[str, Plan]:
    """Check the recipes, and queue all of them or none. Return each new run's plan by its id."""
    _require_tracker_destinations(recipes)
    ids = [staging.new_id() for _ in recipes]
    # Parents are resolved to ids, since a name could mean another run by the time that the check is done.
    after = [client.ask(protocol.GetRun(run)).id for run in queueing.after]
    queueing = Queueing(queueing.priority, after, queueing.wait_for_nodes)
    if isinstance(client.where, Key):
        return dict(zip(ids, client.ask_until_done(_submit_request(ids, recipes, queueing)), strict=True))
    run_environment = client.ask(protocol.GetRunEnvironment())
    user_code = _code(recipes)
    sources = _sources(client, recipes, queueing)
    stager = staging.RunStager(run_environment, user_code, sources, queueing.wait_for_nodes)
    chosen = require_local("RLCTL_RUNS", os.environ.get("RLCTL_RUNS", ""))
    runs = Path(chosen or run_environment.runs).expanduser().resolve()
    with staging.new_folders(runs, ids) as folders:
        plans = stager.stage_all(folders, recipes, os.environ)
    _queue_folders(folders, queueing)
    return dict(zip(ids, plans, strict=True))


def check(recipe: "Recipe", queueing: Queueing) -> Plan:
    """Run every check of `submit`. This needs a daemon only for a remote run, or for another run's
    weights."""
    _require_tracker_destinations([recipe])
    if Key.current():
        with connect() as client:
            return client.ask_until_done(_submit_request([staging.new_id()], [recipe], queueing, dry=True))[0]
    sources: dict[str, SourceRun] = {}
    if recipe.model.path.startswith("run:"):
        with connect() as client:
            sources = _sources(client, [recipe], queueing)
    cluster = _run_environment(Home.current())
    stager = staging.RunStager(cluster, _code([recipe]), sources, queueing.wait_for_nodes, weights=False)
    with tempfile.TemporaryDirectory(prefix="rlctl-check-") as scratch:
        return stager.stage_all([RunFolder(Path(scratch))], [recipe], os.environ)[0]


def fork(client: Client, run: str, overrides: list[str], queueing: Queueing) -> dict[str, Plan]:
    """Fork a run, whose name may end in @STEP or @best. Return the fork's plan by its id."""
    from rlctl.config.load import recipe_file
    from rlctl.config.schema.tracking import WANDB_KEY

    name, _, which = run.partition("@")
    parent = client.ask(protocol.GetRun(name))
    table = parent.recipe
    if not table:
        raise BadInput(parent.id, f"its folder {parent.dir} is gone", "Choose another run.")
    is_owner = parent.owner == client.ask(protocol.GetStatus()).you
    if not is_owner:
        table["tracking"] = {}  # the daemon drops this table too
        table["checkpoint"]["mirror"] = None
    keys = recipe_file.change(table, overrides, Path.cwd())
    recipe = recipe_file.validate(table, "fork", keys)
    _require_tracker_destinations([recipe])
    replaced_files = [
        file
        for file in code.code_files(recipe.model_dump(include={"reward", "plugin", "agent"}))
        if any(_replaces(key, file) for key in keys)
    ]
    secrets = _secrets([recipe])
    # Someone else's recipe does not get to choose which of this shell's variables are sent.
    if not is_owner and "env.secrets" not in keys:
        allowed = [WANDB_KEY] if recipe.tracking.uses_wandb_server else []
        secrets = {name: value for name, value in secrets.items() if name in allowed}
    id = staging.new_id()
    new_code = code.read_files(replaced_files)
    request = protocol.Fork(id, parent.id, which, overrides, str(Path.cwd()), new_code, secrets, queueing)
    return {id: client.ask_until_done(request)[0]}


def _replaces(key: str, file: code.CodeFile) -> bool:
    """Whether a fork that sets this key takes a new copy of a file."""
    names = [file.place.partition(".")[0], file.place, f"{file.place}.path"]
    if file.type == "command":
        return key in (*names, "agent.folder") or key.startswith("agent.command")
    return key in names


def _require_tracker_destinations(recipes: Sequence["Recipe"]) -> None:
    for recipe in recipes:
        require_same_destination(recipe.tracking, os.environ | recipe.env.set)


def _queue_folders(folders: Sequence[RunFolder], queueing: Queueing) -> None:
    with connect() as client:  # the daemon may have been stopped during the check, so this connects again
        try:
            client.ask_until_done(protocol.Submit([str(folder.root) for folder in folders], queueing))
        except BadInput:  # after any other failure the runs may have been queued
            for folder in folders:
                shutil.rmtree(folder.root)
            raise


def _run_environment(home: Home) -> reports.RunEnvironment:
    """Ask the daemon about its cluster or, if no daemon is running, describe this machine."""
    if is_running(home):
        with contextlib.suppress(Unreachable), Client(home) as client:
            return client.ask(protocol.GetRunEnvironment())
    return reports.RunEnvironment([machine.find_devices().slots(machine.count_cpus())], True, "")


def _code(recipes: Sequence["Recipe"]) -> Code:
    return code.collect(recipe.model_dump() for recipe in recipes)


def _secrets(recipes: Sequence["Recipe"]) -> dict[str, str]:
    return pick_secrets((name for recipe in recipes for name in recipe.secret_names), os.environ)


def _sources(client: Client, recipes: Sequence["Recipe"], queueing: Queueing) -> dict[str, SourceRun]:
    paths = {recipe.model.path for recipe in recipes if recipe.model.path.startswith("run:")}
    return {path: client.ask(protocol.GetSource(path, bool(queueing.after))) for path in paths}


def _submit_request(
    ids: list[str], recipes: Sequence["Recipe"], queueing: Queueing, dry: bool = False
) -> protocol.SubmitRecipes:
    tables = [recipe.model_dump(mode="json", exclude_unset=True) for recipe in recipes]
    by_id = dict(zip(ids, tables, strict=True))
    return protocol.SubmitRecipes(by_id, _code(recipes), _secrets(recipes), queueing, dry)
