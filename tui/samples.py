"""The replies of one step, and the whole text of the chosen one."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.message import Message
from textual.widgets import DataTable, Static

from rlctl import protocol
from rlctl.events import Sample
from rlctl.text import number, one_line, plain
from rlctl.tui.link import Link

_MOST_SHOWN = 512


class SampleBrowser(Vertical):
    """Follows the newest step, until the user picks a step or starts to read."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left_square_bracket", "move(-1)", "Earlier"),
        Binding("right_square_bracket", "move(1)", "Later"),
        Binding("n", "newest", "Newest"),
        Binding("e", "switch", "Held out"),
    ]

    class Moved(Message):
        """Other samples are wanted."""

    def __init__(self) -> None:
        super().__init__()
        self._eval, self._stale = False, True
        self._step: int | None = None
        self._steps: list[int] = []
        self._samples: list[Sample] = []

    def compose(self) -> ComposeResult:
        yield Static(id="which")
        yield DataTable(cursor_type="row")
        with VerticalScroll():
            yield Static(id="reading")

    def on_mount(self) -> None:
        self.query_one(DataTable).add_columns("row", "reward", "advantage", "tokens", "finish", "reply")

    def action_move(self, direction: int) -> None:
        if self._steps:
            here = self._steps.index(self._step) if self._step in self._steps else len(self._steps) - 1
            self._want(self._steps[min(max(here + direction, 0), len(self._steps) - 1)])

    def action_newest(self) -> None:
        self._want(None)

    def action_switch(self) -> None:
        self._eval, self._steps = not self._eval, []
        self._want(None)

    def _want(self, step: int | None) -> None:
        self._step, self._stale = step, True
        self.post_message(self.Moved())

    async def reload(self, link: Link, run: str, *, news: bool) -> None:
        if not (self._stale or news):
            return
        wanted = self._eval, self._step
        marks = await link.ask(protocol.GetMetrics(run, ["eval/reward" if self._eval else "reward/mean"]))
        samples = await link.ask(protocol.GetSamples(run, self._step, self._eval, limit=_MOST_SHOWN))
        if wanted != (self._eval, self._step):
            return  # a key was pressed meanwhile, and another reload is on its way
        self._stale = False
        self._steps = sorted({int(mark["step"]) for mark in marks} | {one.step for one in samples})
        if samples != self._samples:
            self._samples = samples
            table: DataTable[Text] = self.query_one(DataTable)
            table.clear()
            for one in samples:
                reward = "error" if one.error else number(one.reward)
                figures = one.row, reward, number(one.advantage), one.response_tokens, one.finish
                table.add_row(*(Text(str(figure)) for figure in figures), Text(one_line(one.response, 120)))
            self._read(0)
        self._show_which()

    def _show_which(self) -> None:
        kind, count = "held-out" if self._eval else "training", len(self._samples)
        text = f"No {kind} samples yet."
        if self._samples:
            text = (
                f"step {self._samples[0].step}: {'the first ' * (count == _MOST_SHOWN)}{count} {kind} replies"
            )
            text += " (following the newest)" if self._step is None else ""
        self.query_one("#which", Static).update(text)

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        if 0 < event.cursor_row < len(self._samples) and self._step is None and not self._stale:
            self._step = self._samples[0].step
            self._show_which()
        self._read(event.cursor_row)

    def _read(self, index: int) -> None:
        text = Text()
        if 0 <= index < len(self._samples):
            one = self._samples[index]
            parts = ", ".join(f"{name} {number(value)}" for name, value in one.rewards.items())
            sections = {
                "Reply": one.response or "(empty)",
                "Error": one.error,
                "Rewards": parts,
                "Prompt": one.prompt,
            }
            for title, body in sections.items():
                if body:
                    text.append(f"{title}  ", "bold cyan").append(plain(body) + "\n")
        self.query_one("#reading", Static).update(text)
        self.query_one(VerticalScroll).scroll_home(animate=False)
