"""What the tabs of a run have in common."""

from textual.containers import Vertical
from textual.message import Message

from rlctl.rpc.reports import RunDetail
from rlctl.tui.link import Link


class Stale(Message):
    """A key has changed what is to be fetched."""


class Pane(Vertical):
    searchable, search = False, ""

    async def reload(self, link: Link, run: RunDetail) -> None:
        raise NotImplementedError

    def want(self) -> None:
        self.post_message(Stale())

    def take_focus(self) -> None:
        next((one for one in (self, *self.query("*")) if one.can_focus), self).focus(scroll_visible=False)

    def search_for(self, text: str) -> None:
        self.search = text
        self.want()

    def back(self) -> bool:
        """Undo the newest narrowing of the view. Returns whether there was any."""
        if searched := bool(self.search):
            self.search_for("")
        return searched
