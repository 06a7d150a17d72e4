"""Turns curves into strokes and ticks. Both axes run from 0 to 1, snapped to the screen's Braille dots."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rlctl.rpc.reports import Curve
from rlctl.text.display import number
from rlctl.tui.widgets.scales import Scale, round_ticks, smoothed, tick_label

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    curve: Curve
    color: str
    label: str = ""

    def at(self, step: int) -> str:
        """Format the value of the last bin that starts at or before a step."""
        curve = self.curve
        index = bisect.bisect_right(self.curve.first, step) - 1
        if index < 0:
            return "-"
        if curve.mean[index] is None:
            return "not finite"
        value = number(curve.mean[index])
        return value if curve.first[index] == curve.last[index] else f"≈{value}"


@dataclass(frozen=True)
class ChartData:
    name: str
    lines: Sequence[Series]
    span: tuple[int, int]
    smoothing: float
    log: bool

    def x_fraction(self, step: float) -> float:
        first, last = self.span
        return (step - first) / (last - first)


class Stroke(NamedTuple):
    kind: Literal["line", "dots", "●", "✕"]
    style: str
    points: list[Point]


class Drawing(NamedTuple):
    """What a chart draws. Most steps of a long run move no dot, so an equal Drawing saves a redraw."""

    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    strokes: list[Stroke]


def snap(fraction: float, dots: int) -> float:
    return (min(max(int(fraction * dots), 0), dots - 1) + 0.5) / dots


def draw(data: ChartData, columns: int, rows: int) -> Drawing:
    curves = [line.curve for line in data.lines]
    one_run = len({curve.run for curve in curves}) == 1
    shown = (curve.low + curve.high if one_run else smoothed(curve.mean, data.smoothing) for curve in curves)
    scale = Scale.around(itertools.chain(*shown), log=data.log)

    def points(curve: Curve, values: Sequence[float | None]) -> Iterator[Point | None]:
        for first, last, y in zip(curve.first, curve.last, map(scale.place, values), strict=True):
            x = snap(data.x_fraction((first + last) / 2), 2 * columns)
            yield None if y is None else (x, snap(y, 4 * rows))

    strokes = []
    for line in data.lines:
        curve = line.curve
        sparse = bool(line.label) and len(curve.first) < columns // 3
        if one_run and (curve.width > 1 or data.smoothing) and not sparse:  # a mean hides spikes
            extremes = filter(None, {*points(curve, curve.low), *points(curve, curve.high)})
            strokes.append(Stroke("dots", f"dim {line.color}", sorted(extremes)))
        means = points(curve, smoothed(curve.mean, 0 if sparse else data.smoothing))
        for _, between_gaps in itertools.groupby(means, bool):
            segment = list(filter(None, between_gaps))
            strokes.append(Stroke("line", line.color, segment))
            if sparse or len(segment) == 1:
                strokes.append(Stroke("●", line.color, segment))
        steps = itertools.compress(curve.first, curve.not_finite)
        strokes.append(Stroke("✕", "bold red", [(snap(data.x_fraction(at), columns), 0.999) for at in steps]))
    y_ticks = {snap(y, rows): label for y, label in scale.ticks(max(4, rows // 3)).items()}
    return Drawing(_x_ticks(data, columns), y_ticks, [stroke for stroke in strokes if stroke.points])


def _x_ticks(data: ChartData, columns: int) -> dict[float, str]:
    ticks = {}
    for step in round_ticks(*data.span, max(2, columns // 9)):
        if step.is_integer():
            x = snap(data.x_fraction(step), columns)
            label = f"{step:.0f}" if step % 1000 else tick_label(step)
            would_be_cut = (1 - x) * columns < len(label) / 2
            ticks[x] = label.ljust(2 * len(label)) if would_be_cut else label  # padding shifts it left
    return ticks
