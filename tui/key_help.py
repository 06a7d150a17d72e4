"""Lists the active key bindings, for the footer, the help dialog and the command palette."""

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
    display: str
    label: str
    """The text for the footer, which is empty if the footer leaves this key out."""
    help: str


def shortcuts(screen: Screen[Any]) -> list[Shortcut]:
    """List one key for each active action: first the view's own keys, then common keys, then scrolling."""
    ranked: dict[str, tuple[tuple[int, int], Shortcut]] = {}
    for node, binding, enabled, _ in screen.active_bindings.values():
        unlisted = binding.system or binding.key in _UNLISTED or (binding.key == "tab" and not binding.show)
        if enabled and binding.description and not unlisted:
            is_common = binding.key in _COMMON
            group = 2 if isinstance(node, ScrollView) else 1 if is_common else 0
            position = _COMMON.index(binding.key) if is_common else len(_COMMON)
            label = binding.description if binding.show else ""
            help = binding.tooltip or binding.description
            shortcut = Shortcut(binding.key, screen.app.get_key_display(binding), label, help)
            ranked.setdefault(binding.action, ((group, position), shortcut))
    return [shortcut for _, shortcut in sorted(ranked.values(), key=lambda pair: pair[0])]


class KeyFooter(Bar):
    """Shows as many keys as fit, and always the key for help."""

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.on_resize())

    def on_resize(self) -> None:
        hints = {
            shortcut.key: Text.assemble((shortcut.display, "bold yellow"), f" {shortcut.label}  ")
            for shortcut in shortcuts(self.screen)
            if shortcut.label
        }
        width = hints.get("question_mark", Text()).cell_len
        parts = []
        for key, hint in hints.items():
            if key != "question_mark":
                width += hint.cell_len
            if key == "question_mark" or width <= self.size.width:
                parts.append((hint, partial(self.app.simulate_key, key)))
        self.show(*parts)


class HelpDialog(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("question_mark,q", "dismiss")]

    def __init__(self, screen: Screen[Any]) -> None:
        super().__init__()
        self._shortcuts = shortcuts(screen)

    def compose(self) -> ComposeResult:
        with self.frame("Keys", "↑↓ scroll · esc closes"):
            yield Pager()

    def on_mount(self) -> None:
        lines = [Paragraph.of((f"{key.display:>10}  ", "bold yellow"), key.help) for key in self._shortcuts]
        self.query_one(".dialog").styles.height = len(lines) + 2
        self.query_one(Pager).show(lines)
