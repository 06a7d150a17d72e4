"""Where a run's time went, its attempts with their causes, and what happened to it."""

import time
from collections.abc import Iterator

from textual.app import ComposeResult

from rlctl.rpc import protocol
from rlctl.rpc.reports import Record, RunDetail
from rlctl.run import events
from rlctl.text.display import duration, one_line
from rlctl.tui import look
from rlctl.tui.link import Link
from rlctl.tui.panes.conversation import safe
from rlctl.tui.panes.pane import Pane
from rlctl.tui.widgets.pager import Pager, Paragraph

_EVENTS = 300
_TRACEBACK_LINES = 12


class History(Pane):
    def compose(self) -> ComposeResult:
        yield Pager()

    async def reload(self, link: Link, run: RunDetail) -> None:
        kinds = [kind for kind in events.STORY if kind != "checkpoints"]
        story = await link.ask(protocol.GetEvents(run=run.id, kinds=kinds, limit=_EVENTS, last=True))
        self.query_one(Pager).show([*_time(run), *_attempts(run), *_story(story.records)])


def _when(at: float) -> tuple[str, str]:
    return time.strftime("%m-%d %H:%M:%S  ", time.localtime(at)), "dim"


def _time(run: RunDetail) -> Iterator[Paragraph]:
    whole = sum(run.seconds.values()) or 1
    yield Paragraph.of(("Where the time went", "bold"))
    for part, spent in run.seconds.items():
        if spent >= 0.005 * whole:
            gauge = look.gauge(spent / whole, 30, "red" if part == "redone" else "cyan")
            yield Paragraph.of(f"{part:<11}{duration(spent):>8} ", gauge, f" {spent / whole:4.0%}")


def _attempts(run: RunDetail) -> Iterator[Paragraph]:
    yield from (Paragraph(""), Paragraph.of(("Attempts, newest first", "bold")))
    for one in reversed(run.attempts):
        outcome, lasted = one.outcome or run.state, duration((one.ended_at or time.time()) - one.started_at)
        yield Paragraph.of(
            _when(one.started_at),
            (f"{one.number}  {outcome}", look.STATES[outcome]),
            f" {'after' if one.ended_at else 'for'} {lasted} on {one_line(', '.join(one.nodes), 80) or '-'}",
            (f", cause: {one.cause}" * bool(one.cause), "bold"),
        )
        last_lines = safe(one.traceback).splitlines()[-_TRACEBACK_LINES:]
        for style, lines in (("", safe(one.reason).splitlines()), ("dim", last_lines)):
            yield from (Paragraph.of(" " * 19, (line, style), indent=19) for line in lines)
    if not run.attempts:
        yield Paragraph("None yet.")


def _story(records: list[Record]) -> Iterator[Paragraph]:
    yield from (Paragraph(""), Paragraph.of(("Events, newest first", "bold")))
    for record in reversed(records):
        if text := events.tell(record.event):
            style = {events.Fired: "red", events.Edit: "magenta"}.get(type(record.event), "")
            yield Paragraph.of(_when(record.time), (one_line(text, 400), style), indent=16)
