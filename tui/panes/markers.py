"""The markers on a chart's x-axis, which are the events most likely to explain why a curve moved."""

from collections.abc import Iterable
from typing import NamedTuple

from rich.text import Text

from rlctl.rpc.reports import EventRecord, RunDetail
from rlctl.run import events
from rlctl.text.display import one_line

EVENT_KINDS = ["rewind", "round", "edit", "fired"]
# If several markers fall on one column, the kind that is listed last is drawn.
SYMBOLS = {
    "checkpoint": Text("◆", "green"),
    "round": Text("▸", "bold cyan"),
    "restart": Text("↺", "bold yellow"),
    "edit": Text("✎", "bold magenta"),
    "guard": Text("!", "bold red"),
}


class Marker(NamedTuple):
    step: int
    kind: str
    text: str


def from_events(run: RunDetail, records: Iterable[EventRecord]) -> list[Marker]:
    markers: list[Marker] = []
    for record in records:
        match record.event:
            case events.Rewind(step, loss) if loss or record.attempt > 1:
                markers = [marker for marker in markers if marker.step < step or marker.kind == "restart"]
                previous = (
                    run.attempts[record.attempt - 2] if record.attempt - 2 < len(run.attempts) else None
                )
                why = (
                    f" after {previous.cause}" if previous and previous.cause not in ("", "requested") else ""
                )
                text = "the trainers were replaced" if loss else f"attempt {record.attempt} began{why}"
                markers.append(Marker(step, "restart", text))
            case events.Round(step, number, rounds, "sample"):
                markers.append(Marker(step, "round", f"round {number}/{rounds} began"))
            case events.Edit(step) as edit:
                markers.append(Marker(step, "edit", one_line(edit.describe(), 200)))
            case events.GuardFired(step, guard, _, text):
                markers.append(Marker(step, "guard", one_line(f"{guard}: {text}", 200)))
    markers += [Marker(step, "checkpoint", "checkpoint") for step in run.checkpoints]
    return sorted(markers, key=lambda marker: list(SYMBOLS).index(marker.kind))
