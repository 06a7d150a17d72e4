"""Several runs in the same charts, with what differs between their recipes."""

from collections.abc import Iterator, Sequence

from rich.text import Text
from textual.app import ComposeResult

from rlctl.rpc import protocol
from rlctl.rpc.reports import RunDetail
from rlctl.tui import edited, look
from rlctl.tui.link import Link
from rlctl.tui.panes.charts import Charts
from rlctl.tui.panes.recipe import flat
from rlctl.tui.screens.live import LiveScreen
from rlctl.tui.widgets.pager import Pager, Paragraph


def _settings(run: RunDetail) -> dict[str, Text]:
    """Each key's value at the start of the run, followed by its edits."""
    starting, applied, pending = flat(run.starting_recipe), edited.applied(run), edited.pending(run)
    settings = {}
    for key in dict.fromkeys([*starting, *applied, *pending]):
        marks = [*applied.get(key, []), *pending.get(key, [])]
        note = f" ✎ {', '.join(marks)}" if marks else ""
        settings[key] = Text.assemble(starting.get(key, "-"), (note, "magenta"))
    return settings


def _differences(runs: Sequence[RunDetail]) -> Iterator[Paragraph]:
    recipes = [_settings(run) for run in runs]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key != "name")
    differing = [key for key in keys if len({str(recipe.get(key, "-")) for recipe in recipes}) > 1]
    width = max(Text(look.title(run)).cell_len for run in runs)
    for run, recipe, colour in zip(runs, recipes, look.PALETTE, strict=False):
        name = Text(f"━ {look.title(run)}", colour)
        name.align("left", width + 2)
        values = [Text.assemble((f"  {key}=", "dim"), recipe.get(key, "-")) for key in differing]
        yield Paragraph.of(name, *(values or [Text.assemble(("  the same recipe", "dim"))]), indent=4)


class CompareScreen(LiveScreen):
    AUTO_FOCUS = "Charts Bar"

    def __init__(self, link: Link, ids: Sequence[str], metrics: list[str]) -> None:
        super().__init__(link)
        self._ids, self._charts, self._legend = ids, Charts(metrics), Pager("differences")

    def body(self) -> ComposeResult:
        yield from (self._legend, self._charts)

    async def reload(self) -> None:
        runs = [await self.link.ask(protocol.GetRun(id)) for id in self._ids]
        self.heading.show(
            Text("Compare", "bold"), Text(f"  {len(runs)} runs, and where their recipes differ")
        )
        self._legend.show(lines := list(_differences(runs)))
        self._legend.styles.height = sum(len(line.lines(self.size.width - 3)) for line in lines)
        await self._charts.show(self.link, runs)

    def filter_text(self) -> str:
        return self._charts.search

    def filter_by(self, text: str) -> None:
        self._charts.search_for(text)

    def back(self) -> bool:
        return self._charts.back()
