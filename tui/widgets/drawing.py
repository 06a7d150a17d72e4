"""From curves to what is drawn of them. Both axes run from 0 to 1, in whole dots of the screen."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rlctl.rpc.reports import Curve
from rlctl.text.display import number
from rlctl.tui.widgets.scales import Scale, round_numbers, short, smoothed

Point = tuple[float, float]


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

    def across(self, step: float) -> float:
        first, last = self.span
        return (step - first) / (last - first)


class Stroke(NamedTuple):
    kind: Literal["line", "dots", "●", "✕"]
    style: str
    points: list[Point]


class Drawing(NamedTuple):
    """Most steps of a long run move no dot, and then leave this as it was."""

    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    strokes: list[Stroke]


def snap(share: float, dots: int) -> float:
    return (min(max(int(share * dots), 0), dots - 1) + 0.5) / dots


def draw(picture: Picture, columns: int, rows: int) -> Drawing:
    curves = [line.curve for line in picture.lines]
    alone = len({curve.run for curve in curves}) == 1
    shown = [[*one.low, *one.high] if alone else smoothed(one.mean, picture.smoothing) for one in curves]
    scale = Scale.around(itertools.chain(*shown), log=picture.log)

    def points(curve: Curve, values: Sequence[float | None]) -> Iterator[Point | None]:
        for first, last, y in zip(curve.first, curve.last, map(scale.place, values), strict=True):
            x = snap(picture.across((first + last) / 2), 2 * columns)
            yield None if y is None else (x, snap(y, 4 * rows))

    strokes = []
    for line in picture.lines:
        curve, sparse = line.curve, bool(line.label) and len(line.curve.first) < columns // 3
        if alone and (curve.width > 1 or picture.smoothing) and not sparse:  # a mean hides spikes
            extremes = filter(None, {*points(curve, curve.low), *points(curve, curve.high)})
            strokes.append(Stroke("dots", f"dim {line.colour}", sorted(extremes)))
        middle = points(curve, smoothed(curve.mean, 0 if sparse else picture.smoothing))
        for _, unbroken in itertools.groupby(middle, bool):
            strokes.append(Stroke("line", line.colour, stretch := list(filter(None, unbroken))))
            if sparse or len(stretch) == 1:
                strokes.append(Stroke("●", line.colour, stretch))
        broken = itertools.compress(curve.first, curve.not_finite)
        strokes.append(Stroke("✕", "bold red", [(snap(picture.across(at), columns), 0.999) for at in broken]))
    steps = [step for step in round_numbers(*picture.span, max(2, columns // 9)) if step.is_integer()]
    x_ticks = {}
    for step in steps:
        x, label = snap(picture.across(step), columns), f"{step:.0f}" if step % 1000 else short(step)
        x_ticks[x] = label + " " * len(label) * ((1 - x) * columns < len(label) / 2)  # or it would be cut
    return Drawing(
        x_ticks,
        {snap(place, rows): label for place, label in scale.ticks(max(4, rows // 3)).items()},
        [stroke for stroke in strokes if stroke.points],
    )
