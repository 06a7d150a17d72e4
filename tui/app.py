"""The terminal UI's application: it listens to the daemon, and tells the screen in front."""

from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from rlctl.errors import Unreachable
from rlctl.keys import Key
from rlctl.paths import Home
from rlctl.tui.link import Link
from rlctl.tui.live import LiveScreen
from rlctl.tui.run_screen import RunScreen
from rlctl.tui.runs_screen import RunsScreen


class Dashboard(App[None]):
    TITLE = "rlctl"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("q", "quit", "Quit")]

    def __init__(self, where: Home | Key, run: str | None = None) -> None:
        super().__init__()
        self._link, self._opened = Link(where), run

    async def on_mount(self) -> None:
        await self.push_screen(RunsScreen(self._link))
        if self._opened:
            await self.push_screen(RunScreen(self._link, self._opened))
        self.run_worker(self._listen(), name="doorbell")

    def on_unmount(self) -> None:
        self._link.close()

    async def _listen(self) -> None:
        seen = None
        while True:
            trouble = None
            try:
                heard = await self._link.next_ring()
            except Unreachable as error:
                heard, trouble = None, error
            front = self.screen_stack[-1] if self.screen_stack else None
            if isinstance(front, LiveScreen) and trouble:
                front.show_trouble(trouble)
            elif isinstance(front, LiveScreen) and heard != seen:
                front.mark_stale()
            seen = heard
