"""The arithmetic of a chart: smoothing, and where values and ticks go on an axis."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_LARGEST = 1e300  # so that differences do not overflow


def smoothed(values: Sequence[float | None], weight: float) -> list[float | None]:
    """An exponential mean that is not biased towards 0 at its start. Gaps stay gaps."""
    mean, mass, found = 0.0, 0.0, []
    for value in values:
        if value is not None:
            mass = weight * mass + 1
            mean = mean * (1 - 1 / mass) + value / mass
        found.append(None if value is None else mean)
    return found


def round_numbers(low: float, high: float, most: int) -> list[float]:
    """At most this many, and as many as can be, of the multiples of 1, 2 or 5 times a power of ten."""
    power = math.floor(math.log10((high - low) / (most + 1)))
    for step in (digit * 10.0**power for digit in (1, 2, 5, 10, 20, 50)):
        if len(multiples := range(math.ceil(low / step), math.floor(high / step) + 1)) <= most:
            break
    return [multiple * step for multiple in multiples]


def short(value: float) -> str:
    """At most seven characters."""
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if 1e4 <= abs(value) < 1e12 and abs(value) >= size:
            return f"{value / size:.4g}{letter}"
    plain = value == 0 or 1e-3 <= abs(value) < 1e4
    for form in (".4g", ".3g", ".2g") if plain else (".1e", ".0e"):
        mantissa, _, exponent = format(value, form).partition("e")
        if len(label := mantissa.removesuffix(".0") + (f"e{int(exponent)}" if exponent else "")) <= 7:
            break
    return label


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool

    @classmethod
    def around(cls, values: Iterable[float | None], *, log: bool) -> "Scale":
        places = [place for value in values if (place := _along(value, log)) is not None]
        low, high = min(places, default=0.0), max(places, default=1.0)
        margin = 0.04 * (high - low)
        if margin <= max(1e-5 * abs(high), 1e-300):  # flat, as far as labels could tell
            margin = 1.0 if log or abs(high) < 1e-290 else abs(high) / 2
        return cls(low - margin, high + margin, log)

    def place(self, value: float | None) -> float | None:
        """From 0 to 1. None for what it cannot show."""
        along = _along(value, self.log)
        return None if along is None else (along - self.low) / (self.high - self.low)

    def ticks(self, most: int) -> dict[float, str]:
        found = round_numbers(self.low, self.high, most)
        if len(found) < 2:
            found = [self.low + share * (self.high - self.low) for share in (0.04 / 1.08, 1.04 / 1.08)]
        shown = [
            float(f"{10 ** min(along, 300) if self.log else along:.{3 if self.log else 4}g}")
            for along in found
        ]
        places = [(along - self.low) / (self.high - self.low) for along in found]
        return dict(zip(places, map(short, shown), strict=True))


def _along(value: float | None, log: bool) -> float | None:
    if value is None or (log and value <= 0):
        return None
    return math.log10(min(value, _LARGEST)) if log else max(-_LARGEST, min(value, _LARGEST))
