"""The list of runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rlctl.rpc import protocol
from rlctl.rpc.reports import Run
from rlctl.text.display import duration, number, one_line
from rlctl.tui import look
from rlctl.tui.link import Link
from rlctl.tui.ring import following
from rlctl.tui.screens.steering import SteeringScreen
from rlctl.tui.widgets.bar import Bar
from rlctl.tui.widgets.rows import Column, Rows

_ENDED_SHOWN = 2000
_ORDERS: dict[str, Callable[[Run], Any]] = {
    "newest": lambda run: -run.submitted_at,
    "name": lambda run: run.name,
    "state": lambda run: ("running", "starting", "queued", "paused", "failed", run.state).index(run.state),
    "reward": lambda run: math.inf if run.reward is None else -run.reward,
    "held-out": lambda run: math.inf if run.eval_reward is None else -run.eval_reward,
    "step": lambda run: -run.step,
}
_NONE = "There are no runs yet.\n\nIn a shell:  rlctl submit quickstart"


def _note(run: Run) -> Text:
    guards = f"! {one_line(' '.join(run.warnings), 200)}  " * bool(run.warnings)
    return Text.assemble(
        (guards, "yellow"), (one_line(run.reason, 400), "red" if run.state == "failed" else "")
    )


class RunsScreen(SteeringScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open", tooltip="Open the run"),
        Binding("space", "mark", "Mark", tooltip="Mark the run, to compare or steer several"),
        Binding("c", "compare", "Compare", tooltip="Compare the marked runs"),
        Binding("n", "app.cluster", "Nodes", tooltip="The cluster: nodes, devices and the queue"),
        Binding("s", "sort", "Sort", tooltip="Sort by the next column"),
        Binding("S", "reverse", "Reverse the order", show=False),
    ]
    AUTO_FOCUS = "Rows"

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.runs: list[Run] | None = None
        self._marked: list[str] = []
        self._text, self._order, self._reversed = "", "newest", False
        self._sparklines: dict[str, tuple[int, Text]] = {}
        self._about, self._why = Bar(classes="rule"), Bar()
        self._rows: Rows[Run] = Rows(
            [
                Column("", lambda run: Text("●" * (run.id in self._marked), "bold yellow"), 1),
                Column("ID", lambda run: Text(run.id, "dim"), 8, needs=110),
                Column("NAME", lambda run: one_line(run.name, 64), 16),
                Column("OWNER", lambda run: one_line(run.owner, 64), 8, needs=130),
                Column("STATE", look.state, 9),
                Column(
                    "",
                    lambda run: look.gauge(run.step / max(run.steps, 1), 10, look.STATES[run.state]),
                    10,
                    needs=120,
                ),
                Column("STEP", lambda run: f"{run.step}/{run.steps}", 9, True),
                Column("LEFT", lambda run: duration(run.seconds_left), 6, True),
                Column("REWARD", lambda run: number(run.reward and float(f"{run.reward:.3g}")), 6, True),
                Column("", lambda run: self._sparklines.get(run.id, (0, ""))[1], 8),
                Column("HELD-OUT", lambda run: number(run.eval_reward), 8, True, needs=100),
                Column("DEVICES", look.devices, 7, True),
                Column("NOTE", _note),
            ],
            key=lambda run: run.id,
        )

    def body(self) -> ComposeResult:
        yield from (self._rows, self._about, self._why)

    async def reload(self) -> None:
        if (runs := await self.link.ask(protocol.ListRuns(_ENDED_SHOWN))) != self.runs:
            self.runs, ids = runs, {run.id for run in runs}
            self._marked = [id for id in self._marked if id in ids]
            self._sparklines = {id: line for id, line in self._sparklines.items() if id in ids}
            self._list()
        if lacking := self._lacking_sparklines():
            curves = await self.link.ask(protocol.GetCurves([run.id for run in lacking], ["reward/mean"], 16))
            for run, curve in zip(lacking, curves, strict=True):
                self._sparklines[run.id] = run.step, look.sparkline(curve.mean, 8)
            self._rows.refresh()

    def _lacking_sparklines(self) -> list[Run]:
        return [run for run in self._rows.in_view if self._sparklines.get(run.id, (0,))[0] != run.step][:256]

    def _list(self, *, anew: bool = False) -> None:
        runs, words = self.runs or [], self._text.casefold().split()
        texts = (f"{run.id} {run.name} {run.state} {run.owner} {' '.join(run.warnings)}" for run in runs)
        shown = [
            run for run, text in zip(runs, texts, strict=True) if all(w in text.casefold() for w in words)
        ]
        shown.sort(key=_ORDERS[self._order], reverse=self._reversed)
        none = _NONE + "\nOr here:  press a" * (not self.link.read_only)
        self._rows.show(
            shown, empty="No run matches. Esc clears the filter." if runs else none, from_the_top=anew
        )
        counts = {state: sum(run.state == state for run in runs) for state in ("running", "queued", "failed")}
        amount = f"{len(shown)} of {len(runs)}" if words else len(runs)
        notes = [f"/{self._text}" * bool(words), f"{len(self._marked)} marked" * bool(self._marked)]
        notes += [f"by {self._order}{' ↑' * self._reversed}", "read-only" * self.link.read_only]
        self.heading.show(
            Text.assemble(("rlctl", "bold"), f"  {amount} run{'s' * (len(runs) != 1)}"),
            *(
                Text(f"  {counts[state]} {state}", look.STATES[state])
                for state in look.STATES
                if counts.get(state)
            ),
            right=Text(" " + one_line(", ".join(filter(None, notes)), 60)),
        )
        self.refresh_bindings()
        self.on_rows_moved()

    def on_rows_moved(self) -> None:
        run = self._rows.current
        about = run and f"  owner: {one_line(run.owner, 64)}  priority: {run.priority}  {run.demand}"
        self._about.show(Text.assemble((look.title(run), "bold"), about or "") if run else Text())
        self._why.show(_note(run) if run else Text())
        if self._lacking_sparklines():
            self.mark_stale()

    def targets(self) -> Sequence[Run]:
        runs = {run.id: run for run in self.runs or ()} if self._marked else {}
        return [runs[id] for id in self._marked] or list(filter(None, [self._rows.current]))

    def filter_text(self) -> str:
        return self._text

    def filter_by(self, text: str) -> None:
        self._text = text
        self._list(anew=True)

    def back(self) -> bool:
        if not super().back():
            self._marked = []
            self._list()
        return True

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "back":
            return bool(self._text or self._marked) or self.focused is not self._rows
        if action in ("open", "mark", "compare", "sort", "reverse"):
            return bool(self.runs)
        return super().check_action(action, parameters)

    def on_rows_chosen(self) -> None:
        self.action_open()

    def on_rows_title_clicked(self, event: Rows.TitleClicked) -> None:
        if (order := event.title.lower()) in _ORDERS:
            self._order, self._reversed = order, order == self._order and not self._reversed
            self._list(anew=True)

    def action_open(self) -> None:
        if run := self._rows.current:
            self.post_message(self.Opened(run.id))

    def action_mark(self) -> None:
        if run := self._rows.current:
            self._marked.remove(run.id) if run.id in self._marked else self._marked.append(run.id)
            self._rows.action_move(1)
            self._list()

    def action_compare(self) -> None:
        if 2 <= len(self._marked) <= len(look.PALETTE):
            self.post_message(self.Opened(*self._marked))
        else:
            self.notify(f"First mark 2 to {len(look.PALETTE)} runs with the space bar.")

    def action_sort(self) -> None:
        self._order = following(_ORDERS, self._order)
        self._list(anew=True)

    def action_reverse(self) -> None:
        self._reversed = not self._reversed
        self._list(anew=True)
