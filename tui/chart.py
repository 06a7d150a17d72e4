"""The reward over steps, on the training prompts and the held-out ones."""

import math
from statistics import fmean

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widgets import Static
from textual_plot import HiResMode, NumericAxisFormatter, PlotWidget

from rlctl.text import number

SERIES = {"reward/mean": ("training", "cyan"), "eval/reward": ("held out", "magenta")}
_MOST_POINTS = 400  # drawing takes 0.2 s for 500 points, and a terminal shows no more


def thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Neighbours are averaged until there are few enough."""
    size = math.ceil(len(points) / _MOST_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in run), fmean(y for _, y in run)) for run in runs]


class _WholeSteps(NumericAxisFormatter):
    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        return [tick for tick in super().get_ticks(min_, max_, max_ticks) if float(tick).is_integer()]


class _Plot(PlotWidget, inherit_bindings=False):
    """Without the keys for zooming and panning, which each new point would undo."""


class RewardChart(Vertical):
    def compose(self) -> ComposeResult:
        yield Static(id="legend")
        yield _Plot(allow_pan_and_zoom=False)

    def on_mount(self) -> None:
        plot = self.query_one(PlotWidget)
        plot.margin_top, plot.margin_bottom, plot.margin_left = 1, 2, 8
        plot.set_x_formatter(_WholeSteps())

    def show(self, steps: list[dict[str, float]], last_step: int) -> None:
        plot, legend = self.query_one(PlotWidget), Text()
        values: list[float] = []
        plot.clear()
        for name, (label, colour) in SERIES.items():
            series = [(step["step"], step[name]) for step in steps if name in step]
            points = [point for point in series if math.isfinite(point[1])]
            if series:
                hidden = f" ({len(series) - len(points)} not finite)" if len(points) < len(series) else ""
                legend.append(f"━ {label} {number(series[-1][1])}{hidden}   ", colour)
            if points:
                xs, ys = zip(*thinned(points), strict=True)
                values += ys
                plot.plot(xs, ys, line_style=colour, hires_mode=HiResMode.BRAILLE)
                if len(points) == 1 or (name == "eval/reward" and len(points) <= 40):
                    plot.scatter(xs, ys, marker="●", marker_style=colour)
        low, high = min(values, default=0.0), max(values, default=1.0)
        margin = max(0.05 * (high - low), 1e-6 * abs(high)) if high > low else max(0.5, abs(high) / 2)
        plot.set_xlimits(0, last_step)
        plot.set_ylimits(low - margin, high + margin)
        self.query_one("#legend", Static).update(legend or "The chart begins when the first step ends.")
