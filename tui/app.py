"""The Textual app, which listens for the daemon's events and switches between the screens."""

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
from rlctl.tui import visuals
from rlctl.tui.client import AsyncClient
from rlctl.tui.key_help import HelpDialog, shortcuts
from rlctl.tui.screens.cluster import ClusterScreen
from rlctl.tui.screens.live import LiveScreen
from rlctl.tui.screens.runs import RunsScreen

_MIN_RELOAD_SECONDS = 0.05  # between two reloads, however fast events arrive
_STATUS_POLL_SECONDS = 2.0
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
        self.ansi_theme_dark, self.ansi_theme_light = visuals.DARK, visuals.LIGHT
        self._client = AsyncClient(where, read_only=read_only)
        self._initial_run = run
        self._metrics: list[str] = []
        self._daemon_pid: int | None = None

    async def on_mount(self) -> None:
        self._runs_screen = RunsScreen(self._client)
        await self.push_screen(self._runs_screen)
        if self._initial_run:
            self._open(self._initial_run)
        self.run_worker(self._listen(), name="events")
        # The charts import NumPy, so load them in the background instead of delaying the first screen.
        self.set_timer(0.5, partial(asyncio.to_thread, importlib.import_module, "rlctl.tui.screens.run"))

    def on_unmount(self) -> None:
        self.workers.cancel_all()  # otherwise a worker could use the closed client
        self._client.close()

    async def _listen(self) -> None:
        """Mark the top screen stale at each event. Screens refetch all they show, so outages leave no gap."""
        seen = None
        polled_at = 0.0
        while True:
            failure = newest = None
            try:
                if time.monotonic() - polled_at > _STATUS_POLL_SECONDS:
                    polled_at = time.monotonic()
                    await self._poll_status()
                newest = await self._client.next_event()
            except RlctlError as error:
                failure = error
            screens = [screen for screen in self.screen_stack if isinstance(screen, LiveScreen)]
            if screens and failure:
                screens[-1].show_error(failure)
            elif screens and newest != seen:
                screens[-1].mark_stale()
            seen = newest
            await asyncio.sleep(1 if failure else _MIN_RELOAD_SECONDS)

    async def _poll_status(self) -> None:
        status = await self._client.get_status()
        if self._daemon_pid not in (None, status.pid):
            self.notify("The daemon restarted. Everything is up to date again.")
        self._daemon_pid = status.pid
        if status.role == "viewer" and not self._client.read_only:
            self._client.read_only = True
            self._runs_screen.filter_by(self._runs_screen.filter_text())
            self.screen.refresh_bindings()

    def on_live_screen_opened(self, event: LiveScreen.Opened) -> None:
        self._open(*event.ids)

    def _open(self, *ids: str) -> None:
        from rlctl.tui.screens.compare import CompareScreen
        from rlctl.tui.screens.run import RunScreen

        if len(ids) == 1:
            self.push_screen(RunScreen(self._client, ids[0], self._metrics))
        else:
            self.push_screen(CompareScreen(self._client, ids, self._metrics))

    def action_cluster(self) -> None:
        self.push_screen(ClusterScreen(self._client))

    def action_keys(self) -> None:
        self.push_screen(HelpDialog(self.screen))

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        for shortcut in shortcuts(screen):
            if shortcut.label:
                press = partial(self.simulate_key, shortcut.key)
                yield SystemCommand(shortcut.help, escape(f"Key: {shortcut.display}"), press)
        yield SystemCommand("Theme", "Change the colours", self.action_change_theme)
        for run in (self._runs_screen.runs or [])[:_RUNS_IN_PALETTE]:
            title = escape(f"Open {visuals.title(run)}")
            yield SystemCommand(title, run.state, partial(self._open, run.id), discover=False)
