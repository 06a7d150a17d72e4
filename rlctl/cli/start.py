"""`init`, `recipes`, `schema`, `doctor` and `completion`: what comes before a first run."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from cyclopts import Parameter

from rlctl.cli.output import Json, say, say_fields, say_json, say_table, tell
from rlctl.config.load import shipped
from rlctl.errors import BadInput


def _algorithm_types() -> list[str]:
    """The registry is imported on demand, because it takes longer to load than all of `rlctl --help`."""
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
    from rlctl.config.templates import MARK, starter

    if algorithm not in _algorithm_types():
        fix = f"Use one of: {', '.join(_algorithm_types())}."
        raise BadInput("ALGORITHM", f"{algorithm!r:.80} is no algorithm type", fix)
    path, text = file or Path(f"{algorithm}.toml"), starter(algorithm)
    try:
        with path.open("x", encoding="utf-8") as new:
            new.write(text)
    except FileExistsError:
        fix = f"Name another file, as in `rlctl init {algorithm} my.toml`."
        raise BadInput(str(path), "it exists, and was left as it is", fix) from None
    say(str(path))
    tell(f'Edit the lines marked "{MARK}", and run `rlctl check {shlex.quote(str(path))}`.')


def recipes(
    name: Annotated[
        str | None, Parameter(help="Print this one.", completer=lambda _: list(shipped.paths()))
    ] = None,
    /,
    *,
    json: Json = False,
) -> None:
    """List the shipped recipes, or print one."""
    paths = shipped.paths()
    if name is None:
        found = sorted(map(shipped.summarize, paths.values()), key=lambda one: not one.laptop)
        rows = ((one.name, one.algorithm, "yes" if one.laptop else "no", one.summary) for one in found)
        say_json(found) if json else say_table(("name", "algorithm", "laptop", "summary"), rows)
    elif name in paths:
        summary, text = shipped.summarize(paths[name]), paths[name].read_text(encoding="utf-8")
        say_json(msgspec.structs.asdict(summary) | {"text": text}) if json else say(text.removesuffix("\n"))
    else:
        raise BadInput(name, "no recipe of this name is shipped", f"Use one of: {', '.join(paths)}.")


def schema() -> None:
    """Print the JSON schema of recipes, for an editor."""
    from rlctl.config import json_schema

    say_json(json_schema.schema())


def doctor(*, json: Json = False) -> int:
    """Check this machine's devices, engines, sandbox, disk and daemon, with a fix for each fault."""
    from rlctl.doctor import examine

    findings = []
    for one in examine():
        findings.append(one)
        if not json:
            say_fields([(one.check, f"{'ok' if one.ok else 'FAULT'}: {one.finding}"), ("  fix", one.fix)])
    if json:
        say_json(findings)
    return int(not all(one.ok for one in findings))


def completion(shell: Annotated[Literal["bash", "zsh", "fish"], Parameter(help="Whose script.")], /) -> None:
    """Print a script with which a shell completes rlctl's commands, options and recipes."""
    from rlctl.cli.app import build

    print(build().generate_completion(shell=shell))
    if shell == "zsh":  # as it comes, it works only in a file of this name on fpath, and cannot be sourced
        print("compdef _cyclopts_rlctl rlctl")
