"""One chart: a title with the values at the cursor, and marks along its axis."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.app import ComposeResult, RenderResult
from textual.containers import Grid
from textual.message import Message
from textual.strip import Strip
from textual_hires_canvas import Canvas
from textual_plot import AxisFormatter, HiResMode, PlotWidget
from textual_plot.plot_widget import Legend

from rlctl.reports import Curve
from rlctl.text import number, one_line
from rlctl.tui.widgets.rows import strip_of
from rlctl.tui.widgets.scales import Scale, round_numbers, short, smoothed

MARGIN = 8
_LIGHT = str.maketrans("┃━┗┫┳┣╋", "│─└┤┬└┼")  # two thin axes, of the library's heavy frame


@dataclass(frozen=True)
class Line:
    curve: Curve
    colour: str
    label: str = ""

    def at(self, step: int) -> str:
        """The value of the last bin that starts by a step."""
        curve, index = self.curve, bisect.bisect_right(self.curve.first, step) - 1
        if index < 0:
            return "-"
        if curve.mean[index] is None:
            return "not finite"
        return "≈" * (curve.first[index] != curve.last[index]) + number(curve.mean[index])


@dataclass(frozen=True)
class Picture:
    name: str
    lines: Sequence[Line]
    span: tuple[int, int]
    smoothing: float
    log: bool


class _Ticks(AxisFormatter):
    def __init__(self, labels: Mapping[float, str]) -> None:
        self._labels = labels

    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        return list(self._labels)

    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        return [self._labels[tick] for tick in ticks]


class _Face(Canvas):
    """Lays over the picture what changes with each key, so that the curves need not be drawn again."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {"face--cursor"}
    heading, cursor = Text(), -1
    marks: Mapping[int, Text] = {}

    def render_line(self, y: int) -> Strip:
        width = self.size.width
        if y == 0:
            heading = self.heading.copy()
            heading.truncate(max(1, width - 1), overflow="ellipsis")
            return strip_of(heading, self, self.rich_style).adjust_cell_length(width, self.rich_style)
        framed = super().render_line(y).crop(0, width - 1).adjust_cell_length(width, self.rich_style)
        strip = Strip(Segment(text.translate(_LIGHT), style) for text, style, _ in framed)
        for x, mark in self.marks.items() if y == self.size.height - 1 else ():
            strip = self._over(strip, x, mark)
        if not 0 < self.cursor < width - 1:
            return strip
        tint = Style(bgcolor=self.get_component_rich_style("face--cursor").bgcolor)
        before, under, after = strip.divide([self.cursor, self.cursor + 1, max(width, strip.cell_length)])
        return Strip([*before, *Segment.apply_style(under, post_style=tint), *after])

    def _over(self, strip: Strip, x: int, text: Text) -> Strip:
        return Strip.join(
            [strip.crop(0, x), strip_of(text, self, self.rich_style), strip.crop(x + text.cell_len)]
        )


class Chart(PlotWidget, can_focus=False, inherit_bindings=False):
    @dataclass
    class Clicked(Message):
        chart: "Chart"
        step: int
        twice: bool

    @dataclass
    class Wheeled(Message):
        closer: bool

    def __init__(self) -> None:
        super().__init__(allow_pan_and_zoom=False)
        self.picture: Picture | None = None
        self._face, self._pointed = _Face(1, 1, id="plot"), (0, Text(), dict[int, Text]())
        self._drawn: object = None

    def compose(self) -> ComposeResult:
        with Grid():
            yield from (Canvas(1, 1, id=f"margin-{side}") for side in ("top", "left"))
            yield self._face
            yield Canvas(1, 1, id="margin-bottom")
        yield Legend(id="legend")

    def on_mount(self) -> None:
        self.margin_top, self.margin_bottom, self.margin_left = 0, 1, MARGIN

    def show(self, picture: Picture) -> None:
        if picture != self.picture:
            self.picture = picture
            self.clear()  # which has it rendered

    def point(self, step: int, marks: Mapping[int, Text], *, chosen: bool) -> None:
        if not (picture := self.picture):
            return
        heading = Text.assemble((one_line(picture.name, 40), "bold reverse" if chosen else "bold"))
        for line in picture.lines:
            heading.append(f" {line.label} {line.at(step)}".replace("  ", " "), line.colour)
        if broken := sum(sum(line.curve.not_finite) for line in picture.lines):
            heading.append(f" ✕{broken}", "red")
        if picture.log:
            hidden = any(low is not None and low <= 0 for line in picture.lines for low in line.curve.low)
            heading.append(" log" + ", ≤0 hidden" * hidden, "dim")
        pointed = step, heading, dict(marks)
        if pointed != self._pointed:
            self._pointed = pointed
            self._lay_over()

    def _lay_over(self) -> None:
        (step, heading, marks), face = self._pointed, self._face
        first, last = self.picture.span if self.picture else (0, 0)

        def column(step: int) -> int:
            return 1 + int(self._across(step) * (face.size.width - 2))

        face.heading, face.cursor = heading, column(step) if first <= step <= last else -1
        face.marks = {column(at): mark for at, mark in marks.items() if first <= at <= last}
        face.refresh()

    def _across(self, step: float) -> float:
        first, last = self.picture.span if self.picture else (0, 1)
        return min(max((step - first) / (last - first), 0.0), 1.0) * 0.999

    def render(self) -> RenderResult:
        size, picture = self._face.size, self.picture
        if not picture or size.width < 4 or size.height < 3:
            return ""
        with self._face.batch_refresh():
            if self._drawn != (picture, size):
                self._drawn = picture, size
                self._draw(picture, size.width, size.height)
                self._lay_over()
            return super().render()

    def _draw(self, picture: Picture, width: int, height: int) -> None:
        """Both axes run from 0 to 1, which keeps huge and tiny numbers from the library's arithmetic."""
        curves = [line.curve for line in picture.lines]
        alone = len({curve.run for curve in curves}) == 1
        shown = [[*one.low, *one.high] if alone else smoothed(one.mean, picture.smoothing) for one in curves]
        scale = Scale.around(itertools.chain(*shown), log=picture.log)
        steps = [step for step in round_numbers(*picture.span, max(2, width // 9)) if step.is_integer()]
        labels = {self._across(step): f"{step:.0f}" if step % 1000 else short(step) for step in steps}
        self.clear()
        self.set_xlimits(0, 1)
        self.set_ylimits(0, 1)
        self.set_x_formatter(_Ticks(labels))
        self.set_y_formatter(_Ticks(scale.ticks(max(4, height // 3))))
        for line in picture.lines:
            curve = line.curve
            xs = [
                self._across((first + last) / 2) for first, last in zip(curve.first, curve.last, strict=True)
            ]
            sparse = bool(line.label) and len(xs) < width // 3
            if alone and (curve.width > 1 or picture.smoothing) and not sparse:  # a mean hides spikes
                extremes = {(x, scale.place(y)) for x, y in zip(2 * xs, curve.low + curve.high, strict=True)}
                self._dots([(x, y) for x, y in extremes if y is not None], f"dim {line.colour}")
            ys = list(map(scale.place, smoothed(curve.mean, 0 if sparse else picture.smoothing)))
            for finite, stretch in itertools.groupby(
                zip(xs, ys, strict=True), lambda point: point[1] is not None
            ):
                across, up = zip(*stretch, strict=True)
                if finite:
                    self.plot(across, up, line.colour, HiResMode.BRAILLE)
                if finite and (sparse or len(across) == 1):
                    self.scatter(across, up, "●", line.colour)
            if broken := [x for x, count in zip(xs, curve.not_finite, strict=True) if count]:
                self.scatter(broken, [0.999] * len(broken), "✕", "bold red")

    def _dots(self, points: list[tuple[float, float]], style: str) -> None:
        if points:
            across, up = zip(*points, strict=True)
            self.scatter(across, up, marker_style=style, hires_mode=HiResMode.BRAILLE)

    def on_click(self, event: events.Click) -> None:
        if self.picture:
            (first, last), inside = self.picture.span, self._face.region.shrink((0, 1, 0, 1))
            share = (event.screen_x - inside.x + 0.5) / max(1, inside.width)
            self.post_message(self.Clicked(self, round(first + share * (last - first)), event.chain == 2))

    def on_mouse_scroll_up(self) -> None:
        self.post_message(self.Wheeled(closer=True))

    def on_mouse_scroll_down(self) -> None:
        self.post_message(self.Wheeled(closer=False))
