"""The keys that work now, shown three ways: in the bottom line, on a page of help, and in the palette."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.scroll_view import ScrollView

from rlctl.tui.dialogs import Dialog
from rlctl.tui.widgets.bar import Bar
from rlctl.tui.widgets.pager import Pager, Paragraph

_COMMON = ("slash", "escape", *"aprxefP", "question_mark", "colon", "q")
_UNLISTED = ("ctrl+c", "super+c", "ctrl+q", "ctrl+p", "shift+tab")


class Shortcut(NamedTuple):
    key: str
    shown_as: str
    label: str
    """Empty if it is not for the bottom line."""
    help: str


def shortcuts(screen: Screen[Any]) -> list[Shortcut]:
    """Those that are particular to this view come first, and those for scrolling last."""
    found: dict[str, tuple[tuple[int, int], Shortcut]] = {}
    for node, binding, enabled, _ in screen.active_bindings.values():
        unlisted = binding.system or binding.key in _UNLISTED or (binding.key == "tab" and not binding.show)
        if enabled and binding.description and not unlisted:
            shown, label = screen.app.get_key_display(binding), binding.description * binding.show
            place = (
                2 if isinstance(node, ScrollView) else binding.key in _COMMON,
                (*_COMMON, binding.key).index(binding.key),
            )
            found.setdefault(
                binding.action,
                (place, Shortcut(binding.key, shown, label, binding.tooltip or binding.description)),
            )
    return [shortcut for _, shortcut in sorted(found.values(), key=lambda pair: pair[0])]


class Hints(Bar):
    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.on_resize())

    def on_resize(self) -> None:
        hints = {
            one.key: Text.assemble((one.shown_as, "bold yellow"), f" {one.label}  ")
            for one in shortcuts(self.screen)
            if one.label
        }
        room = self.size.width - hints.get("question_mark", Text()).cell_len
        fitting = [
            key for key in hints if key == "question_mark" or (room := room - hints[key].cell_len) >= 0
        ]
        self.show(*((hints[key], partial(self.app.simulate_key, key)) for key in fitting))


class Help(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("question_mark,q", "dismiss")]

    def __init__(self, about: Screen[Any]) -> None:
        super().__init__()
        self._shortcuts = list(shortcuts(about))

    def compose(self) -> ComposeResult:
        with self.frame("Keys", "↑↓ scroll · esc closes"):
            yield Pager()

    def on_mount(self) -> None:
        lines = [Paragraph.of((f"{one.shown_as:>10}  ", "bold yellow"), one.help) for one in self._shortcuts]
        self.query_one(".dialog").styles.height = len(lines) + 2
        self.query_one(Pager).show(lines)
