"""What the screens share: a title, reloading when the daemon has news, and a line to filter with."""

import asyncio
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Input

from rlctl.errors import RlctlError, Unreachable
from rlctl.text.display import one_line
from rlctl.tui.keys import Hints
from rlctl.tui.link import Link
from rlctl.tui.widgets.bar import Bar

_AWAY = "The daemon does not answer. Runs go on, and this reconnects when it is back."


class LiveScreen(Screen[None]):
    """Calls `reload` whenever it is stale and in view."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "filter", "Filter", tooltip="Filter, or search"),
        Binding("escape", "back", "Back", tooltip="Undo a filter or a zoom, or go back"),
    ]
    ALLOW_SELECT = False

    class Opened(Message):
        """A run is to be shown, or several are to be compared."""

        def __init__(self, *ids: str) -> None:
            super().__init__()
            self.ids = ids

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link, self._stale = link, asyncio.Event()
        self.heading, self._trouble = Bar("title"), Bar("trouble")
        self._filter = Input(
            placeholder="Type to filter. Enter keeps it, esc clears it.", id="filter", compact=True
        )
        self._typing_for: Widget | None = None

    def compose(self) -> ComposeResult:
        yield from (self.heading, self._trouble, *self.body(), self._filter, Hints("hints"))

    def body(self) -> ComposeResult:
        raise NotImplementedError

    async def reload(self) -> None:
        raise NotImplementedError

    def filter_text(self) -> str | None:
        """None where there is nothing to filter."""
        return None

    def filter_by(self, text: str) -> None:
        raise NotImplementedError

    def back(self) -> bool:
        """Undo the newest narrowing of the view. Returns whether there was any."""
        if filtered := bool(self.filter_text()):
            self.filter_by("")
        return filtered

    def mark_stale(self) -> None:
        self._stale.set()

    def on_stale(self) -> None:
        self.mark_stale()

    def on_screen_resume(self) -> None:
        self.mark_stale()

    def show_trouble(self, error: RlctlError | None) -> None:
        self._trouble.show(Text(_AWAY if type(error) is Unreachable else one_line(str(error or ""), 300)))
        self._trouble.display = error is not None

    def on_mount(self) -> None:
        self.run_worker(self._keep_fresh(), name="reload")

    async def _keep_fresh(self) -> None:
        while await self._stale.wait():
            self._stale.clear()
            try:
                await self.reload()
                self.show_trouble(None)
            except RlctlError as error:
                self.show_trouble(error)
                if isinstance(error, Unreachable):
                    self.set_timer(1, self.mark_stale)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "filter" or self.filter_text() is not None

    def action_filter(self) -> None:
        self._typing_for, self._filter.display = self.focused, True
        with self._filter.prevent(Input.Changed):
            self._filter.value = self.filter_text() or ""
        self.set_focus(self._filter)

    def on_input_changed(self, event: Input.Changed) -> None:
        self.filter_by(event.value)

    def on_input_submitted(self) -> None:
        self.set_focus(self._typing_for)
        self._filter.display = False

    def on_input_blurred(self) -> None:
        if self.app.app_focus:  # else it gets the focus back with the window
            self._filter.display = False

    def action_back(self) -> None:
        if self._filter.display:
            self.filter_by("")
            self.on_input_submitted()
        elif not self.back() and len(self.app.screen_stack) > 2:
            self.workers.cancel_node(self)  # or an answer could arrive when its widgets are gone
            self.app.pop_screen()
