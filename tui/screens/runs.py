"""The first screen, which lists the runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rlctl.rpc import protocol
from rlctl.rpc.reports import Run
from rlctl.text.display import duration, number, one_line
from rlctl.tui import visuals
from rlctl.tui.choices import next_choice, toggle
from rlctl.tui.client import AsyncClient
from rlctl.tui.screens.steering import SteeringScreen
from rlctl.tui.widgets.bar import Bar
from rlctl.tui.widgets.table import Column, Table

_ENDED_SHOWN = 2000
_SORT_KEYS: dict[str, Callable[[Run], Any]] = {
    "newest": lambda run: -run.submitted_at,
    "name": lambda run: run.name,
    "state": lambda run: ("running", "starting", "queued", "paused", "failed", run.state).index(run.state),
    "reward": lambda run: math.inf if run.reward is None else -run.reward,
    "held-out": lambda run: math.inf if run.eval_reward is None else -run.eval_reward,
    "step": lambda run: -run.step,
}
_NO_RUNS = "There are no runs yet.\n\nIn a shell:  rlctl submit quickstart"


def _note(run: Run) -> Text:
    guards = f"! {one_line(' '.join(run.warnings), 200)}  " if run.warnings else ""
    reason = one_line(run.reason, 400), "red" if run.state == "failed" else ""
    return Text.assemble((guards, "yellow"), reason)


def _progress(run: Run) -> Text:
    return visuals.gauge(run.step / max(run.steps, 1), 10, visuals.STATE_COLORS[run.state])


def _matches(run: Run, words: list[str]) -> bool:
    text = f"{run.id} {run.name} {run.state} {run.owner} {' '.join(run.warnings)}".casefold()
    return all(word in text for word in words)


class RunsScreen(SteeringScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open", tooltip="Open the run"),
        Binding("space", "mark", "Mark", tooltip="Mark the run, to compare or steer several"),
        Binding("c", "compare", "Compare", tooltip="Compare the marked runs"),
        Binding("n", "app.cluster", "Nodes", tooltip="The cluster: nodes, devices and the queue"),
        Binding("s", "sort", "Sort", tooltip="Sort by the next column"),
        Binding("S", "reverse", "Reverse the order", show=False),
    ]
    AUTO_FOCUS = "Table"

    def __init__(self, client: AsyncClient) -> None:
        super().__init__(client)
        self.runs: list[Run] | None = None
        self._marked: list[str] = []
        self._search = ""
        self._order = "newest"
        self._reversed = False
        self._sparklines: dict[str, tuple[int, Text]] = {}
        self._summary = Bar(classes="rule")
        self._reason = Bar()
        self._table: Table[Run] = Table(
            [
                Column("", lambda run: Text("●" if run.id in self._marked else "", "bold yellow"), 1),
                Column("ID", lambda run: Text(run.id, "dim"), 8, hide_below=110),
                Column("NAME", lambda run: one_line(run.name, 64), 16),
                Column("OWNER", lambda run: one_line(run.owner, 64), 8, hide_below=130),
                Column("STATE", visuals.state, 9),
                Column("", _progress, 10, hide_below=120),
                Column("STEP", lambda run: f"{run.step}/{run.steps}", 9, right=True),
                Column("LEFT", lambda run: duration(run.seconds_left), 6, right=True),
                Column(
                    "REWARD", lambda run: number(run.reward and float(f"{run.reward:.3g}")), 6, right=True
                ),
                Column("", lambda run: self._sparklines.get(run.id, (0, ""))[1], 8),
                Column("HELD-OUT", lambda run: number(run.eval_reward), 8, right=True, hide_below=100),
                Column("DEVICES", visuals.devices, 7, right=True),
                Column("NOTE", _note),
            ],
            key=lambda run: run.id,
        )

    def body(self) -> ComposeResult:
        yield from (self._table, self._summary, self._reason)

    async def reload(self) -> None:
        runs = await self.client.ask(protocol.ListRuns(_ENDED_SHOWN))
        if runs != self.runs:
            self.runs = runs
            ids = {run.id for run in runs}
            self._marked = [id for id in self._marked if id in ids]
            self._sparklines = {id: line for id, line in self._sparklines.items() if id in ids}
            self._show_runs()
        if stale := self._stale_sparklines():
            curves = await self.client.ask(protocol.GetCurves([run.id for run in stale], ["reward/mean"], 16))
            for run, curve in zip(stale, curves, strict=True):
                self._sparklines[run.id] = run.step, visuals.sparkline(curve.mean, 8)
            self._table.refresh()

    def _stale_sparklines(self) -> list[Run]:
        return [run for run in self._table.in_view if self._sparklines.get(run.id, (0,))[0] != run.step][:256]

    def _show_runs(self, *, reset: bool = False) -> None:
        runs = self.runs or []
        words = self._search.casefold().split()
        shown = [run for run in runs if _matches(run, words)]
        shown.sort(key=_SORT_KEYS[self._order], reverse=self._reversed)
        empty = "No run matches. Esc clears the filter." if runs else _NO_RUNS
        if not runs and not self.client.read_only:
            empty += "\nOr here:  press a"
        self._table.show(shown, empty=empty, reset=reset)
        amount = f"{len(shown)} of {len(runs)}" if words else len(runs)
        title = Text.assemble(("rlctl", "bold"), f"  {amount} {'run' if len(runs) == 1 else 'runs'}")
        for state in ("queued", "running", "failed"):
            if count := sum(run.state == state for run in runs):
                title.append(f"  {count} {state}", visuals.STATE_COLORS[state])
        notes = visuals.notes(
            words and f"/{self._search}",
            self._marked and f"{len(self._marked)} marked",
            f"by {self._order} ↑" if self._reversed else f"by {self._order}",
            self.client.read_only and "read-only",
        )
        self.heading.show(title, right=Text(" " + one_line(notes, 60)))
        self.refresh_bindings()
        self.on_table_row_highlighted()

    def on_table_row_highlighted(self) -> None:
        if run := self._table.current:
            details = f"  owner: {one_line(run.owner, 64)}  priority: {run.priority}  {run.demand}"
            self._summary.show(Text(visuals.title(run), "bold"), Text(details))
            self._reason.show(_note(run))
        else:
            self._summary.show()
            self._reason.show()
        if self._stale_sparklines():
            self.mark_stale()

    def targets(self) -> Sequence[Run]:
        if self._marked:
            runs = {run.id: run for run in self.runs or ()}
            return [runs[id] for id in self._marked]
        return [self._table.current] if self._table.current else []

    def filter_text(self) -> str:
        return self._search

    def filter_by(self, text: str) -> None:
        self._search = text
        self._show_runs(reset=True)

    def back(self) -> bool:
        if not super().back():
            self._marked = []
            self._show_runs()
        return True

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "back":
            return bool(self._search or self._marked) or self.focused is not self._table
        if action in ("open", "mark", "compare", "sort", "reverse"):
            return bool(self.runs)
        return super().check_action(action, parameters)

    def on_table_row_selected(self) -> None:
        self.action_open()

    def on_table_header_selected(self, event: Table.HeaderSelected) -> None:
        order = event.title.lower()
        if order in _SORT_KEYS:
            self._reversed = order == self._order and not self._reversed
            self._order = order
            self._show_runs(reset=True)

    def action_open(self) -> None:
        if run := self._table.current:
            self.post_message(self.Opened(run.id))

    def action_mark(self) -> None:
        if run := self._table.current:
            toggle(self._marked, run.id)
            self._table.action_move(1)
            self._show_runs()

    def action_compare(self) -> None:
        if 2 <= len(self._marked) <= len(visuals.PALETTE):
            self.post_message(self.Opened(*self._marked))
        else:
            self.notify(f"First mark 2 to {len(visuals.PALETTE)} runs with the space bar.")

    def action_sort(self) -> None:
        self._order = next_choice(_SORT_KEYS, self._order)
        self._show_runs(reset=True)

    def action_reverse(self) -> None:
        self._reversed = not self._reversed
        self._show_runs(reset=True)
