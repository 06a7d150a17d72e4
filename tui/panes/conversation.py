"""A sample as something to read: turns, thinking and tool calls set apart, and tokens coloured."""

import array
import bisect
import math
import re
from collections.abc import Callable, Iterator, Sequence

from rich.style import Style
from rich.text import Span, Text

from rlctl.rpc.reports import Reading
from rlctl.run.events import Observation, Sample
from rlctl.text.display import number, plain
from rlctl.tui.widgets.pager import Paragraph

# How ChatML, Llama 3 and Gemma begin and end a turn.
_TURN = re.compile(
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)(\w{1,20})(?:<\|end_header_id\|>)?\n*"
)
_TURN_END = re.compile(r"(?:<\|im_end\|>|<\|eot_id\|>|<end_of_turn>)\n*\Z")
_ASIDE = re.compile(r"<(think|tool_call|tool_response)>\n?(.*?)\n?(?:</\1>\n*|\Z)", re.DOTALL)
_ASIDES = {"think": ("thinking", "magenta"), "tool_call": ("tool call", "yellow")}
_TOOL = ("tool output", "green")
_STRONGEST = 5.0  # nats


def _floats(sample: Sample, name: str) -> Sequence[float]:
    return array.array("f", sample.arrays[name])


def _distances(sample: Sample) -> Sequence[float]:
    """Between the two distributions where the run compared them, and else at the sampled token."""
    if "divergence" in sample.arrays:
        return _floats(sample, "divergence")
    pairs = zip(_floats(sample, "sampler_logprob"), _floats(sample, "teacher_logprob"), strict=False)
    return [abs(own - teachers) for own, teachers in pairs]


# Each has the array that it needs, and gives every sampled token a number that grows with its colour.
COLOURINGS: dict[str, tuple[str, Callable[[Sample], Sequence[float]]]] = {
    "log-probability": ("sampler_logprob", lambda one: [-value for value in _floats(one, "sampler_logprob")]),
    "log-probability in training": ("logprob", lambda one: [-value for value in _floats(one, "logprob")]),
    "distance from the teacher": ("teacher_logprob", _distances),
    "entropy": ("entropy", lambda one: _floats(one, "entropy")),
}


def safe(text: str) -> str:
    return plain(text).replace("\t", "    ")


def paragraphs(
    reading: Reading, colouring: str, shades: Sequence[Style]
) -> tuple[list[Paragraph], list[Paragraph]]:
    """Those of the prompt, and the rest. `shades` go from none to the strongest."""
    sample, found = reading.sample, list[Paragraph]()
    prompt, *turns = _TURN.split(safe(sample.prompt))
    said = [("prompt", prompt)] * bool(prompt.strip() and not re.fullmatch(r"<\S{1,30}>", prompt))
    said += zip(turns[::2], turns[1::2], strict=True)
    opening = said.pop()[1] if turns and not _TURN_END.search(turns[-1]) else ""  # of the reply's own turn
    for role, text in said:
        found += _turn(role, "dim", _TURN_END.sub("", text), [])
    if not opening and sample.prompt.rstrip().endswith("<think>"):
        opening = "<think>"

    reply, coloured, start = list[Paragraph](), _coloured(reading, colouring, shades), 0
    for turn, after in enumerate([*sample.observations, None], 1):
        text, spans = next(coloured, (safe(sample.response[start : after.start if after else None]), []))
        title = f"reply, turn {turn}" if sample.observations else "reply"
        _, tag, prefill = opening.rpartition("</think>")[2].partition("<think>")
        if tag and prefill.strip() and not spans:
            text = text.removeprefix("<think>")  # the prefill has begun the thinking, and is shown with it
        elif text.startswith("<think>"):
            opening = ""
        elif not opening and sample.response.startswith("<think>", start):
            # The coloured text is the model's own tokens, which lack a tag that the template wrote.
            opening = "<think>" if "</think>" in text.partition("<think>")[0] else ""
        reply += _turn(title, "cyan", opening + text or "(empty)", [one.move(len(opening)) for one in spans])
        if after:
            reply += _observation(after)
            start, opening = after.end, "<think>" * sample.response[: after.end].rstrip().endswith("<think>")
    for title, colour, words in (
        ("feedback", "yellow", sample.feedback),
        ("reward error", "red", sample.error),
    ):
        reply += _turn(title, colour, safe(words), []) if words else ()
    return found, reply


def _coloured(reading: Reading, colouring: str, shades: Sequence[Style]) -> Iterator[tuple[str, list[Span]]]:
    """Each of the model's turns from its tokens, with their colours. A reply from the data is one turn."""
    sample = reading.sample
    if not (reading.pieces and colouring and COLOURINGS[colouring][0] in sample.arrays):
        return
    pieces, values = map(safe, reading.pieces), iter(COLOURINGS[colouring][1](sample))
    rest = sample.segments[1:]
    for turn in [[one] for one in rest] if sample.observations else [rest]:
        parts, spans, end, strength = [], list[Span](), 0, 0.0
        for sampled in (segment.role == "model" for segment in turn for _ in segment.tokens):
            parts.append(piece := next(pieces, ""))
            value = next(values, 0.0) if sampled else 0.0
            strength = max(strength, value if math.isfinite(value) else _STRONGEST)
            if piece:  # a character of several tokens has the colour of the strongest
                shade, strength = round(min(strength / _STRONGEST, 1) * (len(shades) - 1)), 0.0
                spans += [Span(end, end + len(piece), shades[shade])] if shade else []
                end += len(piece)
        if turn[0].role != "tool":
            yield "".join(parts), spans


def _observation(one: Observation) -> Iterator[Paragraph]:
    title, margin = "tool output" if one.role == "tool" else one.role, Text("▎", "green")
    for text in map(safe, one.texts):
        yield Paragraph(title, [Span(0, len(title), "bold green")], margin)
        yield from _lines(text, 0, len(text), [], margin)


def verdict(sample: Sample) -> Text:
    parts = ", ".join(f"{name} {number(value)}" for name, value in sample.rewards.items())
    endings = {"stop": "stopped by itself", "length": "cut at the limit", "data": "from the data"}
    endings |= {"turns": "out of turns", "error": "broken off"}
    ending = endings.get(sample.finish, sample.finish)
    use = sample.selection or f"advantage {number(sample.advantage)}"
    rest = f" as {sample.label}" * bool(sample.label) + f" ({parts})" * bool(parts) + f", {use}, "
    rest += f"{sample.response_tokens} tokens, {ending}"
    return Text.assemble((f"reward {number(sample.reward)}", "bold"), " ".join(safe(rest).split("\n")))


def _turn(role: str, colour: str, text: str, spans: Sequence[Span]) -> Iterator[Paragraph]:
    margin, reached = Text("▎", colour), 0
    yield Paragraph(role, [Span(0, len(role), f"bold {colour}")], margin)
    for aside in _ASIDE.finditer(text):
        yield from _lines(text, reached, aside.start(), spans, margin)
        title, tone = _ASIDES.get(aside[1], _TOOL)
        inner, reached = Text.assemble(margin, (" ┃ ", tone)), aside.end()
        yield Paragraph(title, [Span(0, len(title), f"italic {tone}")], inner)
        yield from _lines(text, *aside.span(2), spans, inner)
    yield from _lines(text, reached, len(text), spans, margin)


def _lines(text: str, start: int, end: int, spans: Sequence[Span], margin: Text) -> Iterator[Paragraph]:
    for line in text[start:end].removesuffix("\n").split("\n") if start < end else ():
        first = bisect.bisect_right(spans, start, key=lambda span: span.end)
        last = bisect.bisect_left(spans, start + len(line), key=lambda span: span.start)
        yield Paragraph(line, [span.move(-start) for span in spans[first:last]], margin)
        start += len(line) + 1
