"""A table that renders only its visible rows. DataTable would measure every cell at each sort and filter."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

T = TypeVar("T")
SCROLL_BINDINGS: list[BindingType] = [
    Binding("up,k", "move(-1)", "Up", show=False),
    Binding("down,j", "move(1)", "Down", show=False),
    Binding("pageup", "page(-1)", "Page up", show=False),
    Binding("pagedown", "page(1)", "Page down", show=False),
    Binding("home", "page(-1000000)", "Go to the top", show=False),
    Binding("end", "page(1000000)", "Go to the bottom", show=False),
]


@dataclass(frozen=True)
class Column(Generic[T]):
    title: str
    cell: Callable[[T], str | Text]
    """Formats an item's cell. A string is shown literally, never as markup."""
    width: int = 0
    """A width of 0 takes the remaining space."""
    right: bool = False
    hide_below: int = 0
    """The column is hidden in a table that is narrower than this."""


class Table(ScrollView, Generic[T], can_focus=True, inherit_bindings=False):
    COMPONENT_CLASSES: ClassVar[set[str]] = {"table--header", "table--cursor"}
    BINDINGS: ClassVar[list[BindingType]] = SCROLL_BINDINGS

    class RowHighlighted(Message):
        """The user moved the cursor, or scrolled."""

    class RowSelected(Message):
        """The user double-clicked a row."""

    @dataclass
    class HeaderSelected(Message):
        title: str

    def __init__(
        self, columns: Sequence[Column[T]], key: Callable[[T], Hashable], id: str | None = None
    ) -> None:
        super().__init__(id=id)
        self.columns = columns
        self._key = key
        self.items: Sequence[T] = ()
        self.cursor = 0
        self.empty = ""

    @property
    def current(self) -> T | None:
        return self.items[self.cursor] if self.items else None

    @property
    def in_view(self) -> Sequence[T]:
        return self.items[self.scroll_offset.y :][: self.size.height or self.app.size.height]

    def show(self, items: Sequence[T], *, empty: str = "", reset: bool = False, at: T | None = None) -> None:
        """Replace the items. The cursor stays on its item, or moves to `at`. `empty` is the placeholder."""
        keys = [self._key(item) for item in items]
        current = at or self.current
        index = keys.index(self._key(current)) if current and self._key(current) in keys else self.cursor
        self.items = items
        self.empty = empty
        self.virtual_size = Size(0, len(items) + 1)
        if reset or index != self.cursor or index >= len(items):
            self._move_cursor(0 if reset else index)
        self.refresh()

    def _move_cursor(self, index: int) -> None:
        self.cursor = max(0, min(index, len(self.items) - 1))
        top = max(min(self.scroll_offset.y, self.cursor), self.cursor - max(self.size.height - 2, 0))
        self.scroll_to(y=top, animate=False, immediate=True, force=True)
        self.refresh()

    def action_move(self, by: int) -> None:
        self._move_cursor(self.cursor + by)
        self.post_message(self.RowHighlighted())

    def action_page(self, by: int) -> None:
        self.action_move(by * max(1, self.size.height - 2))

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.prevent_default()
        self.action_move(3)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.prevent_default()
        self.action_move(-3)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if not offset:
            return
        index = self.scroll_offset.y + offset.y - 1
        if offset.y == 0:
            x = offset.x
            for column, width in self._column_widths():
                if 0 <= x <= width:
                    self.post_message(self.HeaderSelected(column.title))
                x -= width + 1
        elif index < len(self.items):
            self.action_move(index - self.cursor)
            if event.chain == 2:
                self.post_message(self.RowSelected())

    def _column_widths(self) -> list[tuple[Column[T], int]]:
        available = self.scrollable_content_region.width
        columns = [column for column in self.columns if column.hide_below <= self.size.width]
        remaining = available - sum(column.width + 1 for column in columns)
        return [(column, column.width or max(remaining, 1)) for column in columns]

    def render_line(self, y: int) -> Strip:
        index = self.scroll_offset.y + y - 1
        style = self.rich_style
        if y == 0:
            line = self._line(lambda column: column.title)
            style = self.get_component_rich_style("table--header")
        elif index < len(self.items):
            line = self._line(lambda column: column.cell(self.items[index]))
            style = self.get_component_rich_style("table--cursor") if index == self.cursor else style
        else:
            lines = [] if self.items else ["", *self.empty.split("\n")]
            line = Text(lines[y - 1].center(self.size.width) if y <= len(lines) else "")
        return to_strip(line, self, style).adjust_cell_length(self.size.width, style)

    def _line(self, content: Callable[[Column[T]], str | Text]) -> Text:
        line = Text()
        for column, width in self._column_widths():
            cell = Text.assemble(content(column))
            cell.truncate(width, overflow="ellipsis")
            cell.align("right" if column.right else "left", width)
            line.append(" ").append_text(cell)
        return line


def to_strip(text: Text, widget: Any, base_style: Style) -> Strip:
    return Strip(Text.assemble(text).render(widget.app.console)).apply_style(base_style)
