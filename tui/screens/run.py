"""One run: a line on how it is doing, and its tabs."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rlctl.rpc import protocol
from rlctl.rpc.reports import Run, RunDetail
from rlctl.text.display import duration, one_line
from rlctl.tui import look
from rlctl.tui.link import Link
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
        Binding(str(number), f"show('{tab}')", f"The {tab}", show=False)
        for number, tab in enumerate(_TABS, 1)
    ]
    AUTO_FOCUS = "Charts Bar"

    def __init__(self, link: Link, id: str, metrics: list[str]) -> None:
        super().__init__(link)
        self._id_of_run = id
        self._run: RunDetail | None = None
        self._charts, self._samples = Charts(metrics, "charts"), Samples("samples")
        self._panes = [
            self._charts,
            self._samples,
            Logs("logs"),
            History(id="history"),
            Recipe(id="recipe"),
            Tasks("tasks"),
        ]
        self._pane: Pane = self._charts
        self._wanted, self._from_the_charts = True, False
        self._tabs, self._reason = Bar("tabs"), Bar("reason")

    def body(self) -> ComposeResult:
        yield from (self._tabs, self._reason, self._pane)

    def on_mount(self) -> None:
        self._show_tabs()

    def on_stale(self) -> None:
        self._wanted = True

    async def reload(self) -> None:
        """The doorbell rings for every run, so the tab is reloaded only if this one has news."""
        before, run = self._run, await self.link.ask(protocol.GetRun(self._id_of_run))
        self._run = run
        self._show_summary(run)
        if before is None:
            self.refresh_bindings()
        if self._wanted or before is None or before.seq != run.seq:
            self._wanted = False
            try:
                await self._pane.reload(self.link, run)
            except Exception:
                self._wanted = True
                raise

    def _show_summary(self, run: RunDetail) -> None:
        doing = Text(" " + "read-only" * self.link.read_only, "dim")
        if now := run.progress:
            doing = Text(f" {now.describe()}", "cyan")
        round = f"  round {run.round.number}/{run.round.rounds}" if run.round else ""
        self.heading.show(
            Text(f"{one_line(run.name, 24)} ", "bold"),
            Text(f"{run.id}  ", "dim"),
            look.state(run),
            Text(f"{round}  step {run.step}/{run.steps}"),
            Text("" if run.seconds_left is None else f"  {duration(run.seconds_left)} left"),
            right=doing,
        )
        self._reason.show(Text(one_line(run.reason, 400), look.STATES[run.state]))
        self._reason.display = bool(run.reason)
        self._show_tabs()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if (action, parameters) == ("show", ("tasks",)):
            return bool(self._run and self._run.recipe.get("algorithm", {}).get("type") == "selfplay")
        return super().check_action(action, parameters)

    def _show_tabs(self) -> None:
        tabs = [
            (
                Text(f" {number} {tab.title()} ", "bold reverse" if tab == self._pane.id else ""),
                partial(self.call_later, self.action_show, tab),
            )
            for number, tab in enumerate(_TABS, 1)
            if self.check_action("show", (tab,))
        ]
        warnings = (
            one_line(" ".join(self._run.warnings), max(8, self.size.width - 12 * len(tabs) + 2))
            if self._run
            else ""
        )
        self._tabs.show(*tabs, right=Text(f"! {warnings}" * bool(warnings), "yellow"))

    async def action_show(self, tab: str) -> None:
        """A tab is mounted when it is first shown, which makes a run quicker to open."""
        pane, self._from_the_charts = self._panes[_TABS.index(tab)], False
        with self.app.batch_update():
            self._pane.display, pane.display = False, True
            if not pane.is_attached:
                await self.mount(pane, after=self._pane)
            self._pane = pane
            pane.take_focus()
            self._show_tabs()
        pane.want()

    async def on_charts_opened(self, event: Charts.Opened) -> None:
        await self.action_show("samples")
        self._samples.open(event.step)
        self._from_the_charts = True

    def targets(self) -> Sequence[Run]:
        return list(filter(None, [self._run]))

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
        if self._from_the_charts:
            self.call_later(self.action_show, "charts")
        return self._from_the_charts
