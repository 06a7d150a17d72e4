"""A status line whose parts can be clicked."""

from collections.abc import Callable

from rich.text import Text
from textual import events
from textual.widget import Widget

Part = Text | tuple[Text, Callable[[], object]]


class Bar(Widget):
    """One line of text. Unlike in a Static or a Footer, an update triggers no layout pass."""

    def __init__(self, id: str | None = None, classes: str = "") -> None:
        super().__init__(id=id, classes=classes)
        self._parts: list[tuple[Text, Callable[[], object] | None]] = []
        self._left, self._right = Text(), Text()

    def show(self, *parts: Part, right: Text | None = None) -> None:
        self._parts = [part if isinstance(part, tuple) else (part, None) for part in parts]
        # Assemble both sides, because two Texts that differ only in their base style compare equal.
        left = Text.assemble(*(text for text, _ in self._parts), no_wrap=True)
        right = Text.assemble(right or "")
        if (left, right) != (self._left, self._right):
            self._left, self._right = left, right
            self.refresh()

    def render(self) -> Text:
        left = self._left.copy()
        left.truncate(max(1, self.size.width - self._right.cell_len), overflow="ellipsis", pad=True)
        return left + self._right

    def on_click(self, event: events.Click) -> None:
        x = event.x - self.gutter.left
        for text, action in self._parts:
            if action and 0 <= x < text.cell_len:
                action()
            x -= text.cell_len
