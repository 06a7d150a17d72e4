"""The list of runs."""

from rich.text import Text
from textual.app import ComposeResult
from textual.widgets import DataTable, Footer, Static

from rlctl import protocol, reports
from rlctl.text import duration, number, one_line
from rlctl.tui.live import LiveScreen, state_text
from rlctl.tui.run_screen import RunScreen

_COLUMNS = ("id", "name", "state", "step", "reward", "held out", "left", "reason")


def _cells(run: reports.Run) -> list[Text]:
    figures = (
        f"{run.step}/{run.steps}",
        number(run.reward),
        number(run.eval_reward),
        duration(run.seconds_left),
    )
    return [
        Text(run.id),
        Text(one_line(run.name, 24)),
        state_text(run.state),
        *(Text(figure, justify="right") for figure in figures),
        Text(one_line(run.reason, 100)),
    ]


class RunsScreen(LiveScreen):
    def compose(self) -> ComposeResult:
        yield Static("rlctl  runs (enter opens one)", id="title")
        yield Static(id="trouble")
        yield DataTable(cursor_type="row")
        yield Static("No runs yet. Start one in another terminal:\n\nrlctl submit quickstart", id="empty")
        yield Footer()

    def on_mount(self) -> None:
        self._shown: dict[str, reports.Run] = {}
        self.query_one(DataTable).add_columns(*((name, name) for name in _COLUMNS))

    async def reload(self) -> None:
        runs = {run.id: run for run in await self.link.ask(protocol.ListRuns())}
        table: DataTable[Text] = self.query_one(DataTable)
        if list(runs) != list(self._shown):
            selected = list(self._shown)[table.cursor_row] if self._shown else None
            table.clear()
            for run in runs.values():
                table.add_row(*_cells(run), key=run.id)
            table.move_cursor(row=list(runs).index(selected) if selected in runs else 0)
        else:
            for run in (run for run in runs.values() if run != self._shown[run.id]):
                for column, cell in zip(_COLUMNS, _cells(run), strict=True):
                    table.update_cell(run.id, column, cell, update_width=True)
        self._shown = runs
        self.query_one("#empty").display = not runs

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        self.app.push_screen(RunScreen(self.link, str(event.row_key.value)))
