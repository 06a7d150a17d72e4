"""From recipes to queued runs, for the command line and the Python client alike."""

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
from rlctl.run.plan import Plan, Source
from rlctl.system import machine
from rlctl.system.paths import Home
from rlctl.text.urls import require_local

if TYPE_CHECKING:
    from rlctl.config.recipe import Recipe


def submit(client: Client, recipes: Sequence["Recipe"], queueing: Queueing) -> dict[str, Plan]:
    """Check them, and queue all or none. Returns each new run's plan, by its id."""
    _require_no_rival_settings(recipes)
    ids = [staging.new_id() for _ in recipes]
    # By id: a name could mean another run by the time that the check is done.
    after = [client.ask(protocol.GetRun(run)).id for run in queueing.after]
    queueing = Queueing(queueing.priority, after, queueing.wait_for_nodes)
    if isinstance(client.where, Key):
        return dict(zip(ids, client.insist(_send(ids, recipes, queueing)), strict=True))
    run_environment = client.ask(protocol.GetRunEnvironment())
    maker = staging.Layout(
        run_environment, _code(recipes), _sources(client, recipes, queueing), queueing.wait_for_nodes
    )
    chosen = require_local("RLCTL_RUNS", os.environ.get("RLCTL_RUNS", ""))
    runs = Path(chosen or run_environment.runs).expanduser().resolve()
    with staging.new_folders(runs, ids) as folders:
        plans = maker.fill_all(folders, recipes, os.environ)
    _hand_over(folders, queueing)
    return dict(zip(ids, plans, strict=True))


def check(recipe: "Recipe", queueing: Queueing) -> Plan:
    """Every check of `submit`. It needs a daemon only for a remote run, or for another run's weights."""
    _require_no_rival_settings([recipe])
    if Key.current():
        with connect() as client:
            return client.insist(_send([staging.new_id()], [recipe], queueing, dry=True))[0]
    sources: dict[str, Source] = {}
    if recipe.model.path.startswith("run:"):
        with connect() as client:
            sources = _sources(client, [recipe], queueing)
    run_environment = _run_environment(Home.current())
    maker = staging.Layout(run_environment, _code([recipe]), sources, queueing.wait_for_nodes, weights=False)
    with tempfile.TemporaryDirectory(prefix="rlctl-check-") as scratch:
        return maker.fill_all([RunFolder(Path(scratch))], [recipe], os.environ)[0]


def fork(client: Client, run: str, overrides: list[str], queueing: Queueing) -> dict[str, Plan]:
    """`run` may end in @STEP or @best."""
    from rlctl.config.load import recipe_file
    from rlctl.config.schema.tracking import WANDB_KEY

    (name, _, which), id = run.partition("@"), staging.new_id()
    parent = client.ask(protocol.GetRun(name))
    if not (table := parent.recipe):
        raise BadInput(parent.id, f"its folder {parent.dir} is gone", "Choose another run.")
    own = parent.owner == client.ask(protocol.GetStatus()).you
    if not own:
        table["tracking"] = {}  # as the daemon will
    keys = recipe_file.change(table, overrides, Path.cwd())
    recipe = recipe_file.validate(table, "fork", keys)
    _require_no_rival_settings([recipe])
    replaced = [
        reward.model_dump()
        if {"reward", f"reward.{index}", f"reward.{index}.path"} & set(keys)
        else {"type": ""}
        for index, reward in enumerate(recipe.reward)
    ]
    plugin = recipe.plugin.model_dump() if {"plugin", "plugin.path"} & set(keys) else {}
    secrets = _secrets([recipe])
    # Someone else's recipe does not get to choose which of this shell's variables are sent.
    if not own and "env.secrets" not in keys:
        asked_for = [WANDB_KEY] * recipe.tracking.uses_wandb_server
        secrets = {name: value for name, value in secrets.items() if name in asked_for}
    request = protocol.Fork(
        *(id, parent.id, which, overrides, str(Path.cwd())),
        code=code.collect([{"reward": replaced, "plugin": plugin}]),
        secrets=secrets,
        queueing=queueing,
    )
    return {id: client.insist(request)[0]}


def _require_no_rival_settings(recipes: Sequence["Recipe"]) -> None:
    for recipe in recipes:
        require_same_destination(recipe.tracking, os.environ | recipe.env.set)


def _hand_over(folders: Sequence[RunFolder], queueing: Queueing) -> None:
    with connect() as client:  # anew, since checking can take long enough for the daemon to have been stopped
        try:
            client.insist(protocol.Submit([str(folder.root) for folder in folders], queueing))
        except BadInput:  # after any other failure they may have been queued
            for folder in folders:
                shutil.rmtree(folder.root)
            raise


def _run_environment(home: Home) -> reports.RunEnvironment:
    """The daemon's, if one runs; else this machine."""
    if is_running(home):
        with contextlib.suppress(Unreachable), Client(home) as client:
            return client.ask(protocol.GetRunEnvironment())
    return reports.RunEnvironment([machine.find_devices().slots(machine.count_cpus())], True, "")


def _code(recipes: Sequence["Recipe"]) -> Code:
    return code.collect(recipe.model_dump() for recipe in recipes)


def _secrets(recipes: Sequence["Recipe"]) -> dict[str, str]:
    return {
        name: os.environ[name] for recipe in recipes for name in recipe.secret_names if name in os.environ
    }


def _sources(client: Client, recipes: Sequence["Recipe"], queueing: Queueing) -> dict[str, Source]:
    paths = {recipe.model.path for recipe in recipes if recipe.model.path.startswith("run:")}
    return {path: client.ask(protocol.GetSource(path, bool(queueing.after))) for path in paths}


def _send(
    ids: list[str], recipes: Sequence["Recipe"], queueing: Queueing, dry: bool = False
) -> protocol.Send:
    tables = [recipe.model_dump(mode="json", exclude_unset=True) for recipe in recipes]
    return protocol.Send(
        dict(zip(ids, tables, strict=True)), _code(recipes), _secrets(recipes), queueing, dry
    )
