"""The terminal UI's application: it listens to the daemon, and moves between the screens."""

import asyncio
import importlib
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.markup import escape
from textual.screen import Screen

from rlctl.errors import RlctlError
from rlctl.rpc.keys import Key
from rlctl.system.paths import Home
from rlctl.tui import look
from rlctl.tui.keys import Help, shortcuts
from rlctl.tui.link import Link
from rlctl.tui.screens.cluster import ClusterScreen
from rlctl.tui.screens.live import LiveScreen
from rlctl.tui.screens.runs import RunsScreen

_SHORTEST_PAUSE = 0.05  # between two reloads, however fast events come
_GREETING_SECONDS = 2.0
_RUNS_IN_PALETTE = 200


class Dashboard(App[None]):
    TITLE = "rlctl"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("question_mark", "keys", "Keys", tooltip="Show the keys"),
        Binding("colon", "command_palette", "Commands, runs and themes, by name", show=False),
        Binding("q", "quit", "Quit"),
    ]

    def __init__(self, where: Home | Key, run: str | None = None, *, read_only: bool = False) -> None:
        super().__init__()
        self.animation_level = "none"
        self.ansi_theme_dark, self.ansi_theme_light = look.DARK, look.LIGHT
        self._link, self._opened = Link(where, read_only=read_only), run
        self._metrics: list[str] = []
        self._daemon: int | None = None

    async def on_mount(self) -> None:
        self._runs = RunsScreen(self._link)
        await self.push_screen(self._runs)
        if self._opened:
            self._open(self._opened)
        self.run_worker(self._listen(), name="doorbell")
        # The charts bring in NumPy, which the first screen does not wait for.
        self.set_timer(0.5, partial(asyncio.to_thread, importlib.import_module, "rlctl.tui.screens.run"))

    def on_unmount(self) -> None:
        self.workers.cancel_all()  # or one could still use the link
        self._link.close()

    async def _listen(self) -> None:
        """Screens ask for what they show anew, so there is no gap to fill when the daemon is back."""
        seen, greeted_at = None, 0.0
        while True:
            trouble, heard = None, None
            try:
                if time.monotonic() - greeted_at > _GREETING_SECONDS:
                    greeted_at = time.monotonic()
                    await self._greet()
                heard = await self._link.next_ring()
            except RlctlError as error:
                trouble = error
            for front in [screen for screen in self.screen_stack if isinstance(screen, LiveScreen)][-1:]:
                if trouble:
                    front.show_trouble(trouble)
                elif heard != seen:
                    front.mark_stale()
            seen = heard
            await asyncio.sleep(1 if trouble else _SHORTEST_PAUSE)

    async def _greet(self) -> None:
        status = await self._link.greet()
        if self._daemon not in (None, status.pid):
            self.notify("The daemon restarted. Everything is up to date again.")
        self._daemon = status.pid
        if status.role == "viewer" and not self._link.read_only:
            self._link.read_only = True
            self._runs.filter_by(self._runs.filter_text())
            self.screen.refresh_bindings()

    def on_live_screen_opened(self, event: LiveScreen.Opened) -> None:
        self._open(*event.ids)

    def _open(self, *ids: str) -> None:
        from rlctl.tui.screens.compare import CompareScreen
        from rlctl.tui.screens.run import RunScreen

        link, metrics = self._link, self._metrics
        self.push_screen(
            RunScreen(link, ids[0], metrics) if len(ids) == 1 else CompareScreen(link, ids, metrics)
        )

    def action_cluster(self) -> None:
        self.push_screen(ClusterScreen(self._link))

    def action_keys(self) -> None:
        self.push_screen(Help(self.screen))

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        for one in shortcuts(screen):
            if one.label:
                yield SystemCommand(
                    one.help, escape(f"Key: {one.shown_as}"), partial(self.simulate_key, one.key)
                )
        yield SystemCommand("Theme", "Change the colours", self.action_change_theme)
        for run in (self._runs.runs or [])[:_RUNS_IN_PALETTE]:
            yield SystemCommand(
                escape(f"Open {look.title(run)}"), run.state, partial(self._open, run.id), False
            )
