"""A line chart, with the values at the cursor in its title and event markers along its x-axis."""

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
from rlctl.tui.widgets.drawing import ChartData, Drawing, draw, snap
from rlctl.tui.widgets.table import to_strip

MARGIN = 8
_THIN_AXES = str.maketrans("┃━┗┫┳┣╋", "│─└┤┬└┼")  # turns textual-plot's heavy frame into two thin axes


class _Ticks(AxisFormatter):
    def __init__(self, labels: Mapping[float, str]) -> None:
        self._labels = labels

    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        return list(self._labels)

    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        return [self._labels[tick] for tick in ticks]


class _Overlay(Canvas):
    """Overlays the title, cursor and markers, so that a key press does not redraw the curves."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {"overlay--cursor"}
    heading = Text()
    cursor = -1
    markers: Mapping[int, Text] = {}

    def render_lines(self, crop: Region) -> list[Strip]:
        self._base_style = self.rich_style  # too slow to look up for each line
        self._cursor_style = Style(bgcolor=self.get_component_rich_style("overlay--cursor").bgcolor)
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        width, height = self._canvas_size
        if y == 0 or y >= height:
            heading = self.heading.copy() if y == 0 else Text()
            heading.truncate(max(1, width - 1), overflow="ellipsis")
            return to_strip(heading, self, self._base_style).adjust_cell_length(width, self._base_style)
        cells = [*(self.get_pixel(x, y) for x in range(width - 1)), (" ", "")]
        if y == height - 1:
            for x, marker in self.markers.items():
                cells[min(x, width - 1)] = marker.plain, str(marker.style)
        segments = []
        for (name, at_cursor), xs in itertools.groupby(
            range(width), lambda x: (cells[x][1], x == self.cursor)
        ):
            style = self._base_style + Style.parse(name)
            text = "".join(cells[x][0] for x in xs).translate(_THIN_AXES)
            segments.append(Segment(text, style + self._cursor_style if at_cursor else style))
        return Strip(segments, width)


class Chart(PlotWidget, can_focus=False, inherit_bindings=False):
    """Plots one metric. Only its canvases are visible, or Textual would paint their parents at each frame."""

    @dataclass
    class Clicked(Message):
        chart: "Chart"
        step: int
        double: bool

    @dataclass
    class Scrolled(Message):
        zoom_in: bool

    def __init__(self) -> None:
        super().__init__(allow_pan_and_zoom=False)
        self.data: ChartData | None = None
        self._overlay = _Overlay(1, 1, id="plot")
        self._cursor_step = 0
        self._markers: dict[int, Text] = {}
        self._drawn: tuple[Drawing, Size] | None = None

    def compose(self) -> ComposeResult:
        with Grid():
            yield from (Canvas(1, 1, id=f"margin-{side}") for side in ("top", "left"))
            yield self._overlay
            yield Canvas(1, 1, id="margin-bottom")
        yield Legend(id="legend")

    def on_mount(self) -> None:
        self.margin_top, self.margin_bottom, self.margin_left = 0, 1, MARGIN
        self.app.theme_changed_signal.subscribe(self, self._on_new_theme)

    def on_unmount(self) -> None:
        self.app.theme_changed_signal.unsubscribe(self)  # the subscription would keep the chart alive

    def show(self, data: ChartData) -> None:
        if data != self.data:
            self.data = data
            self._draw()

    def on_canvas_resize(self) -> None:
        self._draw()
        self._update_overlay()

    def _on_new_theme(self, _: object) -> None:
        self._drawn = None  # the canvas has the old theme's axis colours
        self.call_after_refresh(self._draw)

    def _draw(self) -> None:
        size = self._overlay.size
        if not self.data or size.width < 4 or size.height < 3:
            return
        drawing = draw(self.data, size.width - 2, size.height - 2)
        if self._drawn == (drawing, size):
            return
        self._drawn = (drawing, size)
        self._needs_canvas_resize = True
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
        with self._overlay.batch_refresh():
            self.render()  # textual-plot draws in render()

    def show_cursor(self, step: int, markers: Mapping[int, Text], *, selected: bool) -> None:
        data = self.data
        if not data:
            return
        heading = Text.assemble((one_line(data.name, 40), "bold reverse" if selected else "bold"))
        for line in data.lines:
            heading.append(f" {line.label} {line.at(step)}".replace("  ", " "), line.color)
        if not_finite := sum(sum(line.curve.not_finite) for line in data.lines):
            heading.append(f" ✕{not_finite}", "red")
        if data.log:
            hidden = any(low is not None and low <= 0 for line in data.lines for low in line.curve.low)
            heading.append(" log, ≤0 hidden" if hidden else " log", "dim")
        if heading != self._overlay.heading:
            self._overlay.heading = heading
            self._overlay.refresh(Region(0, 0, self._overlay.size.width, 1))
        self._cursor_step = step
        self._markers = dict(markers)
        self._update_overlay()

    def _update_overlay(self) -> None:
        data = self.data
        columns = self._overlay.size.width - 2
        if not data or columns < 1:
            return

        def column(step: int) -> int:
            fraction = data.x_fraction(step)
            return 1 + int(snap(fraction, columns) * columns) if 0 <= fraction <= 1 else -1

        cursor = column(self._cursor_step)
        markers = {column(step): marker for step, marker in self._markers.items()}
        markers.pop(-1, None)  # those that are out of view
        if (self._overlay.cursor, self._overlay.markers) != (cursor, markers):
            self._overlay.cursor, self._overlay.markers = cursor, markers
            self._overlay.refresh()

    def on_click(self, event: events.Click) -> None:
        if self.data:
            first, last = self.data.span
            inside = self._overlay.region.shrink((0, 1, 0, 1))
            fraction = (event.screen_x - inside.x + 0.5) / max(1, inside.width)
            self.post_message(self.Clicked(self, round(first + fraction * (last - first)), event.chain == 2))

    def on_mouse_scroll_up(self) -> None:
        self.post_message(self.Scrolled(zoom_in=True))

    def on_mouse_scroll_down(self) -> None:
        self.post_message(self.Scrolled(zoom_in=False))
