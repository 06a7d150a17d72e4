"""Colours the model's tokens in a sample by a per-token value, such as the log-probability."""

import array
import math
from collections.abc import Callable, Iterator, Sequence

from rich.style import Style
from rich.text import Span

from rlctl.rpc.reports import SampleDetail
from rlctl.run.events import Sample, Segment
from rlctl.tui.widgets.pager import sanitize

_MAX_NATS = 5.0  # a token with this value or more gets the strongest colour


def _floats(sample: Sample, name: str) -> Sequence[float]:
    return array.array("f", sample.arrays[name])


def _divergences(sample: Sample) -> Sequence[float]:
    """Return the per-token divergence if the run computed it, or else the gap between the log-probs."""
    if "divergence" in sample.arrays:
        return _floats(sample, "divergence")
    pairs = zip(_floats(sample, "sampler_logprob"), _floats(sample, "teacher_logprob"), strict=False)
    return [abs(student - teacher) for student, teacher in pairs]


# Each mode names the array that it needs, and gives every sampled token a value in nats.
COLOR_MODES: dict[str, tuple[str, Callable[[Sample], Sequence[float]]]] = {
    "log-probability": ("sampler_logprob", lambda sample: [-x for x in _floats(sample, "sampler_logprob")]),
    "log-probability in training": ("logprob", lambda sample: [-x for x in _floats(sample, "logprob")]),
    "divergence from the teacher": ("teacher_logprob", _divergences),
    "entropy": ("entropy", lambda sample: _floats(sample, "entropy")),
}


def of_turns(
    reading: SampleDetail, color_mode: str, shades: Sequence[Style]
) -> Iterator[tuple[str, list[Span]]]:
    """Yield the text and colours of each of the model's turns. A completion from the data is one turn."""
    if _can_color(reading, color_mode):
        segments = reading.sample.segments[1:]
        turns = [[segment] for segment in segments] if reading.sample.observations else [segments]
        yield from _colored(turns, reading, color_mode, shades)


def of_calls(
    reading: SampleDetail, color_mode: str, shades: Sequence[Style]
) -> dict[int, tuple[str, list[Span]]]:
    """Return the text and colours of each completion, by the index of its call.

    The tokens are stored sequence by sequence, but the calls of several sequences may alternate.
    """
    sample = reading.sample
    if not _can_color(reading, color_mode):
        return {}
    order = sorted(
        (call.sequence, index) for index, call in enumerate(sample.calls) if call.sequence is not None
    )
    segments = [segment for segment in sample.segments if segment.role == "model"]
    if len(order) != len(segments):
        return {}
    turns = _colored([[segment] for segment in segments], reading, color_mode, shades)
    return {index: turn for (_, index), turn in zip(order, turns, strict=True)}


def _can_color(reading: SampleDetail, color_mode: str) -> bool:
    return bool(reading.pieces and color_mode and COLOR_MODES[color_mode][0] in reading.sample.arrays)


def _colored(
    turns: list[list[Segment]], reading: SampleDetail, color_mode: str, shades: Sequence[Style]
) -> Iterator[tuple[str, list[Span]]]:
    pieces = map(sanitize, reading.pieces)
    values = iter(COLOR_MODES[color_mode][1](reading.sample))
    for turn in turns:
        text = ""
        spans = []
        nats = 0.0
        for sampled in (segment.role == "model" for segment in turn for _ in segment.tokens):
            piece = next(pieces, "")
            value = next(values, 0.0) if sampled else 0.0
            nats = max(nats, value if math.isfinite(value) else _MAX_NATS)
            if piece:  # a character of several tokens gets the strongest of their colours
                if shade := round(min(nats / _MAX_NATS, 1) * (len(shades) - 1)):
                    spans.append(Span(len(text), len(text) + len(piece), shades[shade]))
                text += piece
                nats = 0.0
        if turn[0].role != "tool":
            yield text, spans
