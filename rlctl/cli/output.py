"""Results go to stdout and progress to stderr, always as plain text."""

import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from cyclopts import Parameter

from rlctl.cli.completers import recipe_names, run_names
from rlctl.errors import BadInput
from rlctl.rpc.reports import Run
from rlctl.text.display import plain, to_json

Json = Annotated[bool, Parameter(name="--json", help="Print JSON.")]
Csv = Annotated[bool, Parameter(name="--csv", help="Print CSV, for a spreadsheet.")]
Follow = Annotated[bool, Parameter(alias="-f", help="Show progress to the end. Ctrl-C only detaches.")]
RunName = Annotated[
    str,
    Parameter(help="An id, the start of one, or a name, which means its newest run.", completer=run_names),
]
RecipeName = Annotated[
    str, Parameter(help="A TOML file, or a shipped recipe: see `rlctl recipes`.", completer=recipe_names)
]
Overrides = Annotated[
    list[str] | None,
    Parameter(name="--set", help="Change a key, as in train.lr=1e-5. Can be repeated.", json_list=False),
]


def say(text: str = "") -> None:
    print(plain(text), flush=True)


def tell(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def say_json(value: Any) -> None:
    print(to_json(value), flush=True)


def say_csv(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    from rlctl.text.spreadsheet import to_csv

    sys.stdout.buffer.write(to_csv(header, rows))  # as bytes, whatever the locale
    sys.stdout.buffer.flush()


def require_one_format(*, json: bool, csv: bool) -> None:
    if json and csv:
        raise BadInput("--csv", "--json is given too", "Keep one of the two.")


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    say("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def say_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Names and values, leaving out the empty ones. A value may have several lines."""
    for name, value in fields:
        if value:
            say(f"{name:<12} " + str(value).replace("\n", "\n" + " " * 13))


def say_state(run: Run, json: bool) -> None:
    say_json(run) if json else say(f"{run.id} {run.state}" + (f": {run.reason}" if run.reason else ""))
