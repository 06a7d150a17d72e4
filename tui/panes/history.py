"""The History tab: where a run's time went, its attempts with their causes, and its events."""

import time
from collections.abc import Iterator

from textual.app import ComposeResult

from rlctl.rpc import protocol
from rlctl.rpc.reports import EventRecord, RunDetail
from rlctl.run import events
from rlctl.text.display import duration, one_line
from rlctl.tui import visuals
from rlctl.tui.client import AsyncClient
from rlctl.tui.panes.pane import Pane
from rlctl.tui.widgets.pager import Pager, Paragraph, sanitize

_MAX_EVENTS = 300
_TRACEBACK_LINES = 12


class History(Pane):
    def compose(self) -> ComposeResult:
        yield Pager()

    async def reload(self, client: AsyncClient, run: RunDetail) -> None:
        kinds = [kind for kind in events.HISTORY_KINDS if kind != "checkpoints"]
        page = await client.ask(protocol.GetEvents(run=run.id, kinds=kinds, limit=_MAX_EVENTS, last=True))
        self.query_one(Pager).show([*_time_breakdown(run), *_attempts(run), *_events(page.records)])


def _timestamp(at: float) -> tuple[str, str]:
    return time.strftime("%m-%d %H:%M:%S  ", time.localtime(at)), "dim"


def _time_breakdown(run: RunDetail) -> Iterator[Paragraph]:
    total = sum(run.seconds.values()) or 1
    yield Paragraph.of(("Where the time went", "bold"))
    for part, spent in run.seconds.items():
        if spent >= 0.005 * total:
            gauge = visuals.gauge(spent / total, 30, "red" if part == "redone" else "cyan")
            yield Paragraph.of(f"{part:<11}{duration(spent):>8} ", gauge, f" {spent / total:4.0%}")


def _attempts(run: RunDetail) -> Iterator[Paragraph]:
    yield from (Paragraph(""), Paragraph.of(("Attempts, newest first", "bold")))
    for attempt in reversed(run.attempts):
        outcome = attempt.outcome or run.state
        lasted = duration((attempt.ended_at or time.time()) - attempt.started_at)
        nodes = one_line(", ".join(attempt.nodes), 80) or "-"
        yield Paragraph.of(
            _timestamp(attempt.started_at),
            (f"{attempt.number}  {outcome}", visuals.STATE_COLORS[outcome]),
            f" {'after' if attempt.ended_at else 'for'} {lasted} on {nodes}",
            (f", cause: {attempt.cause}" if attempt.cause else "", "bold"),
        )
        last_lines = sanitize(attempt.traceback).splitlines()[-_TRACEBACK_LINES:]
        for style, lines in (("", sanitize(attempt.reason).splitlines()), ("dim", last_lines)):
            yield from (Paragraph.of(" " * 19, (line, style), indent=19) for line in lines)
    if not run.attempts:
        yield Paragraph("None yet.")


def _events(records: list[EventRecord]) -> Iterator[Paragraph]:
    yield from (Paragraph(""), Paragraph.of(("Events, newest first", "bold")))
    for record in reversed(records):
        if text := events.describe_event(record.event):
            style = {events.GuardFired: "red", events.Edit: "magenta"}.get(type(record.event), "")
            yield Paragraph.of(_timestamp(record.time), (one_line(text, 400), style), indent=16)
