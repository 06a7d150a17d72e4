"""The tasks in a self-play run's buffers, and the whole of the chosen one."""

from collections.abc import Iterator
from typing import ClassVar, get_args

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rlctl.config.schema.task_types import TaskType
from rlctl.rpc import protocol
from rlctl.rpc.reports import RunDetail
from rlctl.run.tasks import Task
from rlctl.text.display import number, one_line
from rlctl.tui.link import Link
from rlctl.tui.panes.conversation import safe
from rlctl.tui.panes.pane import Pane
from rlctl.tui.ring import following
from rlctl.tui.widgets.bar import Bar
from rlctl.tui.widgets.pager import Pager, Paragraph
from rlctl.tui.widgets.rows import Column, Rows

_TYPES: tuple[TaskType | None, ...] = (None, *get_args(TaskType))


def _solve_rate(task: Task) -> Text:
    """Those that are sometimes solved teach the most."""
    return Text(number(task.solve_rate), "green" if 0 < (task.solve_rate or 0) < 1 else "dim")


def _paragraphs(task: Task) -> Iterator[Paragraph]:
    calls = (f"f({given}) == {result}" for given, result in zip(task.inputs, task.outputs, strict=True))
    for title, text in (("program", task.program), ("calls", "\n".join(calls)), ("hint", task.hint)):
        if text:
            yield Paragraph.of((title, "bold cyan"))
            yield from map(Paragraph, safe(text).split("\n"))


class Tasks(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("o", "only", "Only", tooltip="One task type, or all")]
    searchable = True

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._type: TaskType | None = None
        self._fetched: tuple[object, ...] = ()
        self._shown: tuple[Task | None, str] | None = None
        self._which, self._pager = Bar(), Pager()
        self._rows: Rows[Task] = Rows(
            [
                Column("TASK", lambda task: str(task.number), 7, True),
                Column("TYPE", lambda task: task.type, 10),
                Column("STEP", lambda task: str(task.step or "seed"), 6, True),
                Column("SOLVED", _solve_rate, 7, True),
                Column("PROGRAM", lambda task: one_line(task.program, 200)),
            ],
            key=lambda task: task.number,
        )

    def compose(self) -> ComposeResult:
        yield from (self._which, self._rows, Bar(classes="rule"), self._pager)

    async def reload(self, link: Link, run: RunDetail) -> None:
        wanted = protocol.FindTasks(run.id, self._type, self.search)
        if self._fetched != (fetched := (wanted, run.step, run.state, len(run.attempts), run.workers)):
            page = await link.ask(wanted)
            empty = "No task matches." if page.counts else "The buffers are filled when the run starts."
            self._rows.show(page.tasks, empty=empty, from_the_top=self._fetched[:1] != fetched[:1])
            sizes = ", ".join(f"{page.counts.get(type, 0):,} {type}" for type in get_args(TaskType))
            notes = [self._type, self.search and f"/{one_line(self.search, 20)}"]
            notes += [f"the newest {wanted.limit}" * (len(page.tasks) == wanted.limit)]
            self._which.show(Text(sizes), right=Text(" " + ", ".join(filter(None, notes)), "yellow"))
            self._fetched = fetched
        if self._shown != (shown := (task := self._rows.current, self.search)):
            self._shown, self._pager.search = shown, self.search
            self._pager.show([*_paragraphs(task)] if task else [], anew=True)

    def on_rows_moved(self) -> None:
        self.want()

    def action_only(self) -> None:
        self._type = following(_TYPES, self._type)
        self.want()
