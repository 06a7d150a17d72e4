"""Prints results to stdout and progress to stderr, with control characters escaped."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rlctl.rpc.reports import Run
from rlctl.text.display import plain, to_json


def echo(text: str = "") -> None:
    print(plain(text), flush=True)


def echo_err(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(to_json(value), flush=True)


def print_csv(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    from rlctl.text.spreadsheet import to_csv

    sys.stdout.buffer.write(to_csv(header, rows))  # as bytes, whatever the locale
    sys.stdout.buffer.flush()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    echo("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Print names and values, leaving out empty values. A value may span several lines."""
    for name, value in fields:
        if value:
            echo(f"{name:<12} " + str(value).replace("\n", "\n" + " " * 13))


def print_state(run: Run, json: bool) -> None:
    if json:
        print_json(run)
    else:
        echo(f"{run.id} {run.state}" + (f": {run.reason}" if run.reason else ""))
