"""The arithmetic of a chart: smoothing, axis scales and ticks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_LARGEST = 1e300  # so that differences do not overflow


def smoothed(values: Sequence[float | None], weight: float) -> list[float | None]:
    """Return the debiased EMA of the values. Gaps stay gaps."""
    mean = mass = 0.0
    means = []
    for value in values:
        if value is not None:
            mass = weight * mass + 1
            mean = mean * (1 - 1 / mass) + value / mass
        means.append(None if value is None else mean)
    return means


def round_ticks(low: float, high: float, max_ticks: int) -> list[float]:
    """Return as many ticks as possible, up to `max_ticks`, spaced by 1, 2 or 5 times a power of ten."""
    power = math.floor(math.log10((high - low) / (max_ticks + 1)))
    for step in (digit * 10.0**power for digit in (1, 2, 5, 10, 20, 50)):
        multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
        if len(multiples) <= max_ticks:
            break
    return [multiple * step for multiple in multiples]


def tick_label(value: float) -> str:
    """Format a tick's value in at most seven characters."""
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if 1e4 <= abs(value) < 1e12 and abs(value) >= size:
            return f"{value / size:.4g}{letter}"
    plain = value == 0 or 1e-3 <= abs(value) < 1e4
    for form in (".4g", ".3g", ".2g") if plain else (".1e", ".0e"):
        mantissa, _, exponent = format(value, form).partition("e")
        label = mantissa.removesuffix(".0") + (f"e{int(exponent)}" if exponent else "")
        if len(label) <= 7:
            break
    return label


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool

    @classmethod
    def around(cls, values: Iterable[float | None], *, log: bool) -> "Scale":
        transformed = (_transform(value, log) for value in values)
        coordinates = [y for y in transformed if y is not None]
        low, high = min(coordinates, default=0.0), max(coordinates, default=1.0)
        margin = 0.04 * (high - low)
        if margin <= max(1e-5 * abs(high), 1e-300):  # flat, as far as labels could tell
            margin = 1.0 if log or abs(high) < 1e-290 else abs(high) / 2
        return cls(low - margin, high + margin, log)

    def place(self, value: float | None) -> float | None:
        """Return a value's position on the axis, from 0 to 1, or None if the axis cannot show it."""
        transformed = _transform(value, self.log)
        return None if transformed is None else (transformed - self.low) / (self.high - self.low)

    def ticks(self, max_ticks: int) -> dict[float, str]:
        """Return each tick's label by its position on the axis."""
        extent = self.high - self.low
        ticks = round_ticks(self.low, self.high, max_ticks)
        if len(ticks) < 2:  # mark the data's two ends, which lie inside the margins
            ticks = [self.low + fraction * extent for fraction in (0.04 / 1.08, 1.04 / 1.08)]
        labels = {}
        for tick in ticks:
            rounded = f"{10 ** min(tick, 300):.3g}" if self.log else f"{tick:.4g}"
            labels[(tick - self.low) / extent] = tick_label(float(rounded))
        return labels


def _transform(value: float | None, log: bool) -> float | None:
    if value is None or (log and value <= 0):
        return None
    return math.log10(min(value, _LARGEST)) if log else max(-_LARGEST, min(value, _LARGEST))
