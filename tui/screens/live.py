"""The base class of all screens, with a title, an error banner, a filter, and reloading on events."""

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
from rlctl.tui.client import AsyncClient
from rlctl.tui.key_help import KeyFooter
from rlctl.tui.widgets.bar import Bar

_UNREACHABLE = "The daemon does not answer. Runs continue, and the UI will reconnect."


class LiveScreen(Screen[None]):
    """A screen that calls `reload` whenever it is stale and visible."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "filter", "Filter", tooltip="Filter, or search"),
        Binding("escape", "back", "Back", tooltip="Undo a filter or a zoom, or go back"),
    ]
    ALLOW_SELECT = False

    class Opened(Message):
        """Asks the app to show a run, or to compare several runs."""

        def __init__(self, *ids: str) -> None:
            super().__init__()
            self.ids = ids

    def __init__(self, client: AsyncClient) -> None:
        super().__init__()
        self.client = client
        self._stale = asyncio.Event()
        self.heading = Bar("title")
        self._error_bar = Bar("error")
        self._filter = Input(
            placeholder="Type to filter. Enter keeps it, esc clears it.", id="filter", compact=True
        )
        self._focus_before_filter: Widget | None = None

    def compose(self) -> ComposeResult:
        yield from (self.heading, self._error_bar, *self.body(), self._filter, KeyFooter("footer"))

    def body(self) -> ComposeResult:
        raise NotImplementedError

    async def reload(self) -> None:
        raise NotImplementedError

    def filter_text(self) -> str | None:
        """Return the current filter, or None if this view cannot be filtered."""
        return None

    def filter_by(self, text: str) -> None:
        raise NotImplementedError

    def back(self) -> bool:
        """Undo the most recent filter or zoom, and return whether there was any."""
        filtered = bool(self.filter_text())
        if filtered:
            self.filter_by("")
        return filtered

    def mark_stale(self) -> None:
        self._stale.set()

    def on_reload_requested(self) -> None:
        self.mark_stale()

    def on_screen_resume(self) -> None:
        self.mark_stale()

    def show_error(self, error: RlctlError | None) -> None:
        message = _UNREACHABLE if type(error) is Unreachable else one_line(str(error or ""), 300)
        self._error_bar.show(Text(message))
        self._error_bar.display = error is not None

    def on_mount(self) -> None:
        self.run_worker(self._reload_loop(), name="reload")

    async def _reload_loop(self) -> None:
        while await self._stale.wait():
            self._stale.clear()
            try:
                await self.reload()
                self.show_error(None)
            except RlctlError as error:
                self.show_error(error)
                if isinstance(error, Unreachable):
                    self.set_timer(1, self.mark_stale)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "filter" or self.filter_text() is not None

    def action_filter(self) -> None:
        self._focus_before_filter = self.focused
        self._filter.display = True
        with self._filter.prevent(Input.Changed):
            self._filter.value = self.filter_text() or ""
        self.set_focus(self._filter)

    def on_input_changed(self, event: Input.Changed) -> None:
        self.filter_by(event.value)

    def on_input_submitted(self) -> None:
        self.set_focus(self._focus_before_filter)
        self._filter.display = False

    def on_input_blurred(self) -> None:
        if self.app.app_focus:  # otherwise the window lost focus, and the input will get it back
            self._filter.display = False

    def action_back(self) -> None:
        if self._filter.display:
            self.filter_by("")
            self.on_input_submitted()
        elif not self.back() and len(self.app.screen_stack) > 2:
            self.workers.cancel_node(self)  # otherwise a response could arrive after the widgets are gone
            self.app.pop_screen()
