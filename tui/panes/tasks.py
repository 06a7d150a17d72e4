"""The Tasks tab, which lists the tasks in a self-play run's buffers and shows the selected task."""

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
from rlctl.tui import visuals
from rlctl.tui.choices import next_choice
from rlctl.tui.client import AsyncClient
from rlctl.tui.panes.pane import Pane
from rlctl.tui.widgets.bar import Bar
from rlctl.tui.widgets.pager import Pager, Paragraph, sanitize
from rlctl.tui.widgets.table import Column, Table

_TYPES: tuple[TaskType | None, ...] = (None, *get_args(TaskType))


def _solve_rate(task: Task) -> Text:
    """Highlight the tasks that are only sometimes solved, because they teach the most."""
    return Text(number(task.solve_rate), "green" if 0 < (task.solve_rate or 0) < 1 else "dim")


def _paragraphs(task: Task) -> Iterator[Paragraph]:
    calls = (f"f({given}) == {result}" for given, result in zip(task.inputs, task.outputs, strict=True))
    for title, text in (("program", task.program), ("calls", "\n".join(calls)), ("hint", task.hint)):
        if text:
            yield Paragraph.of((title, "bold cyan"))
            yield from map(Paragraph, sanitize(text).split("\n"))


class Tasks(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("o", "only", "Only", tooltip="Filter by task type")]
    searchable = True

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._type: TaskType | None = None
        self._fetched: tuple[object, ...] = ()
        self._shown: tuple[Task | None, str] | None = None
        self._status = Bar()
        self._pager = Pager()
        self._table: Table[Task] = Table(
            [
                Column("TASK", lambda task: str(task.number), 7, right=True),
                Column("TYPE", lambda task: task.type, 10),
                Column("STEP", lambda task: str(task.step or "seed"), 6, right=True),
                Column("SOLVED", _solve_rate, 7, right=True),
                Column("PROGRAM", lambda task: one_line(task.program, 200)),
            ],
            key=lambda task: task.number,
        )

    def compose(self) -> ComposeResult:
        yield from (self._status, self._table, Bar(classes="rule"), self._pager)

    async def reload(self, client: AsyncClient, run: RunDetail) -> None:
        request = protocol.FindTasks(run.id, self._type, self.search)
        version = request, run.step, run.state, len(run.attempts), run.workers
        if version != self._fetched:
            page = await client.ask(request)
            empty = "No task matches." if page.counts else "The buffers are filled when the run starts."
            self._table.show(page.tasks, empty=empty, reset=self._fetched[:1] != (request,))
            sizes = ", ".join(f"{page.counts.get(type, 0):,} {type}" for type in get_args(TaskType))
            search = self.search and f"/{one_line(self.search, 20)}"
            notes = visuals.notes(
                self._type, search, len(page.tasks) == request.limit and f"the newest {request.limit}"
            )
            self._status.show(Text(sizes), right=Text(f" {notes}", "yellow"))
            self._fetched = version
        task = self._table.current
        if self._shown != (task, self.search):
            self._shown = task, self.search
            self._pager.search = self.search
            self._pager.show(list(_paragraphs(task)) if task else [], reset=True)

    def on_table_row_highlighted(self) -> None:
        self.request_reload()

    def action_only(self) -> None:
        self._type = next_choice(_TYPES, self._type)
        self.request_reload()
