"""A run's resolved recipe, key by key, with the values that are in force."""

import json
from collections.abc import Iterator
from typing import Any

from textual.app import ComposeResult

from rlctl.rpc.reports import RunDetail
from rlctl.text.display import one_line
from rlctl.tui import edited
from rlctl.tui.link import Link
from rlctl.tui.panes.pane import Pane
from rlctl.tui.widgets.pager import Pager, Paragraph


def flat(table: Any, prefix: str = "") -> dict[str, str]:
    """The keys as `--set` takes them, each with its value as text."""
    if isinstance(table, list) and any(isinstance(item, dict) for item in table):
        table = dict(enumerate(table))
    if isinstance(table, dict):
        return {k: v for name, inner in table.items() for k, v in flat(inner, f"{prefix}.{name}").items()}
    return (
        {}
        if table is None
        else {one_line(prefix[1:], 80): one_line(json.dumps(table, ensure_ascii=False), 2000)}
    )


class Recipe(Pane):
    searchable = True

    def compose(self) -> ComposeResult:
        yield Pager()

    async def reload(self, link: Link, run: RunDetail) -> None:
        pager = self.query_one(Pager)
        anew, pager.search = pager.search != self.search, self.search
        nothing = "No key or value has this." if run.recipe else "The run's folder is gone."
        pager.show(list(self._lines(run)) or [Paragraph(nothing)], anew=anew)

    def _lines(self, run: RunDetail) -> Iterator[Paragraph]:
        notes = {key: [f"edited at step {edit.step}"] for edit in run.edits for key in edit.values}
        values = flat(run.recipe)
        for key, marks in edited.pending(run).items():
            notes.setdefault(key, []).extend(marks)
            values.setdefault(key, "-")
        before = None
        for key, value in values.items():
            if self.search.casefold() in f"{key} = {value}".casefold():
                table, dot, name = key.rpartition(".")
                if before is not None and table != before:
                    yield Paragraph("")
                before, note = table, f"  ✎ {', '.join(notes[key])}" if key in notes else ""
                parts = (table + dot, "dim"), name.ljust(36 - len(table + dot)), (f" {value}", "cyan")
                yield Paragraph.of(*parts, (note, "magenta"), indent=37)
