"""Colours, labels, gauges and sparklines. Colours have ANSI names, with shades for dark and light themes."""

from collections.abc import Mapping, Sequence

from rich.color import parse_rgb_hex
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from rlctl.rpc.reports import Run
from rlctl.run.events import State
from rlctl.text.display import one_line

STATE_COLORS: dict[State, str] = {
    "queued": "yellow",
    "starting": "yellow",
    "running": "cyan",
    "paused": "magenta",
    "succeeded": "green",
    "failed": "red",
    "cancelled": "dim",
}
PALETTE = ("cyan", "yellow", "green", "magenta", "red", "default")


def _terminal_theme(colors: str) -> TerminalTheme:
    """Build a theme from the background, foreground, red, green, yellow, blue, magenta and cyan."""
    background, foreground, *hues = map(parse_rgb_hex, colors.split())
    return TerminalTheme(background, foreground, [background, *hues, foreground])


# In Textual's ANSI themes, magenta equals red on a dark background, and yellow is faint on a light one.
DARK = _terminal_theme("121212 e0e0e0 ff5f6b 8fd45a f5b342 6ea8fe c792ff 58d1eb")
LIGHT = _terminal_theme("e0e0e0 1a1a1a b3202c 25700f 9a5200 2450b8 7a2fb0 00669c")


def state(run: Run) -> Text:
    return Text(run.state, STATE_COLORS[run.state])


def title(run: Run) -> str:
    return f"{one_line(run.name, 32)} ({run.id})"


def devices(run: Run) -> str:
    each = run.demand.each
    kind = "GPU" if each.gpus else "NPU" if each.npus else "CPU"
    return f"{(each.gpus or each.npus or each.cpus) * run.demand.nodes} {kind}"


def notes(*parts: object) -> str:
    """Join the notes that apply, for a status line. Pass `condition and text` for an optional note."""
    return ", ".join(part for part in parts if part and isinstance(part, str))


def gauge(share: float, width: int, color: str = "cyan") -> Text:
    full = round(min(max(share, 0), 1) * width)
    return Text.assemble(("━" * full, color), ("─" * (width - full), "dim"))


def sparkline(values: Sequence[float | None], width: int) -> Text:
    """Draw values as bars that never touch the line above. None, a non-finite value, is a red cross."""
    if len(values) > width:
        values = [values[round(index * (len(values) - 1) / (width - 1))] for index in range(width)]
    halves = [
        value / 2 for value in values if value is not None
    ]  # halved, so that differences cannot overflow
    low, high = min(halves, default=0), max(halves, default=0)
    line = Text(style="cyan")
    for value in values:
        if value is None:
            line.append("✕", "red")
        else:
            line.append("▁▂▃▄▅▆▇"[round((value / 2 - low) / (high - low) * 6) if high > low else 0])
    return line


def stacked_bar(parts: Mapping[str, float], width: int) -> Text:
    """Draw a bar that is split in proportion to the parts, with a legend of the parts of 2% or more."""
    total = sum(parts.values())
    bar, legend = Text(), Text()
    reached = 0.0
    for (name, part), color in zip(parts.items(), (*PALETTE, "blue"), strict=False):
        if part > 0:
            reached += part
            bar.append("█" * (round(reached / total * width) - len(bar)), color)
            if part >= 0.02 * total:
                legend.append(f"  {name} {part / total:.0%}", color)
    return bar + legend
