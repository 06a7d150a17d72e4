"""Colours and small pictures. Colours go by the terminal's names, with a shade for each kind of theme."""

from collections.abc import Mapping, Sequence

from rich.color import parse_rgb_hex
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from rlctl.rpc.reports import Run
from rlctl.run.events import State
from rlctl.text.display import one_line

STATES: dict[State, str] = {
    "queued": "yellow",
    "starting": "yellow",
    "running": "cyan",
    "paused": "magenta",
    "succeeded": "green",
    "failed": "red",
    "cancelled": "dim",
}
PALETTE = ("cyan", "yellow", "green", "magenta", "red", "default")


def _shades(colours: str) -> TerminalTheme:
    """Background, foreground, red, green, yellow, blue, magenta and cyan."""
    back, fore, *six = map(parse_rgb_hex, colours.split())
    return TerminalTheme(back, fore, [back, *six, fore])


# In Textual's own, magenta is the same as red on a dark ground, and yellow is faint on a light one.
DARK = _shades("121212 e0e0e0 ff5f6b 8fd45a f5b342 6ea8fe c792ff 58d1eb")
LIGHT = _shades("e0e0e0 1a1a1a b3202c 25700f 9a5200 2450b8 7a2fb0 00669c")


def state(run: Run) -> Text:
    return Text(run.state, STATES[run.state])


def title(run: Run) -> str:
    return f"{one_line(run.name, 32)} ({run.id})"


def devices(run: Run) -> str:
    each, nodes = run.demand.each, run.demand.nodes
    count, kind = (each.gpus, "GPU") if each.gpus else (each.npus, "NPU") if each.npus else (each.cpus, "CPU")
    return f"{count * nodes} {kind}"


def gauge(share: float, width: int, colour: str = "cyan") -> Text:
    full = round(min(max(share, 0), 1) * width)
    return Text.assemble(("━" * full, colour), ("─" * (width - full), "dim"))


def sparkline(values: Sequence[float | None], width: int) -> Text:
    """None, for a value that is not finite, is a red cross. No bar touches the line above."""
    if len(values) > width:
        values = [values[round(index * (len(values) - 1) / (width - 1))] for index in range(width)]
    halves = [value / 2 for value in values if value is not None]  # whose difference cannot overflow
    low, high, line = min(halves, default=0), max(halves, default=0), Text(style="cyan")
    for value in values:
        if value is None:
            line.append("✕", "red")
        else:
            line.append("▁▂▃▄▅▆▇"[round((value / 2 - low) / (high - low) * 6) if high > low else 0])
    return line


def shares(parts: Mapping[str, float], width: int) -> Text:
    """A bar that is split as the parts are, then the name of each that matters."""
    whole, bar, legend, reached = sum(parts.values()), Text(), Text(), 0.0
    for (name, part), colour in zip(parts.items(), (*PALETTE, "blue"), strict=False):
        if part > 0:
            reached += part
            bar.append("█" * (round(reached / whole * width) - len(bar)), colour)
            legend.append(f"  {name} {part / whole:.0%}" * (part >= 0.02 * whole), colour)
    return bar + legend
