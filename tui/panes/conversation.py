"""Renders a sample as a conversation, with turns, thinking, tool calls and an agent's calls set apart."""

import re
from collections.abc import Iterator, Sequence

from rich.style import Style
from rich.text import Span, Text

from rlctl.rpc.reports import SampleDetail
from rlctl.run.events import Observation, Sample
from rlctl.text.display import number, one_line
from rlctl.tui.panes import token_colors
from rlctl.tui.widgets.pager import Paragraph, overlapping, sanitize

# How ChatML, Llama 3 and Gemma begin and end a turn.
_TURN = re.compile(
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)(\w{1,20})(?:<\|end_header_id\|>)?\n*"
)
_TURN_END = re.compile(r"(?:<\|im_end\|>|<\|eot_id\|>|<end_of_turn>)\n*\Z")
_BLOCK = re.compile(r"<(think|tool_call|tool_response)>\n?(.*?)\n?(?:</\1>\n*|\Z)", re.DOTALL)
_BLOCK_STYLES = {"think": ("thinking", "magenta"), "tool_call": ("tool call", "yellow")}
_TOOL_OUTPUT_STYLE = ("tool output", "green")
_FINISH_REASONS = {"stop": "stopped", "length": "truncated at the limit", "data": "from the data"}
_FINISH_REASONS |= {"turns": "out of turns", "error": "aborted"}


def paragraphs(
    reading: SampleDetail, color_mode: str, shades: Sequence[Style]
) -> tuple[list[Paragraph], list[Paragraph]]:
    """Render the prompt, and the completion with any feedback. `shades` go from weakest to strongest."""
    sample = reading.sample
    if sample.calls:
        prompt, completion = _calls(reading, color_mode, shades)
    else:
        prompt, opening = _prompt(sample.prompt)
        completion = list(_completion(sample, opening, token_colors.of_turns(reading, color_mode, shades)))
    if sample.feedback:
        completion += _turn("feedback", "yellow", sanitize(sample.feedback), [])
    if sample.logged:
        lines = "\n".join(f"{name}: {text}" for name, text in sample.logged.items())
        completion += _turn("logged", "yellow", sanitize(lines), [])
    if sample.error:
        title = "error" if sample.calls or sample.finish == "error" else "reward error"
        completion += _turn(title, "red", sanitize(sample.error), [])
    return prompt, completion


def _prompt(prompt: str) -> tuple[list[Paragraph], str]:
    """Render a prompt's finished turns, and return them with the text that opens the model's turn."""
    preamble, *parts = _TURN.split(sanitize(prompt))
    turns = list(zip(parts[::2], parts[1::2], strict=True))
    opening = turns.pop()[1] if parts and not _TURN_END.search(parts[-1]) else ""
    if not opening and prompt.rstrip().endswith("<think>"):
        opening = "<think>"
    if preamble.strip() and not re.fullmatch(r"<\S{1,30}>\n?", preamble):  # more than a BOS or an EOS token
        turns.insert(0, ("prompt", preamble))
    return [line for role, text in turns for line in _turn(role, "dim", _TURN_END.sub("", text), [])], opening


def _completion(
    sample: Sample, opening: str, colored: Iterator[tuple[str, list[Span]]]
) -> Iterator[Paragraph]:
    start = 0
    for turn, observation in enumerate([*sample.observations, None], 1):
        end = observation.start if observation else None
        text, spans = next(colored, (sanitize(sample.response[start:end]), []))
        _, tag, prefill = opening.rpartition("</think>")[2].partition("<think>")
        if tag and prefill.strip() and not spans:
            text = text.removeprefix("<think>")  # the prefill has begun the thinking, and is shown with it
        elif text.startswith("<think>"):
            opening = ""
        elif not opening and sample.response.startswith("<think>", start):
            # The coloured text is the model's own tokens, which lack a tag that the template wrote.
            opening = "<think>" if "</think>" in text.partition("<think>")[0] else ""
        title = f"completion, turn {turn}" if sample.observations else "completion"
        yield from _turn(
            title, "cyan", opening + text or "(empty)", [span.move(len(opening)) for span in spans]
        )
        if observation:
            yield from _observation(observation)
            start = observation.end
            opening = "<think>" if sample.response[:start].rstrip().endswith("<think>") else ""


def _calls(
    reading: SampleDetail, color_mode: str, shades: Sequence[Style]
) -> tuple[list[Paragraph], list[Paragraph]]:
    """Render an agent's calls in the order made, and split them before the first completion or refusal."""
    colored = token_colors.of_calls(reading, color_mode, shades)
    lines: list[Paragraph] = []
    first_result = 0
    for index, call in enumerate(reading.sample.calls):
        title = f"call {index + 1}"
        lines.append(Paragraph.of((title, "bold underline"), (f" {one_line(call.describe(), 200)}", "dim")))
        prompt, opening = _prompt(call.prompt)
        lines += prompt
        first_result = first_result or len(lines)
        if call.error is not None:
            lines += _turn("refusal", "red", sanitize(call.error), [])
            continue
        text, spans = colored.get(index, (sanitize(call.completion), []))
        if text.startswith("<think>"):  # the completion repeats a tag that the template wrote
            opening = ""
        moved = [span.move(len(opening)) for span in spans]
        lines += _turn(f"completion, {title}", "cyan", opening + text or "(empty)", moved)
    return lines[:first_result], lines[first_result:]


def _observation(observation: Observation) -> Iterator[Paragraph]:
    title = "tool output" if observation.role == "tool" else observation.role
    margin = Text("▎", "green")
    for text in map(sanitize, observation.texts):
        yield Paragraph(title, [Span(0, len(title), "bold green")], margin)
        yield from _lines(text, 0, len(text), [], margin)


def summary(sample: Sample) -> Text:
    """Summarize a sample's reward, advantage, length and finish reason in one line."""
    details = f" as {sample.label}" if sample.label else ""
    if sample.eval_set:
        details += f" in {sample.eval_set}"
    if sample.rewards:
        details += f" ({', '.join(f'{name} {number(value)}' for name, value in sample.rewards.items())})"
    if sample.calls:
        details += f", {len(sample.calls)} {'call' if len(sample.calls) == 1 else 'calls'}"
    use = sample.selection or f"advantage {number(sample.advantage)}"
    details += (
        f", {use}, {sample.response_tokens} tokens, {_FINISH_REASONS.get(sample.finish, sample.finish)}"
    )
    return Text.assemble((f"reward {number(sample.reward)}", "bold"), sanitize(details).replace("\n", " "))


def _turn(role: str, color: str, text: str, spans: Sequence[Span]) -> Iterator[Paragraph]:
    margin = Text("▎", color)
    reached = 0
    yield Paragraph(role, [Span(0, len(role), f"bold {color}")], margin)
    for block in _BLOCK.finditer(text):
        yield from _lines(text, reached, block.start(), spans, margin)
        title, block_color = _BLOCK_STYLES.get(block[1], _TOOL_OUTPUT_STYLE)
        inner = Text.assemble(margin, (" ┃ ", block_color))
        reached = block.end()
        yield Paragraph(title, [Span(0, len(title), f"italic {block_color}")], inner)
        yield from _lines(text, *block.span(2), spans, inner)
    yield from _lines(text, reached, len(text), spans, margin)


def _lines(text: str, start: int, end: int, spans: Sequence[Span], margin: Text) -> Iterator[Paragraph]:
    if start >= end:
        return
    for line in text[start:end].removesuffix("\n").split("\n"):
        yield Paragraph(
            line, [span.move(-start) for span in overlapping(spans, start, start + len(line))], margin
        )
        start += len(line) + 1
