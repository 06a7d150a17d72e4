"""One chart: a title with the values at the cursor, and marks along its axis."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.containers import Grid
from textual.geometry import Region, Size
from textual.message import Message
from textual.strip import Strip
from textual_hires_canvas import Canvas
from textual_plot import AxisFormatter, HiResMode, PlotWidget
from textual_plot.plot_widget import Legend

from rlctl.text.display import one_line
from rlctl.tui.widgets.drawing import Drawing, Picture, draw, snap
from rlctl.tui.widgets.rows import strip_of

MARGIN = 8
_LIGHT = str.maketrans("┃━┗┫┳┣╋", "│─└┤┬└┼")  # two thin axes, of the library's heavy frame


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

    def render_lines(self, crop: Region) -> list[Strip]:
        self._under = self.rich_style  # slow to find, for each line
        self._tint = Style(bgcolor=self.get_component_rich_style("face--cursor").bgcolor)
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        width, height = self._canvas_size
        if y == 0 or y >= height:
            heading = self.heading.copy() if y == 0 else Text()
            heading.truncate(max(1, width - 1), overflow="ellipsis")
            return strip_of(heading, self, self._under).adjust_cell_length(width, self._under)
        cells = [*(self.get_pixel(x, y) for x in range(width - 1)), (" ", "")]
        for x, mark in self.marks.items() if y == height - 1 else ():
            cells[min(x, width - 1)] = mark.plain, str(mark.style)
        segments = []
        for (style, pointed), run in itertools.groupby(
            enumerate(cells), lambda at: (at[1][1], at[0] == self.cursor)
        ):
            own = self._under + Style.parse(style)
            text = "".join(character for _, (character, _) in run).translate(_LIGHT)
            segments.append(Segment(text, own + self._tint if pointed else own))
        return Strip(segments, width)


class Chart(PlotWidget, can_focus=False, inherit_bindings=False):
    """Only its canvases are visible, since Textual would paint each box behind them at every frame."""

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
        self._face, self._pointed = _Face(1, 1, id="plot"), (0, dict[int, Text]())
        self._drawn: tuple[Drawing, Size] | None = None

    def compose(self) -> ComposeResult:
        with Grid():
            yield from (Canvas(1, 1, id=f"margin-{side}") for side in ("top", "left"))
            yield self._face
            yield Canvas(1, 1, id="margin-bottom")
        yield Legend(id="legend")

    def on_mount(self) -> None:
        self.margin_top, self.margin_bottom, self.margin_left = 0, 1, MARGIN
        self.app.theme_changed_signal.subscribe(self, self._on_new_theme)

    def on_unmount(self) -> None:
        self.app.theme_changed_signal.unsubscribe(self)  # which would keep it alive

    def show(self, picture: Picture) -> None:
        if picture != self.picture:
            self.picture = picture
            self._draw()

    def on_canvas_resize(self) -> None:
        self._draw()
        self._lay_over()

    def _on_new_theme(self, _: object) -> None:
        self._drawn = None  # the axes' colours are in the canvas
        self.call_after_refresh(self._draw)

    def _draw(self) -> None:
        size = self._face.size
        if not self.picture or size.width < 4 or size.height < 3:
            return
        drawing = draw(self.picture, size.width - 2, size.height - 2)
        if self._drawn == (drawing, size):
            return
        self._drawn, self._needs_canvas_resize = (drawing, size), True
        self.clear()
        self.set_xlimits(0, 1)
        self.set_ylimits(0, 1)
        self.set_x_formatter(_Ticks(drawing.x_ticks))
        self.set_y_formatter(_Ticks(drawing.y_ticks))
        for kind, style, points in drawing.strokes:
            xs, ys = zip(*points, strict=True)
            if kind == "line":
                self.plot(xs, ys, style, HiResMode.BRAILLE)
            else:
                self.scatter(xs, ys, kind, style, HiResMode.BRAILLE if kind == "dots" else None)
        with self._face.batch_refresh():
            self.render()  # which is where the library draws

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
        if heading != self._face.heading:
            self._face.heading = heading
            self._face.refresh(Region(0, 0, self._face.size.width, 1))
        self._pointed = step, dict(marks)
        self._lay_over()

    def _lay_over(self) -> None:
        (step, marks), face, picture = self._pointed, self._face, self.picture
        if not picture or (columns := face.size.width - 2) < 1:
            return

        def column(step: int) -> int:
            return (
                1 + int(snap(share, columns) * columns) if 0 <= (share := picture.across(step)) <= 1 else -1
            )

        placed = {x: mark for at, mark in marks.items() if (x := column(at)) > 0}
        if (face.cursor, face.marks) != (column(step), placed):
            face.cursor, face.marks = column(step), placed
            face.refresh()

    def on_click(self, event: events.Click) -> None:
        if self.picture:
            (first, last), inside = self.picture.span, self._face.region.shrink((0, 1, 0, 1))
            share = (event.screen_x - inside.x + 0.5) / max(1, inside.width)
            self.post_message(self.Clicked(self, round(first + share * (last - first)), event.chain == 2))

    def on_mouse_scroll_up(self) -> None:
        self.post_message(self.Wheeled(closer=True))

    def on_mouse_scroll_down(self) -> None:
        self.post_message(self.Wheeled(closer=False))
