"""The replies of one step, or to one prompt, and the whole of the chosen one."""

from collections.abc import Callable
from typing import ClassVar

from msgspec.structs import replace
from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.color import Color

from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.rpc.reports import Reading, RunDetail, SamplePage, SampleRow
from rlctl.run.events import CUT_SHORT
from rlctl.text.display import number, one_line
from rlctl.tui import look
from rlctl.tui.link import Link
from rlctl.tui.panes import conversation
from rlctl.tui.panes.pane import Pane
from rlctl.tui.ring import following
from rlctl.tui.widgets.bar import Bar
from rlctl.tui.widgets.pager import Pager
from rlctl.tui.widgets.rows import Column, Rows

_TRAINED = {"selected": "bold green", "rejected": "red"}
_FILTERS: dict[str, Callable[[list[SampleRow]], list[SampleRow]]] = {
    "": lambda rows: sorted(rows, key=lambda row: (row.step, row.group, row.row)),
    "best first": lambda rows: sorted(_scored(rows), key=lambda row: -(row.reward or 0)),
    "worst first": lambda rows: sorted(_scored(rows), key=lambda row: row.reward or 0),
    "truncated": lambda rows: [row for row in rows if row.finish in CUT_SHORT],
    "errored": lambda rows: [row for row in rows if row.error],
    "selected": lambda rows: [row for row in rows if row.selection in _TRAINED],
}


def _scored(rows: list[SampleRow]) -> list[SampleRow]:
    return [row for row in rows if row.reward is not None]


def _content(row: SampleRow) -> tuple[object, ...]:
    """When its step ends, a reply is listed anew under another id."""
    return row.step, row.group, row.row, row.response_tokens, row.excerpt


def _advantage(row: SampleRow) -> Text:
    if not row.advantage:
        return Text(number(row.advantage), "dim")
    return Text(f"{row.advantage:+.2f}", "green" if row.advantage > 0 else "red")


_ADVANTAGE = Column("ADV", _advantage, 6, True)
_SELECTION: Column[SampleRow] = Column(
    "SELECTION",
    lambda row: Text(one_line(row.selection or "-", 9), _TRAINED.get(row.selection or "", "dim")),
    9,
)


class Samples(Pane):
    """Follows the newest step, until the user picks a step or starts to read."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "left_square_bracket", "seek(-1)", "Step", key_display="[ ]", tooltip="An earlier or later step"
        ),
        Binding("right_square_bracket", "seek(1)", show=False),
        Binding("enter", "read", "Read", tooltip="Give the conversation the whole screen"),
        Binding("o", "only", "Only", tooltip="Best, worst, truncated, errored, selected, or all"),
        Binding("c", "colour", "Colour", tooltip="Colour the tokens"),
        Binding("t", "track", "Track", tooltip="Follow this prompt through training"),
        Binding("h", "held_out", "Held out", tooltip="Held-out or training replies"),
        Binding("n", "newest", "Newest", tooltip="Follow the newest step"),
    ]
    searchable = True

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._wanted, self._only, self._colouring = protocol.FindSamples(""), "", ""
        self._fetched: tuple[protocol.FindSamples, object] | None = None
        self._further = 0
        """Steps still to go, for keys that came while the daemon was being asked."""
        self._page = SamplePage(None, [], 0, False)
        self._reading: Reading | None = None
        self._read: tuple[object, ...] = ()
        self._firsts: set[int] = set()
        self._which, self._verdict, self._pager = Bar(), Bar(classes="rule"), Pager()
        self._rows: Rows[SampleRow] = Rows(
            [
                Column("GROUP", self._group, 10),
                Column(
                    "REWARD", lambda row: Text("error", "red") if row.error else number(row.reward), 7, True
                ),
                Column(
                    "PARTS",
                    lambda row: one_line(" ".join(f"{k} {v:.3g}" for k, v in row.rewards.items()), 40),
                    30,
                    needs=120,
                ),
                _ADVANTAGE,
                Column("TOKENS", lambda row: str(row.response_tokens), 6, True),
                Column(
                    "END",
                    lambda row: Text(one_line(row.finish, 9), "dim" if row.finish == "stop" else "yellow"),
                    6,
                ),
                Column("REPLY", lambda row: one_line(row.excerpt, 200)),
            ],
            key=lambda row: row.id,
        )

    def compose(self) -> ComposeResult:
        yield from (self._which, self._rows, self._verdict, self._pager)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.want())

    def on_unmount(self) -> None:
        self.app.theme_changed_signal.unsubscribe(self)  # which would keep it alive

    @property
    def step(self) -> int | None:
        return self._rows.current.step if self._rows.current else self._page.step

    def open(self, step: int) -> None:
        self._ask(step=step, row=None, eval=step == 0)

    def _ask(self, **changes: object) -> None:
        self._wanted, self._further = replace(self._wanted, **{"seek": 0} | changes), 0
        self.want()

    def _group(self, row: SampleRow) -> Text:
        name = f"row {row.row}" if self._wanted.row is None else f"step {row.step}"
        if row.label and self._wanted.row is None:  # "deduction proposer" is "ded. prop."
            name = "{:.3}. {:.4}.".format(*one_line(row.label, 40).split(), "")
        return Text(name, "bold") if row.id in self._firsts else Text("  ·", "dim")

    async def reload(self, link: Link, run: RunDetail) -> None:
        wanted = self._wanted = replace(self._wanted, run=run.id, search=self.search)
        if self._fetched != (wanted, self._age(run)):
            page = await link.ask(wanted)
            if wanted != self._wanted:
                return  # a key was pressed meanwhile, and another reload is on its way
            if further := self._further:
                self._ask(step=page.step, seek=1 if further > 0 else -1)
                self._further = further - self._wanted.seek
                return
            if wanted.seek:
                self._wanted = replace(wanted, step=page.step, seek=0)
            before = self._fetched and self._fetched[0]
            same = before and (before.row, before.eval, before.search) == (
                wanted.row,
                wanted.eval,
                wanted.search,
            )
            if (chosen := self._rows.current) and chosen not in page.rows:
                chosen = next((row for row in page.rows if _content(row) == _content(chosen)), None)
            anew = not chosen and (not same or page.step != self._page.step)
            self._page = page
            self._fetched = self._wanted, self._age(run)
            self._list(anew=anew, at=chosen)
        self._describe(run)
        await self._read_current(link)

    def _age(self, run: RunDetail) -> object:
        """What the page depends on. A step that has ended changes only if it is done again."""
        pinned = self._wanted.step is not None and self._wanted.row is None
        ended = pinned and self._page.total and not self._page.under_way
        return (run.step, len(run.attempts), run.workers) if ended else run.seq

    @property
    def _has_selections(self) -> bool:
        return any(row.selection for row in self._page.rows)

    def _list(self, *, anew: bool, at: SampleRow | None = None) -> None:
        rows, page = _FILTERS[self._only](self._page.rows), self._page
        use = _SELECTION if self._has_selections else _ADVANTAGE
        self._rows.columns = [use if one in (_SELECTION, _ADVANTAGE) else one for one in self._rows.columns]
        pairs = zip(rows, [None, *rows], strict=False)
        self._firsts = {
            b.id for b, a in pairs if not a or (a.step, a.group, a.row) != (b.step, b.group, b.row)
        }
        empty = "No reply matches." if page.total else "There are no such samples yet."
        if not page.total and page.step is not None:
            empty = f"No such samples of step {page.step} are kept.\n[ and ] go to the nearest that are."
        self._rows.show(rows, empty=empty, from_the_top=anew, at=at)

    def _describe(self, run: RunDetail) -> None:
        page, wanted, shown = self._page, self._wanted, len(self._rows.items)
        count = f"{page.total}" if shown == page.total else f"{shown} of {page.total}"
        line = Text(f"{count} {'held-out' if wanted.eval else 'training'} replies")
        if wanted.row is not None:
            steps: dict[int, list[float]] = {}
            for row in _scored(page.rows):
                steps.setdefault(row.step, []).append(row.reward or 0)
            means = [sum(rewards) / len(rewards) for rewards in steps.values()]
            line = Text.assemble(
                (f"row {wanted.row} through training: ", "bold"), line, " ", look.sparkline(means, 20)
            )
        elif page.step is not None:
            line = Text.assemble((f"step {page.step}: ", "bold"), line)
        if page.under_way and (now := run.progress) and wanted.row is None:
            line += Text.assemble(f" so far, of {now.asked} ", look.gauge(now.done / max(1, now.asked), 12))
        notes = [self._only, self.search and f"/{one_line(self.search, 20)}"]
        notes += ["following" * (wanted.step is None and wanted.row is None)]
        self._which.show(line, right=Text(" " + ", ".join(filter(None, notes)), "yellow"))

    async def _read_current(self, link: Link) -> None:
        row, colouring = self._rows.current, self._colouring
        if self._read == (
            read := (row and _content(row), self.search, row and row.id, colouring, self.app.theme)
        ):
            return
        try:
            self._reading = (
                await link.ask(protocol.ReadSample(row.id, pieces=bool(colouring))) if row else None
            )
        except BadInput:  # its step has ended, and the reply is listed anew
            self._reading = None
        background = self._pager.background_colors[1]
        shades = [Style(bgcolor=background.blend(Color(255, 64, 32), n / 12).rich_color) for n in range(9)]
        prompt, reply = (
            conversation.paragraphs(self._reading, colouring, shades) if self._reading else ([], [])
        )
        self._pager.search = self.search
        self._pager.show(prompt + reply, anew=read[:2] != self._read[:2], begin=next(iter(reply), None))
        key = (
            Text.assemble(f" {colouring} ", *((" ", shade) for shade in shades[::2]), " 5 nats")
            if colouring
            else None
        )
        self._verdict.show(conversation.verdict(self._reading.sample) if self._reading else Text(), right=key)
        self._read = read

    def on_rows_moved(self) -> None:
        if self._wanted.step is None and self._wanted.row is None:
            self._ask(step=self._page.step)
        self.want()

    def on_rows_chosen(self) -> None:
        self.action_read()

    def action_seek(self, side: int) -> None:
        if self._wanted.seek:
            self._further += side
        else:
            self._ask(step=self.step, seek=side, row=None)

    def action_newest(self) -> None:
        self._ask(step=None, row=None)

    def action_held_out(self) -> None:
        at = self._wanted.step
        self._ask(
            eval=not self._wanted.eval, row=None, step=None if at is None else at + 1, seek=-(at is not None)
        )

    def action_track(self) -> None:
        if self._wanted.row is not None:
            self._ask(row=None, step=self.step)
        elif row := self._rows.current:
            self._ask(row=row.row, step=row.step)

    def action_only(self) -> None:
        self._only = following(_FILTERS, self._only)
        if self._only == "selected" and not self._has_selections:
            self._only = ""
        self._list(anew=True)
        self.want()

    def action_colour(self) -> None:
        arrays = self._reading.sample.arrays if self._reading else {}
        ring = ["", *(name for name, (needed, _) in conversation.COLOURINGS.items() if needed in arrays), ""]
        self._colouring = ring[ring.index(self._colouring) + 1] if self._colouring in ring else ""
        if len(ring) == 2:
            self.notify("A reply's tokens are known once its step has ended.")
        self.want()

    def action_read(self) -> None:
        self._rows.display = not self._rows.display
        (self._rows if self._rows.display else self._pager).focus()
        self.on_rows_moved()

    def take_focus(self) -> None:
        (self._rows if self._rows.display else self._pager).focus()

    def back(self) -> bool:
        if not self._rows.display:
            self.action_read()
        elif self._wanted.row is not None:
            self.action_track()
        else:
            return super().back()
        return True
