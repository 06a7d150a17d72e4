"""Long text, of which only the lines in view are styled."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from rich.cells import cell_len, chop_cells
from rich.text import Span, Text
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from rlctl.tui.widgets.rows import strip_of


@dataclass(eq=False)
class Paragraph:
    text: str
    """Safe to show, and with no line break or tab."""
    spans: Sequence[Span] = ()
    """In order, and apart."""
    margin: Text = field(default_factory=Text)
    """Before each of its lines."""
    indent: int = 0
    """Of each line but the first."""
    _breaks: tuple[int, Sequence[tuple[int, int]]] = (-1, ())

    @classmethod
    def of(cls, *parts: str | Text | tuple[str, str], indent: int = 0) -> "Paragraph":
        text = Text.assemble(*parts)
        return cls(text.plain, text.spans, indent=indent)

    def lines(self, width: int) -> Sequence[tuple[int, int]]:
        """Where each starts and ends. With a width of 0 there is one."""
        if self._breaks[0] != width:
            room = max(2, width - self.margin.cell_len)
            found = wrap(self.text, room, max(2, room - self.indent)) if width else [(0, len(self.text))]
            self._breaks = width, list(found)
        return self._breaks[1]


def wrap(text: str, first_width: int, later_width: int) -> Iterator[tuple[int, int]]:
    start, width = 0, first_width
    while True:
        line = text[start : start + width]
        if not line.isascii() and cell_len(line) > width:
            line = chop_cells(line, width)[0] or line[0]
        if start + len(line) < len(text) and text[start + len(line)] != " ":
            line = line[: line.rfind(" ", len(line) // 2) + 1] or line
        yield start, (start := start + len(line))
        start += text[start : start + 1] == " "
        if start >= len(text):
            return
        width = later_width


class Pager(ScrollView, can_focus=True, inherit_bindings=False):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", "Up", show=False),
        Binding("down,j", "move(1)", "Down", show=False),
        Binding("pageup", "page(-1)", "A page up", show=False),
        Binding("pagedown", "page(1)", "A page down", show=False),
        Binding("home", "page(-1000000)", "The start", show=False),
        Binding("end", "page(1000000)", "The end", show=False),
        Binding("left", "pan(-20)", "Left, if lines are not wrapped", show=False),
        Binding("right", "pan(20)", "Right", show=False),
    ]

    def __init__(self, id: str | None = None, *, follows: bool = False) -> None:
        """One that `follows` stays at the end, for as long as the reader is there."""
        super().__init__(id=id)
        self.wrapping, self.search, self._follows = True, "", follows
        self._paragraphs: Sequence[Paragraph] = ()
        self._lines: list[tuple[Paragraph, int, int]] = []
        self.at_the_end = True

    def show(
        self, paragraphs: Sequence[Paragraph], *, anew: bool = False, begin: Paragraph | None = None
    ) -> None:
        """Unless `anew`, the reader keeps their place. Else it opens at the first match, or at `begin`."""
        top = self.scroll_offset.y
        held, following = self._lines[top][:2] if top < len(self._lines) else None, anew or self.at_the_end
        width = (
            self.wrapping
            and (self.size.width or self.app.size.width - 2) - self.styles.scrollbar_size_vertical
        )
        self._paragraphs = paragraphs
        self._lines = [(one, *line) for one in paragraphs for line in one.lines(width)]
        widest = 0 if width else max((cell_len(one.text) for one in paragraphs), default=0)
        self.virtual_size = Size(widest, len(self._lines))
        if self._follows and following:
            top = len(self._lines)
        elif anew:
            top = self._opening(begin) - min(2, self.size.height // 4)
        elif held:
            places = (
                n for n, (one, _, end) in enumerate(self._lines) if one is held[0] and end >= held[1] + 1
            )
            top = next(places, top)
        self.scroll_to(y=max(top, 0), animate=False, immediate=True, force=True)
        self.at_the_end = self.scroll_offset.y >= self.max_scroll_y
        self.refresh()

    def _opening(self, begin: Paragraph | None) -> int:
        needle, places = self.search.casefold(), list(enumerate(self._lines))
        found = (n for n, (one, start, end) in places if needle and needle in one.text[start:end].casefold())
        return next(found, next((n for n, (one, _, _) in places if one is begin), 0))

    def on_resize(self) -> None:
        self.show(self._paragraphs)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.at_the_end = new_value >= self.max_scroll_y

    def action_move(self, by: int) -> None:
        self.scroll_to(y=self.scroll_offset.y + by, animate=False, immediate=True)

    def action_page(self, by: int) -> None:
        self.action_move(by * max(1, self.size.height - 1))

    def action_pan(self, by: int) -> None:
        self.scroll_to(x=self.scroll_offset.x + by, animate=False, immediate=True, force=True)

    def render_line(self, y: int) -> Strip:
        (left, top), style = self.scroll_offset, self.rich_style
        if top + y >= len(self._lines):
            return Strip.blank(self.size.width, style)
        one, start, end = self._lines[top + y]
        line = Text(one.text[start:end])
        first = bisect.bisect_right(one.spans, start, key=lambda span: span.end)
        for span in one.spans[first : bisect.bisect_left(one.spans, end, key=lambda span: span.start)]:
            line.stylize(span.style, max(0, span.start - start), span.end - start)
        if self.search:
            line.highlight_regex(re.compile(re.escape(self.search), re.IGNORECASE), "reverse")
        whole = Text.assemble(one.margin, " " * (one.indent if start else 0), line)
        return strip_of(whole, self, style).crop_extend(left, left + self.size.width, style)
