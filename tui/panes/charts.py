"""A grid of charts with one cursor and one zoom, for one run or for several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.message import Message
from textual.widgets import Static

from rlctl.rpc import protocol
from rlctl.rpc.reports import Curve, RunDetail
from rlctl.text.display import number
from rlctl.tui import look
from rlctl.tui.dialogs import Pick
from rlctl.tui.link import Link
from rlctl.tui.panes import marks
from rlctl.tui.panes.pane import Pane
from rlctl.tui.ring import following
from rlctl.tui.widgets.bar import Bar
from rlctl.tui.widgets.chart import MARGIN, Chart
from rlctl.tui.widgets.drawing import Line, Picture

_USUAL = (
    *(
        "reward/mean",
        "divergence",
        "eval/divergence",
        "selection/examples",
        "entropy",
        "response_tokens/mean",
    ),
    *("episode/turns", "tools/errors", "selfplay/deduction/solve_rate", "selfplay/deduction/valid"),
    *("grad_norm", "kl", "loss", "eval/loss", "dpo/accuracy", "critic/explained_variance"),
    *("truncated_fraction", "zero_variance_fraction", "logprob_gap/max", "lr"),
)
_PHASES = ("sample", "reward", "score", "train", "other", "tools", "weights")
_SMOOTHINGS = (0.0, 0.6, 0.9, 0.97)


class Charts(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "step(-1)", "Cursor", key_display="←→", tooltip="Move the cursor"),
        Binding("right", "step(1)", show=False),
        Binding("enter", "open", "Samples", tooltip="Open the samples at the cursor"),
        Binding("plus,equals_sign", "zoom(0.25)", "Zoom", key_display="+-", tooltip="Zoom about the cursor"),
        Binding("minus", "zoom(4)", show=False),
        Binding("m", "pick", "Metrics", tooltip="Choose the metrics"),
        Binding("s", "smooth", "Smooth", tooltip="Smooth more, or not at all"),
        Binding("l", "log", "Log", tooltip="A log scale for the chosen chart"),
        Binding("z", "enlarge", "Enlarge", tooltip="Only the chosen chart, or all"),
        Binding("up", "choose(-1)", "Choose a chart, on any page", key_display="↑↓", show=False),
        Binding("down", "choose(1)", show=False),
        Binding("shift+left", "step(-10)", "Move ten times as far", key_display="shift+←→", show=False),
        Binding("shift+right", "step(10)", show=False),
        Binding("comma", "mark(-1)", "The mark before", show=False),
        Binding("full_stop", "mark(1)", "The next mark", show=False),
        Binding("home", "step(-1000000)", "The first step", show=False),
        Binding("end", "step(1000000)", "Follow the newest step", show=False),
    ]
    searchable = True

    @dataclass
    class Opened(Message):
        step: int

    def __init__(self, picked: list[str], id: str | None = None) -> None:
        """`picked` is shared with other runs' charts. While it is empty, the usual metrics are shown."""
        super().__init__(id=id)
        self._picked, self._chosen, self._enlarged = picked, 0, False
        self._runs: Sequence[RunDetail] = ()
        self._marks: list[marks.Mark] = []
        self._times: list[Curve] = []
        self._cursor: int | None = None
        """None follows the newest step."""
        self._zoom: tuple[int, int] | None = None
        self._smoothing, self._logs, self._bin = 0.0, set[str](), 1
        self._grid, self._empty, self._story, self._time = Grid(), Static(id="empty"), Bar(), Bar()
        self._story.can_focus = True  # in its place, since a change of focus restyles all that is inside

    def compose(self) -> ComposeResult:
        yield from (self._grid, self._empty, self._story, self._time)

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
        if not self._zoom:
            return 0, max(self._newest, min(10, max((run.steps for run in self._runs), default=1)), 1)
        shift = max(0, self.cursor - self._zoom[1]) + min(0, self.cursor - self._zoom[0])
        self._zoom = self._zoom[0] + shift, self._zoom[1] + shift
        return self._zoom

    @property
    def _known(self) -> list[str]:
        return sorted({name for run in self._runs for name in run.metric_names})

    @property
    def _names(self) -> list[str]:
        known = self._known
        if self.search:
            return [name for name in known if self.search.casefold() in name.casefold()]
        apart = len(self._runs) > 1 or _USUAL[0] not in known  # else it is a line in the first chart
        usual = [_USUAL[0], *["eval/reward"] * apart, *_USUAL[1:]]
        before_step_1 = ["eval/reward"] if "eval/reward" in known else known[:1]
        return [name for name in self._picked or usual if name in known] or before_step_1

    def _page(self) -> tuple[list[str], int]:
        """The metrics that are in view, and the number of columns."""
        names, (width, height) = self._names, self.size if self.size else self.app.size
        self._chosen = max(0, min(self._chosen, len(names) - 1))
        columns = max(1, min(width // 40, 2), min(width // 52, 3))
        rows = max(1, min(height // 9, 2), min(height // 14, 3))
        room = 1 if self._enlarged else columns * rows
        page = names[self._chosen // room * room :][:room]
        return page, max(1, -(-min(len(names), room) // rows))

    async def reload(self, link: Link, run: RunDetail) -> None:
        found = await link.ask(protocol.GetEvents(run=run.id, kinds=marks.KINDS, limit=1000, last=True))
        self._marks = marks.marks_of(run, found.records)
        await self.show(link, [run])

    async def show(self, link: Link, runs: Sequence[RunDetail]) -> None:
        if len(runs) > max(1, len(self._runs)):  # some keys are for one run only
            self.refresh_bindings()
        self._runs, alone = runs, len(runs) == 1
        (page, columns), span = self._page(), self._span
        more = ["eval/reward", *(f"time/{phase}" for phase in _PHASES)] * alone
        points = min(1024, max(16, 2 * ((self.size.width or self.app.size.width) // columns - MARGIN)))
        request = protocol.GetCurves([run.id for run in runs], [*{*page, *more}], points, *span)
        curves = {(curve.run, curve.name): curve for curve in await link.ask(request)}
        self._bin = max((curve.width for curve in curves.values()), default=1)
        self._times = [curves[runs[0].id, name] for name in more[1:]]

        self._grid.styles.grid_size_columns = columns
        if missing := [Chart() for _ in page[len(self._grid.children) :]]:
            await self._grid.mount_all(missing)
        for place, chart in enumerate(self._grid.query_children(Chart)):
            chart.display = place < len(page)
            for name in page[place : place + 1]:
                lines = [Line(curves[run.id, name], look.PALETTE[n]) for n, run in enumerate(runs)]
                if alone and name == "reward/mean" and "eval/reward" in runs[0].metric_names:
                    lines.append(Line(curves[runs[0].id, "eval/reward"], "yellow", "held out"))
                chart.show(Picture(name, lines, span, self._smoothing, name in self._logs))
        self._point()

    def _point(self) -> None:
        cursor, names = self.cursor, self._names
        signs = {mark.step: marks.SIGNS[mark.kind] for mark in self._marks}
        for chart in self._grid.query_children(Chart):
            name = chart.picture and chart.picture.name
            chart.point(cursor, signs, chosen=[name] == names[self._chosen : self._chosen + 1])
        self._grid.display, self._empty.display = bool(names), not names
        if not names:
            why = (
                "No metric's name has this." if self.search else "The charts begin when the first step ends."
            )
            self._empty.update(why)
            self._story.show()
            self._time.show()
            return
        story = Text(f"step {cursor}" + " (newest)" * (self._cursor is None), "bold")
        here = [mark for mark in reversed(self._marks) if mark.step // self._bin == cursor // self._bin]
        for mark in here:
            story += Text.assemble("  ", marks.SIGNS[mark.kind], (f" {mark.text}", "not bold"))
        for kind in dict.fromkeys(mark.kind for mark in self._marks if not here):
            story += Text.assemble("  ", marks.SIGNS[kind], (f" {kind}", "not bold dim"))
        shown = [
            chart.picture for chart in self._grid.query_children(Chart) if chart.display and chart.picture
        ]
        if not here and any(sum(line.curve.not_finite) for picture in shown for line in picture.lines):
            story += Text.assemble(("  ✕", "red"), (" not finite", "not bold dim"))
        self._story.show(story)
        view = [f"smoothed {self._smoothing}"] * bool(self._smoothing) + ["zoomed"] * bool(self._zoom)
        view += [f"{self._bin} steps a point"] * (self._bin > 1) + [
            f"↑↓ chart {self._chosen + 1}/{len(names)}"
        ]
        self._time.show(self._time_at(cursor), right=Text(f" {', '.join(view)}", "dim"))

    def _time_at(self, step: int) -> Text:
        parts = {
            curve.name.removeprefix("time/"): mean or 0
            for curve in self._times
            for first, mean in zip(curve.first, curve.mean, strict=True)
            if first // curve.width == step // curve.width
        }
        if not parts:
            return Text()
        return Text(f"{number(float(f'{sum(parts.values()):.3g}'))} s ") + look.shares(
            parts, self.size.width // 8
        )

    def _move_to(self, step: int) -> None:
        before = self._span
        self._cursor = None if step >= self._newest else max(0, step)
        self._point()
        if self._span != before:
            self.want()

    def action_step(self, by: int) -> None:
        self._move_to(self.cursor + by * self._bin)

    def action_mark(self, side: int) -> None:
        ahead = [mark.step for mark in self._marks if (min(mark.step, self._newest) - self.cursor) * side > 0]
        if ahead:
            self._move_to(min(ahead, key=lambda step: step * side))

    def action_zoom(self, factor: float) -> None:
        (first, last), cursor = self._span, self.cursor
        width = max(4, round((last - first) * factor))
        first = max(0, min(cursor - width // 2, self._newest - width))
        self._zoom = (first, first + width) if width < self._newest else None
        self.want()

    def action_choose(self, by: int) -> None:
        before, self._chosen = self._page(), (self._chosen + by) % max(1, len(self._names))
        self._point() if self._page() == before else self.want()

    def action_smooth(self) -> None:
        self._smoothing = following(_SMOOTHINGS, self._smoothing)
        self.want()

    def action_log(self) -> None:
        self._logs ^= set(self._names[self._chosen : self._chosen + 1])
        self.want()

    def action_enlarge(self) -> None:
        self._enlarged = not self._enlarged
        self.want()

    def action_pick(self) -> None:
        def take(names: list[str] | None) -> None:
            if names is not None:
                self._picked[:], self.search = names, ""
                self.want()

        self.app.push_screen(Pick("Metrics", self._known, self._names), take)

    def action_open(self) -> None:
        self.post_message(self.Opened(self.cursor))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return len(self._runs) < 2 or action not in ("open", "mark")

    def back(self) -> bool:
        if not (self._enlarged or self._zoom):
            return super().back()
        self._enlarged, self._zoom = False, self._zoom if self._enlarged else None
        self.want()
        return True

    def on_resize(self) -> None:
        self.want()

    def on_chart_clicked(self, event: Chart.Clicked) -> None:
        if event.chart.picture and event.chart.picture.name in self._names:
            self._chosen = self._names.index(event.chart.picture.name)
        self._move_to(event.step)
        if event.twice:
            self.action_open()

    def on_chart_wheeled(self, event: Chart.Wheeled) -> None:
        self.action_zoom(0.5 if event.closer else 2)
