"""One line of text, parts of which can be clicked."""

from collections.abc import Callable

from rich.text import Text
from textual import events
from textual.widget import Widget

Part = Text | tuple[Text, Callable[[], object]]


class Bar(Widget):
    """Unlike a Static or a Footer, a change costs no new layout."""

    def __init__(self, id: str | None = None, classes: str = "") -> None:
        super().__init__(id=id, classes=classes)
        self._parts: list[tuple[Text, Callable[[], object] | None]] = []
        self._left, self._right = Text(), Text()

    def show(self, *parts: Part, right: Text | None = None) -> None:
        self._parts = [part if isinstance(part, tuple) else (part, None) for part in parts]
        # Assembled, since two texts that differ only in their base style are equal.
        now = Text.assemble(*(text for text, _ in self._parts), no_wrap=True), Text.assemble(right or "")
        if now != (self._left, self._right):
            self._left, self._right = now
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
