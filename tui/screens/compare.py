"""The comparison screen: several runs in the same charts, with the differences between their recipes."""

from collections.abc import Iterator, Sequence

from rich.text import Text
from textual.app import ComposeResult

from rlctl.rpc import protocol
from rlctl.rpc.reports import RunDetail
from rlctl.tui import visuals
from rlctl.tui.client import AsyncClient
from rlctl.tui.panes.charts import Charts
from rlctl.tui.recipe_text import edit_notes, flatten
from rlctl.tui.screens.live import LiveScreen
from rlctl.tui.widgets.pager import Pager, Paragraph


def _settings(run: RunDetail) -> dict[str, Text]:
    """Return each key's value at the start of the run, followed by its edits."""
    starting = flatten(run.starting_recipe)
    edits = edit_notes(run)
    settings = {}
    for key in dict.fromkeys([*starting, *edits]):
        note = f" ✎ {', '.join(edits[key])}" if key in edits else ""
        settings[key] = Text.assemble(starting.get(key, "-"), (note, "magenta"))
    return settings


def _differences(runs: Sequence[RunDetail]) -> Iterator[Paragraph]:
    recipes = [_settings(run) for run in runs]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key != "name")
    differing = [key for key in keys if len({str(recipe.get(key, "-")) for recipe in recipes}) > 1]
    width = max(Text(visuals.title(run)).cell_len for run in runs)
    for run, recipe, color in zip(runs, recipes, visuals.PALETTE, strict=False):
        name = Text(f"━ {visuals.title(run)}", color)
        name.align("left", width + 2)
        values = [Text.assemble((f"  {key}=", "dim"), recipe.get(key, "-")) for key in differing]
        yield Paragraph.of(name, *(values or [Text.assemble(("  the same recipe", "dim"))]), indent=4)


class CompareScreen(LiveScreen):
    AUTO_FOCUS = "Charts Bar"

    def __init__(self, client: AsyncClient, ids: Sequence[str], metrics: list[str]) -> None:
        super().__init__(client)
        self._ids = ids
        self._charts = Charts(metrics)
        self._legend = Pager("differences")

    def body(self) -> ComposeResult:
        yield from (self._legend, self._charts)

    async def reload(self) -> None:
        runs = [await self.client.ask(protocol.GetRun(id)) for id in self._ids]
        summary = f"  {len(runs)} runs, and where their recipes differ"
        self.heading.show(Text("Compare", "bold"), Text(summary))
        lines = list(_differences(runs))
        self._legend.show(lines)
        self._legend.styles.height = sum(len(line.lines(self.size.width - 3)) for line in lines)
        await self._charts.show(self.client, runs)

    def filter_text(self) -> str:
        return self._charts.search

    def filter_by(self, text: str) -> None:
        self._charts.search_for(text)

    def back(self) -> bool:
        return self._charts.back()
