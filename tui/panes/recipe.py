"""The Recipe tab, which lists a run's resolved recipe with the values that are in force."""

from collections.abc import Iterator

from textual.app import ComposeResult

from rlctl.rpc.reports import RunDetail
from rlctl.tui.client import AsyncClient
from rlctl.tui.panes.pane import Pane
from rlctl.tui.recipe_text import edit_notes, flatten
from rlctl.tui.widgets.pager import Pager, Paragraph


class Recipe(Pane):
    searchable = True

    def compose(self) -> ComposeResult:
        yield Pager()

    async def reload(self, client: AsyncClient, run: RunDetail) -> None:
        pager = self.query_one(Pager)
        reset = pager.search != self.search
        pager.search = self.search
        nothing = "No key or value matches." if run.recipe else "The run's folder is gone."
        pager.show(list(self._lines(run)) or [Paragraph(nothing)], reset=reset)

    def _lines(self, run: RunDetail) -> Iterator[Paragraph]:
        notes = {key: [f"edited at step {edit.step}"] for edit in run.edits for key in edit.values}
        values = flatten(run.recipe)
        for key, pending in edit_notes(run, pending_only=True).items():
            notes.setdefault(key, []).extend(pending)
            values.setdefault(key, "-")
        previous_table = None
        for key, value in values.items():
            if self.search.casefold() in f"{key} = {value}".casefold():
                table, dot, name = key.rpartition(".")
                if previous_table not in (None, table):
                    yield Paragraph("")
                previous_table = table
                note = f"  ✎ {', '.join(notes[key])}" if key in notes else ""
                parts = (table + dot, "dim"), name.ljust(36 - len(table + dot)), (f" {value}", "cyan")
                yield Paragraph.of(*parts, (note, "magenta"), indent=37)
