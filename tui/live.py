"""What the screens share: reloading when the daemon has news, and how a run's state looks."""

import asyncio

from rich.text import Text
from textual.screen import Screen
from textual.widgets import Static

from rlctl.errors import RlctlError, Unreachable
from rlctl.events import State
from rlctl.text import plain
from rlctl.tui.link import Link

_COLOURS: dict[State, str] = {
    "queued": "yellow",
    "starting": "yellow",
    "running": "cyan",
    "paused": "magenta",
    "succeeded": "green",
    "failed": "red",
    "cancelled": "dim",
}
_SHORTEST_PAUSE = 0.1  # between reloads, however fast events come


def state_text(state: State) -> Text:
    return Text(state, _COLOURS[state])


class LiveScreen(Screen[None]):
    """Has a `#trouble` line, and calls `reload` whenever it is stale and in front."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link
        self._stale = asyncio.Event()

    async def reload(self) -> None:
        raise NotImplementedError

    def mark_stale(self) -> None:
        self._stale.set()

    def show_trouble(self, error: RlctlError | None) -> None:
        away = "The daemon does not answer. Runs go on without it; `rlctl daemon start` brings it back."
        for line in self.query("#trouble").results(Static):
            line.update(Text(away if type(error) is Unreachable else plain(str(error or ""))))
            line.display = error is not None

    def on_mount(self) -> None:
        self.run_worker(self._keep_fresh(), name="reload")

    def on_screen_resume(self) -> None:
        self.mark_stale()

    async def _keep_fresh(self) -> None:
        while await self._stale.wait():
            self._stale.clear()
            try:
                await self.reload()
                self.show_trouble(None)
            except RlctlError as error:
                self.show_trouble(error)
                await asyncio.sleep(1)
                self.mark_stale()
            await asyncio.sleep(_SHORTEST_PAUSE)
