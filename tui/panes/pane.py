"""The base class of a run's tabs."""

from textual.containers import Vertical
from textual.message import Message

from rlctl.rpc.reports import RunDetail
from rlctl.tui.client import AsyncClient


class ReloadRequested(Message):
    """Tells the screen that a pane needs to fetch its data again."""


class Pane(Vertical):
    searchable = False
    search = ""

    async def reload(self, client: AsyncClient, run: RunDetail) -> None:
        raise NotImplementedError

    def request_reload(self) -> None:
        self.post_message(ReloadRequested())

    def take_focus(self) -> None:
        focusable = (widget for widget in (self, *self.query("*")) if widget.can_focus)
        next(focusable, self).focus(scroll_visible=False)

    def search_for(self, text: str) -> None:
        self.search = text
        self.request_reload()

    def back(self) -> bool:
        """Undo the most recent search or zoom, and return whether there was any."""
        searched = bool(self.search)
        if searched:
            self.search_for("")
        return searched
