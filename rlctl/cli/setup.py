"""The commands that come before a first run: `init`, `recipes`, `schema`, `doctor` and `completion`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from cyclopts import Parameter

from rlctl.cli.arguments import Json
from rlctl.cli.output import echo, echo_err, print_fields, print_json, print_table
from rlctl.config.load import shipped
from rlctl.errors import BadInput


def _algorithm_types() -> list[str]:
    """List the algorithms. The registry is imported lazily, since it is slower than all of `--help`."""
    from rlctl.config.algorithms.registry import ALGORITHM_TYPES

    return list(ALGORITHM_TYPES)


def init(
    algorithm: Annotated[
        str,
        Parameter(
            help="An `algorithm.type`, such as grpo, distill, rft or sft.",
            completer=lambda _: _algorithm_types(),
        ),
    ] = "grpo",
    file: Annotated[Path | None, Parameter(help="A new file. By default, ALGORITHM.toml.")] = None,
    /,
) -> None:
    """Write a short, commented recipe to start from."""
    from rlctl.config.templates import MARK, starter_recipe

    if algorithm not in _algorithm_types():
        fix = f"Use one of: {', '.join(_algorithm_types())}."
        raise BadInput("ALGORITHM", f"{algorithm!r:.80} is not an algorithm type", fix)
    path = file or Path(f"{algorithm}.toml")
    text = starter_recipe(algorithm)
    try:
        with path.open("x", encoding="utf-8") as new:
            new.write(text)
    except FileExistsError:
        fix = f"Name another file, as in `rlctl init {algorithm} my.toml`."
        raise BadInput(str(path), "it exists, and was not overwritten", fix) from None
    echo(str(path))
    echo_err(f'Edit the lines marked "{MARK}", and run `rlctl check {shlex.quote(str(path))}`.')


def recipes(
    name: Annotated[
        str | None, Parameter(help="The recipe to print.", completer=lambda _: list(shipped.paths()))
    ] = None,
    /,
    *,
    json: Json = False,
) -> None:
    """List the shipped recipes, or print a recipe or its agent."""
    paths = shipped.paths()
    if name is None:
        recipes = sorted(map(shipped.summarize, paths.values()), key=lambda recipe: not recipe.laptop)
        if json:
            print_json(recipes)
        else:
            rows = ((row.name, row.algorithm, "yes" if row.laptop else "no", row.summary) for row in recipes)
            print_table(("name", "algorithm", "laptop", "summary"), rows)
        return
    if name in shipped.agents():
        source = shipped.agents()[name].read_text(encoding="utf-8")
        if json:
            print_json({"name": name, "text": source})
        else:
            echo(source.removesuffix("\n"))
        return
    if name not in paths:
        raise BadInput(name, "no recipe of this name is shipped", f"Use one of: {', '.join(paths)}.")
    text = paths[name].read_text(encoding="utf-8")
    if json:
        print_json(msgspec.structs.asdict(shipped.summarize(paths[name])) | {"text": text})
    else:
        echo(text.removesuffix("\n"))


def schema() -> None:
    """Print the JSON schema of recipes, for an editor."""
    from rlctl.config import json_schema

    print_json(json_schema.schema())


def doctor(*, json: Json = False) -> int:
    """Check this machine's devices, engines, sandbox, disk and daemon, with a fix for each fault."""
    from rlctl.doctor import run_checks

    results = []
    for result in run_checks():
        results.append(result)
        if not json:
            verdict = "ok" if result.ok else "FAULT"
            print_fields([(result.check, f"{verdict}: {result.finding}"), ("  fix", result.fix)])
    if json:
        print_json(results)
    return 0 if all(result.ok for result in results) else 1


def completion(shell: Annotated[Literal["bash", "zsh", "fish"], Parameter(help="Your shell.")], /) -> None:
    """Print the shell completion script for rlctl's commands, options, recipes and runs."""
    from rlctl.cli.app import build

    print(build().generate_completion(shell=shell))
    if shell == "zsh":  # without this line, the script works only as a file on fpath, and cannot be sourced
        print("compdef _cyclopts_rlctl rlctl")
