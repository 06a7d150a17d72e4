"""`submit` and `check`."""

import contextlib
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from rlctl import machine, protocol
from rlctl.cli.follow import follow_run
from rlctl.cli.jobs import run_job
from rlctl.cli.output import Follow, Json, Overrides, RecipeName, say, say_fields, say_json, tell
from rlctl.client import Client, connect, is_running
from rlctl.environment import Environment
from rlctl.errors import BadInput, Unreachable
from rlctl.paths import Home, RunFolder
from rlctl.plan import Plan
from rlctl.text import number, size

if TYPE_CHECKING:
    from rlctl.recipe import Recipe


def submit(
    recipe: RecipeName,
    /,
    *,
    overrides: Overrides = None,
    follow: Follow = False,
    json: Json = False,
) -> int:
    """Check a recipe, queue it, and print the run's id."""
    from rlctl import recipe_file

    loaded = recipe_file.load(recipe, overrides or ())
    with connect() as client:
        folder = _new_run_folder(client.home)
        try:
            plan = _lay_out(loaded, client.ask(protocol.GetStatus()).capacity, folder, weights=True)
        except BaseException:
            shutil.rmtree(folder.root, ignore_errors=True)
            raise
    with connect() as client:  # anew, since checking can take long enough for the daemon to have been stopped
        run = client.ask(protocol.Submit(str(folder.root)))
        for note in plan.notes:
            tell(f"note: {note}")
        say_json(run) if json else say(run.id)
        return follow_run(client, run.id) if follow else 0


def check(recipe: RecipeName, /, *, overrides: Overrides = None, json: Json = False) -> None:
    """Run every check of `submit` and show the plan, without queueing anything."""
    from rlctl import recipe_file

    loaded = recipe_file.load(recipe, overrides or ())
    with tempfile.TemporaryDirectory(prefix="rlctl-check-") as scratch:
        plan = _lay_out(loaded, _capacity(Home.current()), RunFolder(Path(scratch)), weights=False)
    if json:
        say_json(plan)
        return
    model, demand, dropped = plan.model, plan.demand, sum(entry.count for entry in plan.dropped)
    say_fields(
        [
            ("recipe", f"{plan.name} is ready to submit"),
            ("model", f"{model.architecture}, {model.shape.parameters:,} parameters"),
            ("path", f"{'tuned' if model.tuned else 'plain padded'}: {model.path_reason}"),
            ("rows", f"{plan.rows:,} to train on, {plan.eval_rows:,} held out, {dropped:,} dropped"),
            ("columns", f"prompt: {plan.prompt_key}, answer: {plan.answer_key or '(none)'}"),
            ("prompt", plan.prompt.rstrip("\n")),
            ("reward", f"{number(plan.trial_reward)} for the first row's own answer"),
            ("steps", f"{plan.steps:,}"),
            (
                "each step",
                f"replies: {plan.replies_per_step:,}, tokens: at most {plan.max_tokens_per_step:,}, "
                f"updates: {plan.updates_per_step}",
            ),
            ("takes", f"CPU cores: {demand.cpus}, GPUs: {demand.gpus}"),
            ("memory", f"at least {size(plan.memory_bytes)} per device"),
            ("disk", f"up to {size(plan.disk_bytes)} of checkpoints"),
            *(("note", note) for note in plan.notes),
        ]
    )


def _capacity(home: Home) -> machine.Slots:
    """The daemon's, if one runs; else what a new one would find."""
    if is_running(home):
        with contextlib.suppress(Unreachable), Client(home, timeout=5) as client:
            return client.ask(protocol.GetStatus()).capacity
    return machine.Slots(machine.count_cpus(), len(machine.find_gpus()))


def _new_run_folder(home: Home) -> RunFolder:
    # A leading letter keeps spreadsheets and YAML from reading an id such as 1234e567 as a number.
    root = home.runs / (secrets.choice("abcdef") + secrets.token_hex(4)[1:])
    try:
        root.mkdir(mode=0o700, parents=True)
    except OSError as error:
        raise BadInput(
            str(home.runs),
            f"no run folder can be made here ({error.strerror})",
            "Set RLCTL_RUNS to a writable folder.",
        ) from None
    return RunFolder(root)


def _lay_out(recipe: "Recipe", capacity: machine.Slots, folder: RunFolder, *, weights: bool) -> Plan:
    """Check the recipe in the environment that the run will have, and fill the run's folder."""
    from rlctl.recipe_messages import idle_values

    environment = Environment.capture(recipe.env.set, recipe.env.secrets)
    notes = idle_values(recipe)
    if "secrets" in recipe.env.model_fields_set:
        notes += [
            f"env.secrets: {name} is not set"
            for name in recipe.env.secrets
            if name not in environment.secrets
        ]
    placed, demand = machine.place(recipe, capacity)
    environment.write(folder.environment)
    plan = run_job(
        "check",
        environment,
        recipe=placed.model_dump(mode="json"),
        demand=msgspec.to_builtins(demand),
        notes=notes,
        folder=str(folder.root),
        weights=weights,
    )
    return msgspec.convert(plan, Plan)
