"""The Samples tab, which lists the completions of one step or one prompt, and shows the selected one."""

import itertools
import operator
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
from rlctl.rpc.reports import RunDetail, SampleDetail, SamplePage, SampleRow
from rlctl.run.events import TRUNCATED_FINISHES
from rlctl.text.display import number, one_line
from rlctl.tui import visuals
from rlctl.tui.choices import next_choice
from rlctl.tui.client import AsyncClient
from rlctl.tui.panes import conversation, token_colors
from rlctl.tui.panes.pane import Pane
from rlctl.tui.widgets.bar import Bar
from rlctl.tui.widgets.pager import Pager
from rlctl.tui.widgets.table import Column, Table

_group_key = operator.attrgetter("step", "group", "row")
_SELECTION_STYLES = {"selected": "bold green", "rejected": "red"}
_FILTERS: dict[str, Callable[[list[SampleRow]], list[SampleRow]]] = {
    "": lambda rows: sorted(rows, key=_group_key),
    "best first": lambda rows: sorted(_scored(rows), key=lambda row: -(row.reward or 0)),
    "worst first": lambda rows: sorted(_scored(rows), key=lambda row: row.reward or 0),
    "truncated": lambda rows: [row for row in rows if row.finish in TRUNCATED_FINISHES],
    "errored": lambda rows: [row for row in rows if row.error],
    "selected": lambda rows: [row for row in rows if row.selection in _SELECTION_STYLES],
}


def _scored(rows: list[SampleRow]) -> list[SampleRow]:
    return [row for row in rows if row.reward is not None]


def _content(row: SampleRow) -> tuple[object, ...]:
    """Identify a completion by its content, because it gets a new id when its step ends."""
    return row.step, row.group, row.row, row.response_tokens, row.excerpt


def _scope(request: protocol.FindSamples) -> tuple[object, ...]:
    return request.row, request.eval, request.search


def _advantage(row: SampleRow) -> Text:
    if not row.advantage:
        return Text(number(row.advantage), "dim")
    return Text(f"{row.advantage:+.2f}", "green" if row.advantage > 0 else "red")


def _reward(row: SampleRow) -> str | Text:
    return Text("error", "red") if row.error else number(row.reward)


def _reward_parts(row: SampleRow) -> str:
    return one_line(" ".join(f"{name} {value:.3g}" for name, value in row.rewards.items()), 40)


def _finish(row: SampleRow) -> Text:
    return Text(one_line(row.finish, 9), "dim" if row.finish == "stop" else "yellow")


def _excerpt(row: SampleRow) -> str | Text:
    if row.error and not row.excerpt:  # as when an agent fails before its first call
        return Text(one_line(row.error, 200), "red")
    return one_line(row.excerpt, 200)


def _selection(row: SampleRow) -> Text:
    return Text(one_line(row.selection or "-", 9), _SELECTION_STYLES.get(row.selection or "", "dim"))


_ADVANTAGE = Column("ADV", _advantage, 6, right=True)
_SELECTION = Column("SELECTION", _selection, 9)


class Samples(Pane):
    """Follows the newest step until the user picks a step or selects a completion."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left_square_bracket", "seek(-1)", "Step", key_display="[ ]", tooltip="Change the step"),
        Binding("right_square_bracket", "seek(1)", show=False),
        Binding("enter", "read", "Read", tooltip="Show the conversation full-screen"),
        Binding("o", "only", "Only", tooltip="Best, worst, truncated, errored, selected, or all"),
        Binding("c", "color", "Colour", tooltip="Colour the tokens"),
        Binding("t", "track", "Track", tooltip="Follow this prompt through training"),
        Binding("h", "held_out", "Held out", tooltip="Switch between held-out and training"),
        Binding("n", "newest", "Newest", tooltip="Follow the newest step"),
    ]
    searchable = True

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._request = protocol.FindSamples("")
        self._filter_name = ""
        self._color_mode = ""
        self._fetched: tuple[protocol.FindSamples, object] | None = None
        self._queued_seeks = 0
        """Steps still to move by, for keys that were pressed while a request was in flight."""
        self._page = SamplePage(None, [], 0, False)
        self._reading: SampleDetail | None = None
        self._shown: tuple[object, ...] = ()
        self._group_starts: set[int] = set()
        self._status = Bar()
        self._summary = Bar(classes="rule")
        self._pager = Pager()
        self._table: Table[SampleRow] = Table(
            [
                Column("GROUP", self._group, 10),
                Column("REWARD", _reward, 7, right=True),
                Column("PARTS", _reward_parts, 30, hide_below=120),
                _ADVANTAGE,
                Column("TOKENS", lambda row: str(row.response_tokens), 6, right=True),
                Column("FINISH", _finish, 6),
                Column("COMPLETION", _excerpt),
            ],
            key=lambda row: row.id,
        )

    def compose(self) -> ComposeResult:
        yield from (self._status, self._table, self._summary, self._pager)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.request_reload())

    def on_unmount(self) -> None:
        self.app.theme_changed_signal.unsubscribe(self)  # the subscription would keep the pane alive

    @property
    def step(self) -> int | None:
        return self._table.current.step if self._table.current else self._page.step

    @property
    def _following(self) -> bool:
        return self._request.step is None and self._request.row is None

    def open(self, step: int) -> None:
        self._change_request(step=step, row=None, eval=step == 0)

    def _change_request(self, **changes: object) -> None:
        self._request = replace(self._request, **{"seek": 0} | changes)
        self._queued_seeks = 0
        self.request_reload()

    def _group(self, row: SampleRow) -> Text:
        name = f"row {row.row}" if self._request.row is None else f"step {row.step}"
        if row.label and self._request.row is None:  # "deduction proposer" is "ded. prop."
            name = "{:.3}. {:.4}.".format(*one_line(row.label, 40).split(), "")
        return Text(name, "bold") if row.id in self._group_starts else Text("  ·", "dim")

    async def reload(self, client: AsyncClient, run: RunDetail) -> None:
        request = self._request = replace(self._request, run=run.id, search=self.search)
        if self._fetched != (request, self._version(run)):
            page = await client.ask(request)
            if request != self._request:
                return  # a key was pressed meanwhile, and another reload is on its way
            if queued := self._queued_seeks:
                self._change_request(step=page.step, seek=1 if queued > 0 else -1)
                self._queued_seeks = queued - self._request.seek
                return
            if request.seek:
                self._request = replace(request, step=page.step, seek=0)
            same = self._fetched and _scope(self._fetched[0]) == _scope(request)
            selected = self._table.current
            if selected and selected not in page.rows:
                selected = next((row for row in page.rows if _content(row) == _content(selected)), None)
            reset = not selected and (not same or page.step != self._page.step)
            self._page = page
            self._fetched = self._request, self._version(run)
            self._show_rows(reset=reset, at=selected)
        self._update_status(run)
        await self._show_conversation(client)

    def _version(self, run: RunDetail) -> object:
        """Return what the page depends on. A finished step changes only if a restart repeats it."""
        pinned = self._request.step is not None and self._request.row is None
        ended = pinned and self._page.total and not self._page.under_way
        return (run.step, len(run.attempts), run.workers) if ended else run.seq

    @property
    def _has_selections(self) -> bool:
        return any(row.selection for row in self._page.rows)

    def _show_rows(self, *, reset: bool, at: SampleRow | None = None) -> None:
        rows = _FILTERS[self._filter_name](self._page.rows)
        page = self._page
        use = _SELECTION if self._has_selections else _ADVANTAGE
        self._table.columns = [use if old in (_SELECTION, _ADVANTAGE) else old for old in self._table.columns]
        self._group_starts = {next(group).id for _, group in itertools.groupby(rows, _group_key)}
        empty = "No completion matches." if page.total else "There are no such samples yet."
        if not page.total and page.step is not None:
            empty = f"No such samples of step {page.step} are kept.\n[ and ] go to the nearest that are."
        self._table.show(rows, empty=empty, reset=reset, at=at)

    def _update_status(self, run: RunDetail) -> None:
        page = self._page
        request = self._request
        shown = len(self._table.items)
        count = f"{page.total}" if shown == page.total else f"{shown} of {page.total}"
        line = Text(f"{count} {'held-out' if request.eval else 'training'} completions")
        if request.row is not None:
            steps: dict[int, list[float]] = {}
            for row in _scored(page.rows):
                steps.setdefault(row.step, []).append(row.reward or 0)
            means = [sum(rewards) / len(rewards) for rewards in steps.values()]
            title = f"row {request.row} through training: ", "bold"
            line = Text.assemble(title, line, " ", visuals.sparkline(means, 20))
        elif page.step is not None:
            line = Text.assemble((f"step {page.step}: ", "bold"), line)
        if page.under_way and run.progress and request.row is None:
            gauge = visuals.gauge(run.progress.done / max(1, run.progress.asked), 12)
            line += Text.assemble(f" so far, of {run.progress.asked} ", gauge)
        search = self.search and f"/{one_line(self.search, 20)}"
        notes = visuals.notes(self._filter_name, search, self._following and "following")
        self._status.show(line, right=Text(f" {notes}", "yellow"))

    async def _show_conversation(self, client: AsyncClient) -> None:
        row = self._table.current
        color_mode = self._color_mode
        view = row and _content(row), self.search, row and row.id, color_mode, self.app.theme
        if view == self._shown:
            return
        try:
            reading = await client.ask(protocol.ReadSample(row.id, pieces=bool(color_mode))) if row else None
        except BadInput:  # the step has ended, and the completion has a new id
            reading = None
        self._reading = reading
        background = self._pager.background_colors[1]
        shades = [Style(bgcolor=background.blend(Color(255, 64, 32), n / 12).rich_color) for n in range(9)]
        prompt, completion = conversation.paragraphs(reading, color_mode, shades) if reading else ([], [])
        self._pager.search = self.search
        is_new = view[:2] != self._shown[:2]  # a new id, colouring or theme keeps the scroll position
        self._pager.show(prompt + completion, reset=is_new, begin=next(iter(completion), None))
        legend = Text.assemble(f" {color_mode} ", *((" ", shade) for shade in shades[::2]), " 5 nats")
        summary = conversation.summary(reading.sample) if reading else Text()
        self._summary.show(summary, right=legend if color_mode else None)
        self._shown = view

    def on_table_row_highlighted(self) -> None:
        if self._following:
            self._change_request(step=self._page.step)
        self.request_reload()

    def on_table_row_selected(self) -> None:
        self.action_read()

    def action_seek(self, direction: int) -> None:
        if self._request.seek:
            self._queued_seeks += direction
        else:
            self._change_request(step=self.step, seek=direction, row=None)

    def action_newest(self) -> None:
        self._change_request(step=None, row=None)

    def action_held_out(self) -> None:
        if self._request.step is None:
            self._change_request(eval=not self._request.eval, row=None)
        else:  # go to the nearest step at or before this one that has such samples
            self._change_request(eval=not self._request.eval, row=None, step=self._request.step + 1, seek=-1)

    def action_track(self) -> None:
        if self._request.row is not None:
            self._change_request(row=None, step=self.step)
        elif row := self._table.current:
            self._change_request(row=row.row, step=row.step)

    def action_only(self) -> None:
        self._filter_name = next_choice(_FILTERS, self._filter_name)
        if self._filter_name == "selected" and not self._has_selections:
            self._filter_name = ""
        self._show_rows(reset=True)
        self.request_reload()

    def action_color(self) -> None:
        arrays = self._reading.sample.arrays if self._reading else {}
        modes = ["", *(name for name, (needed, _) in token_colors.COLOR_MODES.items() if needed in arrays)]
        self._color_mode = next_choice(modes, self._color_mode) if self._color_mode in modes else ""
        if modes == [""] and self._reading and self._reading.sample.error and not self._page.under_way:
            self.notify("This episode failed, and has no tokens to colour.")
        elif modes == [""]:
            self.notify("A completion's tokens are known once its step has ended.")
        self.request_reload()

    def action_read(self) -> None:
        self._table.display = not self._table.display
        self.take_focus()
        self.on_table_row_highlighted()

    def take_focus(self) -> None:
        (self._table if self._table.display else self._pager).focus()

    def back(self) -> bool:
        if not self._table.display:
            self.action_read()
        elif self._request.row is not None:
            self.action_track()
        else:
            return super().back()
        return True
