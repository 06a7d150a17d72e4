"""The screen of one run: a status line and the run's tabs."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rlctl.rpc import protocol
from rlctl.rpc.reports import Run, RunDetail
from rlctl.text.display import duration, one_line
from rlctl.tui import visuals
from rlctl.tui.client import AsyncClient
from rlctl.tui.panes.charts import Charts
from rlctl.tui.panes.history import History
from rlctl.tui.panes.logs import Logs
from rlctl.tui.panes.pane import Pane
from rlctl.tui.panes.recipe import Recipe
from rlctl.tui.panes.samples import Samples
from rlctl.tui.panes.tasks import Tasks
from rlctl.tui.screens.steering import SteeringScreen
from rlctl.tui.widgets.bar import Bar

_TABS = ("charts", "samples", "logs", "history", "recipe", "tasks")


class RunScreen(SteeringScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(str(number), f"show('{tab}')", f"Show the {tab} tab", show=False)
        for number, tab in enumerate(_TABS, 1)
    ]
    AUTO_FOCUS = "Charts Bar"

    def __init__(self, client: AsyncClient, id: str, metrics: list[str]) -> None:
        super().__init__(client)
        self._run_id = id
        self._run: RunDetail | None = None
        self._charts = Charts(metrics, "charts")
        self._samples = Samples("samples")
        others = Logs("logs"), History(id="history"), Recipe(id="recipe"), Tasks("tasks")
        self._panes = {pane.id: pane for pane in (self._charts, self._samples, *others)}
        self._pane: Pane = self._charts
        self._pane_is_stale = True
        self._came_from_charts = False
        self._tabs = Bar("tabs")
        self._reason = Bar("reason")

    def body(self) -> ComposeResult:
        yield from (self._tabs, self._reason, self._pane)

    def on_mount(self) -> None:
        self._show_tabs()

    def on_reload_requested(self) -> None:
        self._pane_is_stale = True

    async def reload(self) -> None:
        """Refresh the status line. Any run's event leads here, so reload the tab only if this run changed."""
        before = self._run
        run = self._run = await self.client.ask(protocol.GetRun(self._run_id))
        self._show_summary(run)
        if before is None:
            self.refresh_bindings()
        if self._pane_is_stale or before is None or before.seq != run.seq:
            self._pane_is_stale = False
            try:
                await self._pane.reload(self.client, run)
            except Exception:
                self._pane_is_stale = True
                raise

    def _show_summary(self, run: RunDetail) -> None:
        status = Text(" read-only" if self.client.read_only else " ", "dim")
        if run.progress:
            status = Text(f" {run.progress.describe()}", "cyan")
        round = f"  round {run.round.number}/{run.round.rounds}" if run.round else ""
        self.heading.show(
            Text(f"{one_line(run.name, 24)} ", "bold"),
            Text(f"{run.id}  ", "dim"),
            visuals.state(run),
            Text(f"{round}  step {run.step}/{run.steps}"),
            Text("" if run.seconds_left is None else f"  {duration(run.seconds_left)} left"),
            right=status,
        )
        self._reason.show(Text(one_line(run.reason, 400), visuals.STATE_COLORS[run.state]))
        self._reason.display = bool(run.reason)
        self._show_tabs()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if (action, parameters) == ("show", ("tasks",)):
            return bool(self._run and self._run.recipe.get("algorithm", {}).get("type") == "selfplay")
        return super().check_action(action, parameters)

    def _show_tabs(self) -> None:
        tabs = []
        for number, tab in enumerate(_TABS, 1):
            if self.check_action("show", (tab,)):
                label = Text(f" {number} {tab.title()} ", "bold reverse" if tab == self._pane.id else "")
                tabs.append((label, partial(self.call_later, self.action_show, tab)))
        width = max(8, self.size.width - 12 * len(tabs) + 2)
        warnings = one_line(" ".join(self._run.warnings), width) if self._run else ""
        self._tabs.show(*tabs, right=Text(f"! {warnings}" if warnings else "", "yellow"))

    async def action_show(self, tab: str) -> None:
        """Switch to a tab. A tab is mounted when it is first shown, so that a run opens faster."""
        pane = self._panes[tab]
        self._came_from_charts = False
        with self.app.batch_update():
            self._pane.display = False
            pane.display = True
            if not pane.is_attached:
                await self.mount(pane, after=self._pane)
            self._pane = pane
            pane.take_focus()
            self._show_tabs()
        pane.request_reload()

    async def on_charts_opened(self, event: Charts.Opened) -> None:
        await self.action_show("samples")
        self._samples.open(event.step)
        self._came_from_charts = True

    def targets(self) -> Sequence[Run]:
        return [self._run] if self._run else []

    def step_in_view(self) -> int | None:
        if self._pane is self._samples:
            return self._samples.step
        return None if self._charts.following else self._charts.cursor

    def filter_text(self) -> str | None:
        return self._pane.search if self._pane.searchable else None

    def filter_by(self, text: str) -> None:
        self._pane.search_for(text)

    def back(self) -> bool:
        if self._pane.back():
            return True
        if self._came_from_charts:
            self.call_later(self.action_show, "charts")
        return self._came_from_charts
