"""The `grade` command, which tries a recipe's rewards on a file of completions."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

from cyclopts import Parameter

from rlctl.cli.arguments import Json, Overrides, RecipeName
from rlctl.cli.output import echo_err, print_json, print_table
from rlctl.client.jobs import run_job
from rlctl.system.environment import Environment
from rlctl.text.display import number, one_line


def grade(
    recipe: RecipeName,
    file: Annotated[Path, Parameter(help="A data file of rows with a `response`, and usually an `answer`.")],
    /,
    *,
    overrides: Overrides = None,
    debug: Annotated[bool, Parameter(help="Use one process and no timeout, so that pdb works.")] = False,
    json: Json = False,
) -> None:
    """Score a file of completions with a recipe's rewards. Needs no policy model and no daemon."""
    from rlctl.config.load import recipe_file

    loaded = recipe_file.load(recipe, overrides or (), for_grading=True)
    environment = Environment.capture(loaded.env.set, loaded.secret_names)
    rows = run_job("grade", environment, recipe=loaded.model_dump(mode="json"), file=str(file), debug=debug)
    for row in rows:
        row.update({key: row[key] and environment.redact(row[key]) for key in ("error", "feedback")})
    if json:
        print_json(rows)
        return
    table = []
    for row in rows:
        if row["error"]:
            parts = one_line(row["error"], 200)
        else:
            parts = " ".join(f"{name}={number(value)}" for name, value in row["rewards"].items())
            parts += " (no reward applies)" if row["reward"] is None else ""
            parts += " (timed out)" if row["timed_out"] else ""
        table.append((row["row"], number(row["reward"]), parts.strip()))
    print_table(("row", "reward", "parts"), table)
    rewards = [row["reward"] for row in rows if row["reward"] is not None]
    mean = number(fmean(rewards) if rewards else None)
    errors = sum(1 for row in rows if row["error"])
    unscored = len(rows) - len(rewards) - errors
    summary = f"mean reward: {mean}, rows: {len(rows)}, errors: {errors}"
    echo_err(f"{summary}, unscored: {unscored}" if unscored else summary)
