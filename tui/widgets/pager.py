"""A scrolling view of long text, which styles only the visible lines."""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from rich.cells import cell_len, chop_cells
from rich.text import Span, Text
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from rlctl.text.display import plain
from rlctl.tui.widgets.table import SCROLL_BINDINGS, to_strip


def sanitize(text: str) -> str:
    """Escape control characters, and expand tabs."""
    return plain(text).replace("\t", "    ")


@dataclass(eq=False)
class Paragraph:
    text: str
    """Sanitized text with no line break."""
    spans: Sequence[Span] = ()
    """Styled ranges, sorted and not overlapping."""
    margin: Text = field(default_factory=Text)
    """The prefix of each wrapped line."""
    indent: int = 0
    """The indentation of each wrapped line after the first."""
    _breaks: tuple[int, Sequence[tuple[int, int]]] = (-1, ())

    @classmethod
    def of(cls, *parts: str | Text | tuple[str, str], indent: int = 0) -> "Paragraph":
        text = Text.assemble(*parts)
        return cls(text.plain, text.spans, indent=indent)

    def lines(self, width: int) -> Sequence[tuple[int, int]]:
        """Return the start and end of each wrapped line. A width of 0 turns wrapping off."""
        if self._breaks[0] != width:
            available = max(2, width - self.margin.cell_len)
            breaks = (
                wrap(self.text, available, max(2, available - self.indent))
                if width
                else [(0, len(self.text))]
            )
            self._breaks = width, list(breaks)
        return self._breaks[1]


def overlapping(spans: Sequence[Span], start: int, end: int) -> Sequence[Span]:
    """Return those of the sorted spans that overlap a range."""
    first = bisect.bisect_right(spans, start, key=lambda span: span.end)
    return spans[first : bisect.bisect_left(spans, end, key=lambda span: span.start)]


def wrap(text: str, first_width: int, later_width: int) -> Iterator[tuple[int, int]]:
    start = 0
    width = first_width
    while True:
        line = text[start : start + width]
        if not line.isascii() and cell_len(line) > width:
            line = chop_cells(line, width)[0] or line[0]
        if start + len(line) < len(text) and text[start + len(line)] != " ":
            line = line[: line.rfind(" ", len(line) // 2) + 1] or line
        end = start + len(line)
        yield start, end
        start = end + 1 if text.startswith(" ", end) else end
        if start >= len(text):
            return
        width = later_width


class _Line(NamedTuple):
    paragraph: Paragraph
    start: int
    end: int


class Pager(ScrollView, can_focus=True, inherit_bindings=False):
    BINDINGS: ClassVar[list[BindingType]] = [
        *SCROLL_BINDINGS,
        Binding("left", "pan(-20)", "Left, if lines are not wrapped", show=False),
        Binding("right", "pan(20)", "Right", show=False),
    ]

    def __init__(self, id: str | None = None, *, follows: bool = False) -> None:
        """With `follows`, the pager stays at the end of new text until the user scrolls away."""
        super().__init__(id=id)
        self.wrapping = True
        self.search = ""
        self._follows = follows
        self._paragraphs: Sequence[Paragraph] = ()
        self._lines: list[_Line] = []
        self.at_end = True

    def show(
        self, paragraphs: Sequence[Paragraph], *, reset: bool = False, begin: Paragraph | None = None
    ) -> None:
        """Show text at the current scroll position or, with `reset`, at the first search match or `begin`."""
        top = self.scroll_offset.y
        anchor = self._lines[top] if top < len(self._lines) else None
        follow = self._follows and (reset or self.at_end)
        width = 0
        if self.wrapping:
            width = (self.size.width or self.app.size.width - 2) - self.styles.scrollbar_size_vertical
        self._paragraphs = paragraphs
        self._lines = [_Line(paragraph, *span) for paragraph in paragraphs for span in paragraph.lines(width)]
        widest = 0 if width else max((cell_len(paragraph.text) for paragraph in paragraphs), default=0)
        self.virtual_size = Size(widest, len(self._lines))
        if follow:
            top = len(self._lines)
        elif reset:
            top = self._first_line(begin) - min(2, self.size.height // 4)
        elif anchor:
            top = self._find(lambda line: line.paragraph is anchor.paragraph and line.end > anchor.start, top)
        self.scroll_to(y=max(top, 0), animate=False, immediate=True, force=True)
        self.at_end = self.scroll_offset.y >= self.max_scroll_y
        self.refresh()

    def _first_line(self, begin: Paragraph | None) -> int:
        start = self._find(lambda line: line.paragraph is begin, 0)
        needle = self.search.casefold()
        if not needle:
            return start
        return self._find(lambda line: needle in line.paragraph.text[line.start : line.end].casefold(), start)

    def _find(self, matches: Callable[[_Line], bool], default: int) -> int:
        return next((index for index, line in enumerate(self._lines) if matches(line)), default)

    def on_resize(self) -> None:
        self.show(self._paragraphs)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.at_end = new_value >= self.max_scroll_y

    def action_move(self, by: int) -> None:
        self.scroll_to(y=self.scroll_offset.y + by, animate=False, immediate=True)

    def action_page(self, by: int) -> None:
        self.action_move(by * max(1, self.size.height - 1))

    def action_pan(self, by: int) -> None:
        self.scroll_to(x=self.scroll_offset.x + by, animate=False, immediate=True, force=True)

    def render_line(self, y: int) -> Strip:
        left, top = self.scroll_offset
        style = self.rich_style
        if top + y >= len(self._lines):
            return Strip.blank(self.size.width, style)
        paragraph, start, end = self._lines[top + y]
        line = Text(paragraph.text[start:end])
        for span in overlapping(paragraph.spans, start, end):
            line.stylize(span.style, max(0, span.start - start), span.end - start)
        if self.search:
            line.highlight_regex(re.compile(re.escape(self.search), re.IGNORECASE), "reverse")
        indented = Text.assemble(paragraph.margin, " " * (paragraph.indent if start else 0), line)
        return to_strip(indented, self, style).crop_extend(left, left + self.size.width, style)
