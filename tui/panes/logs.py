"""The Logs tab. The daemon does the filtering, so a filter reaches lines older than those held here."""

import time
from collections import deque
from collections.abc import Iterator
from typing import ClassVar

from msgspec.structs import replace
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rlctl.rpc import protocol
from rlctl.rpc.reports import EventRecord, RunDetail
from rlctl.run.events import LEVELS, Log
from rlctl.text.display import one_line
from rlctl.tui import visuals
from rlctl.tui.choices import next_choice
from rlctl.tui.client import AsyncClient
from rlctl.tui.panes.pane import Pane
from rlctl.tui.widgets.bar import Bar
from rlctl.tui.widgets.pager import Pager, Paragraph, sanitize

_MAX_LINES = 2000
_ROLES = ("", "driver", "trainer", "reward", "daemon")
_STYLES = {"warning": "yellow", "error": "red"}
_INDENT = len("12:00:00 trainer-0 ")


def _paragraphs(record: EventRecord) -> Iterator[Paragraph]:
    log = record.event
    assert isinstance(log, Log)
    prefix = f"{time.strftime('%H:%M:%S', time.localtime(record.time))} {one_line(log.role, 16):<9} "
    text = f"{log.level}: {log.text}" if log.level in _STYLES else log.text
    for line in sanitize(text).split("\n"):
        yield Paragraph.of((prefix, "dim"), (line, _STYLES.get(log.level, "")), indent=_INDENT)
        prefix = " " * _INDENT


class Logs(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("n", "follow", "Follow", tooltip="Follow new lines"),
        Binding("w", "wrap", "Wrap", tooltip="Toggle line wrapping"),
        Binding("o", "role", "Role", tooltip="Filter by role"),
        Binding("number_sign", "rank", "Rank", tooltip="Filter by trainer rank"),
        Binding("l", "level", "Level", tooltip="Filter by minimum level"),
    ]
    searchable = True

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._request = protocol.FindLogs("", limit=_MAX_LINES)
        self._ranks = 1
        self._fetched: protocol.FindLogs | None = None
        self._last_seq = 0
        self._lines = deque[Paragraph](maxlen=_MAX_LINES)
        self._status = Bar()
        self._pager = Pager(follows=True)

    def compose(self) -> ComposeResult:
        yield from (self._status, self._pager)

    def on_mount(self) -> None:
        self.watch(self._pager, "scroll_y", self._update_status, init=False)

    async def reload(self, client: AsyncClient, run: RunDetail) -> None:
        """Fetch new lines. The position advances only after they arrive, so an outage loses no line."""
        self._ranks = run.demand.nodes * run.demand.trainers_per_node
        request = self._request = replace(self._request, run=run.id, search=self.search)
        reset = request != self._fetched
        self._update_status()
        page = await client.ask(replace(request, after=0 if reset else self._last_seq))
        if reset:
            self._lines.clear()
        self._fetched = request
        self._last_seq = page.reached
        self._pager.search = request.search
        if reset or page.records:
            self._lines.extend(line for record in page.records for line in _paragraphs(record))
            self._pager.show(list(self._lines), reset=reset)
        self._update_status()

    def _update_status(self) -> None:
        request = self._request
        amount = (
            f"the newest {_MAX_LINES} lines"
            if len(self._lines) == _MAX_LINES
            else f"{len(self._lines)} lines"
        )
        filters = visuals.notes(
            request.role,
            request.rank is not None and f"rank {request.rank}",
            request.level != "output" and f"{request.level} and above",
            self.search and f"/{self.search}",
        )
        self._status.show(
            Text(amount if request == self._fetched else "loading…", "bold"),
            Text("  " + one_line(filters, 80), "yellow"),
            right=Text("following" if self._pager.at_end else "n follows", "dim"),
        )

    def _change_request(self, **changes: object) -> None:
        self._request = replace(self._request, **changes)
        self._update_status()
        self.request_reload()

    def action_role(self) -> None:
        self._change_request(role=next_choice(_ROLES, self._request.role), rank=None)

    def action_rank(self) -> None:
        self._change_request(rank=next_choice([None, *range(self._ranks)], self._request.rank), role="")

    def action_level(self) -> None:
        self._change_request(level=next_choice(LEVELS, self._request.level))

    def action_wrap(self) -> None:
        self._pager.wrapping = not self._pager.wrapping
        self._pager.show(list(self._lines))

    def action_follow(self) -> None:
        self._pager.show(list(self._lines), reset=True)
