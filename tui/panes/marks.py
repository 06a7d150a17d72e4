"""What happened to a run at which step: the likely reasons why a curve moved."""

from collections.abc import Iterable
from typing import NamedTuple

from rich.text import Text

from rlctl.rpc.reports import Record, RunDetail
from rlctl.run import events
from rlctl.text.display import one_line

KINDS = ["rewind", "round", "edit", "fired"]
# Of several at one place, the last is the one that is drawn.
SIGNS = {
    "checkpoint": Text("◆", "green"),
    "round": Text("▸", "bold cyan"),
    "restart": Text("↺", "bold yellow"),
    "edit": Text("✎", "bold magenta"),
    "guard": Text("!", "bold red"),
}


class Mark(NamedTuple):
    step: int
    kind: str
    text: str


def marks_of(run: RunDetail, records: Iterable[Record]) -> list[Mark]:
    marks: list[Mark] = []
    for record in records:
        match record.event:
            case events.Rewind(step, loss) if loss or record.attempt > 1:
                marks = [mark for mark in marks if mark.step < step or mark.kind == "restart"]
                before = run.attempts[record.attempt - 2] if record.attempt - 2 < len(run.attempts) else None
                why = f" after {before.cause}" if before and before.cause not in ("", "requested") else ""
                text = "the trainers were replaced" if loss else f"attempt {record.attempt} began{why}"
                marks.append(Mark(step, "restart", text))
            case events.Round(step, number, rounds, "sample"):
                marks.append(Mark(step, "round", f"round {number}/{rounds} began"))
            case events.Edit(step) as edit:
                marks.append(Mark(step, "edit", one_line(edit.describe(), 200)))
            case events.Fired(step, guard, _, text):
                marks.append(Mark(step, "guard", one_line(f"{guard}: {text}", 200)))
    marks += [Mark(step, "checkpoint", "checkpoint") for step in run.checkpoints]
    return sorted(marks, key=lambda mark: list(SIGNS).index(mark.kind))
