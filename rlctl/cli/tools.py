"""`grade`, `export` and `tui`."""

import gc
import sys
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

from cyclopts import Parameter

from rlctl.cli.completers import run_names
from rlctl.cli.output import Json, Overrides, RecipeName, say, say_json, say_table, tell
from rlctl.client.checkpoint_history import CheckpointHistory
from rlctl.client.connection import connect
from rlctl.client.jobs import run_job
from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.run import export_folder
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from rlctl.system.environment import Environment
from rlctl.text.display import number, one_line


def grade(
    recipe: RecipeName,
    file: Annotated[Path, Parameter(help="A data file of rows with a `response`, and usually an `answer`.")],
    /,
    *,
    overrides: Overrides = None,
    debug: Annotated[bool, Parameter(help="Use one process and no deadline, so that pdb works.")] = False,
    json: Json = False,
) -> None:
    """Score a file of replies with a recipe's rewards. Needs no policy model and no daemon."""
    from rlctl.config.load import recipe_file

    loaded = recipe_file.load(recipe, overrides or (), for_grading=True)
    environment = Environment.capture(loaded.env.set, loaded.secret_names)
    rows = run_job("grade", environment, recipe=loaded.model_dump(mode="json"), file=str(file), debug=debug)
    for row in rows:
        row.update({key: row[key] and environment.redact(row[key]) for key in ("error", "feedback")})
    if json:
        say_json(rows)
        return
    say_table(
        ("row", "reward", "parts"),
        (
            (
                row["row"],
                number(row["reward"]),
                one_line(row["error"], 200)
                if row["error"]
                else " ".join(f"{name}={number(value)}" for name, value in row["rewards"].items())
                + (" (timed out)" if row["timed_out"] else ""),
            )
            for row in rows
        ),
    )
    rewards = [row["reward"] for row in rows if row["reward"] is not None]
    mean = number(fmean(rewards) if rewards else None)
    tell(f"mean reward: {mean}, rows: {len(rows)}, errors: {len(rows) - len(rewards)}")


def export(
    run: Annotated[
        str,
        Parameter(
            help="RUN for its newest checkpoint, RUN@STEP, or RUN@best by its evaluations.",
            completer=run_names,
        ),
    ],
    dir: Annotated[Path, Parameter(help="A new or empty folder.")],
    /,
    *,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        Parameter(help="By default, what the run computed in; for an adapter, float32."),
    ] = None,
    adapter: Annotated[
        bool, Parameter(help="Of a LoRA run, write only the adapter, for peft, and not the merged model.")
    ] = False,
    json: Json = False,
) -> None:
    """Write a checkpoint as a folder that transformers loads, with a model card."""
    name, _, which = run.partition("@")
    with connect() as client:
        found = client.ask(protocol.GetRun(name))
        history = CheckpointHistory.read(found, client.ask, client.ask)
        metrics = {int(row["step"]): row for row in client.ask(protocol.GetMetrics(found.id))}
    if not (folder := RunFolder(Path(found.dir))).plan.exists():
        raise BadInput(
            run, f"its folder {found.dir} is not on this machine", "Export it on the daemon's host."
        )
    step = history.choose(CheckpointFolder(folder.checkpoints), run, which)
    results = {"Start": metrics.get(1, {}) | metrics.get(0, {})}
    if step > 0:
        results[f"Step {step}"] = metrics.get(step, {})
    target = dir.resolve()
    with export_folder.writing(target) as scratch:
        run_job(
            "export",
            Environment.capture({}, ()),
            folder=found.dir,
            step=step,
            target=str(scratch),
            dtype=dtype,
            results=results,
            adapter=adapter,
        )
    if step == 0 and which == "best":
        score = f", with {history.describe_score(0)}" if 0 in history.evaluations else ""
        tell(f"The best is step 0, the untrained starting model{score}: no trained step scored higher.")
    elif step == 0:
        tell("This is step 0, the untrained starting model.")
    elif step != found.step:
        tell(f"This is the checkpoint of step {step}. The run reached step {found.step}.")
    if json:
        say_json({"run": found.id, "step": step, "dir": str(target)})
    else:
        say(str(target))


def tui(
    run: Annotated[str | None, Parameter(help="The run to open.", completer=run_names)] = None,
    /,
    *,
    read_only: Annotated[bool, Parameter(help="Hide the actions that change a run.")] = False,
) -> None:
    """Open the terminal UI: runs, live charts, samples, logs and the cluster."""
    from rlctl.tui.app import Dashboard

    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("tui", "it needs a terminal", "In a script, use `rlctl ls`, `metrics` or `logs`.")
    with connect() as client:
        opened = client.ask(protocol.GetRun(run)).id if run else None
    # Drawing makes many small objects, and by default a full collection stalls every few frames.
    gc.freeze()
    gc.set_threshold(20_000, 10, 50)
    Dashboard(client.where, opened, read_only=read_only).run()
