"""A run's log. The daemon does the filtering, so it reaches back beyond what is held here."""

import time
from collections import deque
from collections.abc import Iterator
from typing import ClassVar

from msgspec.structs import replace
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rlctl.rpc import protocol
from rlctl.rpc.reports import Record, RunDetail
from rlctl.run.events import LEVELS, Log
from rlctl.text.display import one_line
from rlctl.tui.link import Link
from rlctl.tui.panes.conversation import safe
from rlctl.tui.panes.pane import Pane
from rlctl.tui.ring import following
from rlctl.tui.widgets.bar import Bar
from rlctl.tui.widgets.pager import Pager, Paragraph

_LINES = 2000
_ROLES = ("", "driver", "trainer", "reward", "daemon")
_STYLES = {"warning": "yellow", "error": "red"}
_INDENT = len("12:00:00 trainer-0 ")


def _paragraphs(record: Record) -> Iterator[Paragraph]:
    log = record.event
    assert isinstance(log, Log)
    lead = f"{time.strftime('%H:%M:%S', time.localtime(record.time))} {one_line(log.role, 16):<9} "
    for line in safe(f"{log.level}: " * (log.level in _STYLES) + log.text).split("\n"):
        yield Paragraph.of((lead, "dim"), (line, _STYLES.get(log.level, "")), indent=_INDENT)
        lead = " " * _INDENT


class Logs(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("n", "follow", "Follow", tooltip="Go to the end, and stay there"),
        Binding("w", "wrap", "Wrap", tooltip="Wrap long lines, or not"),
        Binding("o", "role", "Role", tooltip="Only one role's lines"),
        Binding("number_sign", "rank", "Rank", tooltip="Only one trainer's lines"),
        Binding("l", "level", "Level", tooltip="The lowest level that is shown"),
    ]
    searchable = True

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._wanted, self._ranks = protocol.FindLogs("", limit=_LINES), 1
        self._fetched: protocol.FindLogs | None = None
        self._seen, self._lines = 0, deque[Paragraph](maxlen=_LINES)
        self._which, self._pager = Bar(), Pager(follows=True)

    def compose(self) -> ComposeResult:
        yield from (self._which, self._pager)

    def on_mount(self) -> None:
        self.watch(self._pager, "scroll_y", self._describe, init=False)

    async def reload(self, link: Link, run: RunDetail) -> None:
        """Nothing counts as seen until it is held, so a daemon that goes away costs no line."""
        self._ranks = run.demand.nodes * run.demand.trainers_per_node
        wanted = self._wanted = replace(self._wanted, run=run.id, search=self.search)
        anew = wanted != self._fetched
        self._describe()
        page = await link.ask(replace(wanted, after=0 if anew else self._seen))
        if anew:
            self._lines.clear()
        self._fetched, self._seen, self._pager.search = wanted, page.reached, wanted.search
        if anew or page.records:
            self._lines.extend(line for record in page.records for line in _paragraphs(record))
            self._pager.show(list(self._lines), anew=anew)
        self._describe()

    def _describe(self) -> None:
        wanted, count = self._wanted, len(self._lines)
        parts = [wanted.role, f"rank {wanted.rank}" * (wanted.rank is not None)]
        parts += [f"{wanted.level} and above" * (wanted.level != "output"), self.search and f"/{self.search}"]
        amount = (
            "looking…" if wanted != self._fetched else f"{'the newest ' * (count == _LINES)}{count} lines"
        )
        line = Text.assemble(
            (amount, "bold"), ("  " + one_line(", ".join(filter(None, parts)), 80), "yellow")
        )
        self._which.show(line, right=Text("following" if self._pager.at_the_end else "n follows", "dim"))

    def _ask(self, **changes: object) -> None:
        self._wanted = replace(self._wanted, **changes)
        self._describe()
        self.want()

    def action_role(self) -> None:
        self._ask(role=following(_ROLES, self._wanted.role), rank=None)

    def action_rank(self) -> None:
        self._ask(rank=following([None, *range(self._ranks)], self._wanted.rank), role="")

    def action_level(self) -> None:
        self._ask(level=following(LEVELS, self._wanted.level))

    def action_wrap(self) -> None:
        self._pager.wrapping = not self._pager.wrapping
        self._pager.show(list(self._lines))

    def action_follow(self) -> None:
        self._pager.show(list(self._lines), anew=True)
