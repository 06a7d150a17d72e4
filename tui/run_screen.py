"""One run: its reward, its logs and its samples."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer, Log, Static, TabbedContent, TabPane

from rlctl import events, protocol, reports
from rlctl.text import duration, log_line, number, one_line
from rlctl.tui.chart import SERIES, RewardChart
from rlctl.tui.link import Link
from rlctl.tui.live import LiveScreen, state_text
from rlctl.tui.samples import SampleBrowser

_LOG_LINES = 5000


class RunScreen(LiveScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.pop_screen", "Runs"),
        Binding("1", "show('reward')", "Reward", show=False),
        Binding("2", "show('logs')", "Logs", show=False),
        Binding("3", "show('samples')", "Samples", show=False),
    ]

    def __init__(self, link: Link, run: str) -> None:
        super().__init__(link)
        self._run = run
        self._seen: int | None = None

    def compose(self) -> ComposeResult:
        yield Static(id="title")
        yield Static(id="trouble")
        yield Static(id="reason")
        with TabbedContent():
            yield TabPane("1 Reward", RewardChart(), id="reward")
            yield TabPane("2 Logs", Log(max_lines=_LOG_LINES), id="logs")
            yield TabPane("3 Samples", SampleBrowser(), id="samples")
        yield Footer()

    def action_show(self, pane: str) -> None:
        self.set_focus(None)  # or the pane that has the focus would come back to the front
        self.query_one(TabbedContent).active = pane

    def on_tabbed_content_tab_activated(self, event: TabbedContent.TabActivated) -> None:
        event.pane.query("PlotWidget, Log, DataTable").first().focus()

    def on_sample_browser_moved(self) -> None:
        self.mark_stale()

    async def reload(self) -> None:
        """Events say what changed. Nothing is marked as seen until it is on the screen."""
        run, first = await self.link.ask(protocol.GetRun(self._run)), self._seen is None
        self._show_summary(run)
        page = await self.link.ask(protocol.GetEvents(self._seen or 0, run.id, limit=_LOG_LINES, last=first))
        kinds = {type(record.event) for record in page.records}
        if first or kinds & {events.Metrics, events.Rewind}:
            steps = await self.link.ask(protocol.GetMetrics(run.id, list(SERIES)))
            self.query_one(RewardChart).show(steps, run.steps)
        await self.query_one(SampleBrowser).reload(
            self.link, run.id, news=bool(kinds & {events.Samples, events.Rewind})
        )
        lines = [log_line(one.time, one.event) for one in page.records if isinstance(one.event, events.Log)]
        self.query_one(Log).write_lines(lines)
        self._seen = page.reached
        if page.more:
            self.mark_stale()

    def _show_summary(self, run: reports.Run) -> None:
        left = "" if run.seconds_left is None else f"  {duration(run.seconds_left)} left"
        figures = f"  step {run.step}/{run.steps}  reward {number(run.reward)}{left}"
        title = Text.assemble(f"{one_line(run.name, 24)} ({run.id})  ", state_text(run.state), figures)
        self.query_one("#title", Static).update(title)
        reason = self.query_one("#reason", Static)
        reason.update(Text(one_line(run.reason, 400)))
        reason.display = bool(run.reason)
