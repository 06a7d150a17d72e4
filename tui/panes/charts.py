"""The Charts tab: a grid of charts that share one cursor and one zoom, for one run or several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.message import Message
from textual.widgets import Static

from rlctl.config.schema.metrics import with_eval_sets
from rlctl.rpc import protocol
from rlctl.rpc.reports import Curve, RunDetail
from rlctl.text.display import number
from rlctl.tui import visuals
from rlctl.tui.choices import next_choice
from rlctl.tui.client import AsyncClient
from rlctl.tui.dialogs import MultiSelect
from rlctl.tui.panes import markers
from rlctl.tui.panes.pane import Pane
from rlctl.tui.widgets.bar import Bar
from rlctl.tui.widgets.chart import MARGIN, Chart
from rlctl.tui.widgets.drawing import ChartData, Series

_DEFAULT_METRICS = (
    *("divergence", "eval/divergence", "selection/examples", "entropy", "response_tokens/mean"),
    *("episode/turns", "tools/errors", "selfplay/deduction/solve_rate", "selfplay/deduction/valid"),
    *("grad_norm", "kl", "loss", "eval/loss", "dpo/accuracy", "critic/explained_variance"),
    *("truncated_fraction", "zero_variance_fraction", "logprob_gap/max", "lr"),
)
"""The metrics that are charted by default, after the rewards."""
_PHASES = ("sample", "reward", "score", "train", "other", "tools", "weights")
_SMOOTHINGS = (0.0, 0.6, 0.9, 0.97)


class Charts(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "step(-1)", "Cursor", key_display="←→", tooltip="Move the cursor"),
        Binding("right", "step(1)", show=False),
        Binding("enter", "open", "Samples", tooltip="Open the samples at the cursor"),
        Binding("plus,equals_sign", "zoom(0.25)", "Zoom", key_display="+-", tooltip="Zoom around the cursor"),
        Binding("minus", "zoom(4)", show=False),
        Binding("m", "pick", "Metrics", tooltip="Choose the metrics"),
        Binding("s", "smooth", "Smooth", tooltip="Cycle the EMA smoothing"),
        Binding("l", "log", "Log", tooltip="Toggle the selected chart's log scale"),
        Binding("z", "enlarge", "Enlarge", tooltip="Show only the selected chart, or all"),
        Binding("up", "select(-1)", "Select a chart, on any page", key_display="↑↓", show=False),
        Binding("down", "select(1)", show=False),
        Binding("shift+left", "step(-10)", "Move ten times as far", key_display="shift+←→", show=False),
        Binding("shift+right", "step(10)", show=False),
        Binding("comma", "marker(-1)", "Jump to the previous marker", show=False),
        Binding("full_stop", "marker(1)", "Jump to the next marker", show=False),
        Binding("home", "step(-1000000)", "Jump to the first step", show=False),
        Binding("end", "step(1000000)", "Follow the newest step", show=False),
    ]
    searchable = True

    @dataclass
    class Opened(Message):
        step: int

    def __init__(self, picked: list[str], id: str | None = None) -> None:
        """All runs' charts share the list `picked`. While it is empty, the default metrics are shown."""
        super().__init__(id=id)
        self._picked = picked
        self._selected = 0
        self._enlarged = False
        self._runs: Sequence[RunDetail] = ()
        self._markers: list[markers.Marker] = []
        self._times: list[Curve] = []
        self._cursor: int | None = None
        """The cursor's step, or None while it follows the newest step."""
        self._zoom: tuple[int, int] | None = None
        self._smoothing = 0.0
        self._log_scaled: set[str] = set()
        self._bin_width = 1
        self._grid = Grid()
        self._empty = Static(id="empty")
        self._event_bar = Bar()
        self._time_bar = Bar()
        self._event_bar.can_focus = True  # focusing the pane itself would restyle every chart in it

    def compose(self) -> ComposeResult:
        yield from (self._grid, self._empty, self._event_bar, self._time_bar)

    @property
    def cursor(self) -> int:
        return self._newest if self._cursor is None else min(self._cursor, self._newest)

    @property
    def following(self) -> bool:
        return self._cursor is None

    @property
    def _newest(self) -> int:
        return max((run.step for run in self._runs), default=0)

    @property
    def _span(self) -> tuple[int, int]:
        """The range of steps on the x-axis. Reading it pans a zoomed range to keep the cursor in view."""
        if not self._zoom:
            return 0, max(self._newest, min(10, max((run.steps for run in self._runs), default=1)), 1)
        shift = max(0, self.cursor - self._zoom[1]) + min(0, self.cursor - self._zoom[0])
        self._zoom = self._zoom[0] + shift, self._zoom[1] + shift
        return self._zoom

    @property
    def _all_metrics(self) -> list[str]:
        return sorted({name for run in self._runs for name in run.metric_names})

    @property
    def _metrics(self) -> list[str]:
        known = self._all_metrics
        if self.search:
            return [name for name in known if self.search.casefold() in name.casefold()]
        defaults = with_eval_sets(["reward/mean", "eval/reward", *_DEFAULT_METRICS], known)
        if len(self._runs) < 2 and {"reward/mean", "eval/reward"} <= set(known):
            defaults.remove("eval/reward")  # it is a second line in the reward's chart
        before_step_1 = ["eval/reward"] if "eval/reward" in known else known[:1]
        return [name for name in self._picked or defaults if name in known] or before_step_1

    def _page(self) -> tuple[list[str], int]:
        """Return the visible metrics, and the number of columns."""
        names = self._metrics
        width, height = self.size or self.app.size
        self._selected = max(0, min(self._selected, len(names) - 1))
        columns = max(1, min(width // 40, 2), min(width // 52, 3))
        rows = max(1, min(height // 9, 2), min(height // 14, 3))
        per_page = 1 if self._enlarged else columns * rows
        page = names[self._selected // per_page * per_page :][:per_page]
        return page, max(1, -(-min(len(names), per_page) // rows))

    async def reload(self, client: AsyncClient, run: RunDetail) -> None:
        request = protocol.GetEvents(run=run.id, kinds=markers.EVENT_KINDS, limit=1000, last=True)
        self._markers = markers.from_events(run, (await client.ask(request)).records)
        await self.show(client, [run])

    async def show(self, client: AsyncClient, runs: Sequence[RunDetail]) -> None:
        if len(runs) > max(1, len(self._runs)):  # some key bindings apply only to a single run
            self.refresh_bindings()
        self._runs = runs
        one_run = len(runs) == 1
        page, columns = self._page()
        span = self._span
        extras = ["eval/reward", *(f"time/{phase}" for phase in _PHASES)] if one_run else []
        points = min(1024, max(16, 2 * ((self.size.width or self.app.size.width) // columns - MARGIN)))
        request = protocol.GetCurves([run.id for run in runs], [*{*page, *extras}], points, *span)
        curves = {(curve.run, curve.name): curve for curve in await client.ask(request)}
        self._bin_width = max((curve.width for curve in curves.values()), default=1)
        self._times = [curves[runs[0].id, name] for name in extras[1:]]

        self._grid.styles.grid_size_columns = columns
        if missing := [Chart() for _ in page[len(self._grid.children) :]]:
            await self._grid.mount_all(missing)
        for index, chart in enumerate(self._grid.query_children(Chart)):
            chart.display = index < len(page)
            if chart.display:
                name = page[index]
                lines = [Series(curves[run.id, name], visuals.PALETTE[n]) for n, run in enumerate(runs)]
                if one_run and name == "reward/mean" and "eval/reward" in runs[0].metric_names:
                    lines.append(Series(curves[runs[0].id, "eval/reward"], "yellow", "held out"))
                chart.show(ChartData(name, lines, span, self._smoothing, name in self._log_scaled))
        self._update_cursor()

    def _update_cursor(self) -> None:
        """Update everything that depends on the cursor: the charts' overlays, and the two lines below."""
        names = self._metrics
        symbols = {marker.step: markers.SYMBOLS[marker.kind] for marker in self._markers}
        for chart in self._grid.query_children(Chart):
            selected = bool(chart.data and chart.data.name in names[self._selected : self._selected + 1])
            chart.show_cursor(self.cursor, symbols, selected=selected)
        self._grid.display = bool(names)
        self._empty.display = not names
        if not names:
            self._empty.update("No metric matches." if self.search else "Charts appear after the first step.")
            self._event_bar.show()
            self._time_bar.show()
            return
        self._event_bar.show(self._events_at(self.cursor))
        notes = visuals.notes(
            self._smoothing and f"smoothed {self._smoothing}",
            self._zoom and "zoomed",
            self._bin_width > 1 and f"{self._bin_width} steps a point",
            f"↑↓ chart {self._selected + 1}/{len(names)}",
        )
        self._time_bar.show(self._time_at(self.cursor), right=Text(f" {notes}", "dim"))

    def _events_at(self, step: int) -> Text:
        """Describe the markers at a step or, if there are none, give a legend of the markers in use."""
        line = Text(f"step {step} (newest)" if self.following else f"step {step}", "bold")
        width = self._bin_width
        here = [marker for marker in reversed(self._markers) if marker.step // width == step // width]
        for marker in here:
            line += Text.assemble("  ", markers.SYMBOLS[marker.kind], (f" {marker.text}", "not bold"))
        if here:
            return line
        for kind in dict.fromkeys(marker.kind for marker in self._markers):
            line += Text.assemble("  ", markers.SYMBOLS[kind], (f" {kind}", "not bold dim"))
        shown = [chart.data for chart in self._grid.query_children(Chart) if chart.display and chart.data]
        if any(any(series.curve.not_finite) for data in shown for series in data.lines):
            line += Text.assemble(("  ✕", "red"), (" not finite", "not bold dim"))
        return line

    def _time_at(self, step: int) -> Text:
        parts = {
            curve.name.removeprefix("time/"): mean or 0
            for curve in self._times
            for first, mean in zip(curve.first, curve.mean, strict=True)
            if first // curve.width == step // curve.width
        }
        if not parts:
            return Text()
        seconds = float(f"{sum(parts.values()):.3g}")
        return Text(f"{number(seconds)} s ") + visuals.stacked_bar(parts, self.size.width // 8)

    def _move_to(self, step: int) -> None:
        before = self._span
        self._cursor = None if step >= self._newest else max(0, step)
        self._update_cursor()
        if self._span != before:
            self.request_reload()

    def action_step(self, by: int) -> None:
        self._move_to(self.cursor + by * self._bin_width)

    def action_marker(self, direction: int) -> None:
        steps = (marker.step for marker in self._markers)
        if ahead := [step for step in steps if (min(step, self._newest) - self.cursor) * direction > 0]:
            self._move_to(min(ahead, key=lambda step: step * direction))

    def action_zoom(self, factor: float) -> None:
        first, last = self._span
        cursor = self.cursor
        width = max(4, round((last - first) * factor))
        first = max(0, min(cursor - width // 2, self._newest - width))
        self._zoom = (first, first + width) if width < self._newest else None
        self.request_reload()

    def action_select(self, by: int) -> None:
        before = self._page()
        self._selected = (self._selected + by) % max(1, len(self._metrics))
        if self._page() == before:
            self._update_cursor()
        else:
            self.request_reload()

    def action_smooth(self) -> None:
        self._smoothing = next_choice(_SMOOTHINGS, self._smoothing)
        self.request_reload()

    def action_log(self) -> None:
        self._log_scaled ^= set(self._metrics[self._selected : self._selected + 1])
        self.request_reload()

    def action_enlarge(self) -> None:
        self._enlarged = not self._enlarged
        self.request_reload()

    def action_pick(self) -> None:
        def apply(names: list[str] | None) -> None:
            if names is not None:
                self._picked[:] = names
                self.search = ""
                self.request_reload()

        self.app.push_screen(MultiSelect("Metrics", self._all_metrics, self._metrics), apply)

    def action_open(self) -> None:
        self.post_message(self.Opened(self.cursor))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return len(self._runs) < 2 or action not in ("open", "marker")

    def back(self) -> bool:
        if not (self._enlarged or self._zoom):
            return super().back()
        if self._enlarged:
            self._enlarged = False
        else:
            self._zoom = None
        self.request_reload()
        return True

    def on_resize(self) -> None:
        self.request_reload()

    def on_chart_clicked(self, event: Chart.Clicked) -> None:
        if event.chart.data and event.chart.data.name in self._metrics:
            self._selected = self._metrics.index(event.chart.data.name)
        self._move_to(event.step)
        if event.double:
            self.action_open()

    def on_chart_scrolled(self, event: Chart.Scrolled) -> None:
        self.action_zoom(0.5 if event.zoom_in else 2)
