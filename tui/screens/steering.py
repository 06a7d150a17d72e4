"""The actions that submit and change runs, for every screen that has a run under its cursor."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal

from rich.text import Text
from textual.binding import Binding, BindingType

from rlctl.errors import BadInput, RlctlError
from rlctl.rpc import protocol
from rlctl.rpc.reports import Run, RunDetail
from rlctl.system.paths import SHIPPED
from rlctl.text.display import one_line, plain
from rlctl.tui import visuals
from rlctl.tui.dialogs import Confirm, Form
from rlctl.tui.recipe_text import flatten
from rlctl.tui.screens.live import LiveScreen

_ACTIONS = ("submit", "steer", "cancel", "priority", "edit", "fork")
_OVERRIDES = "Overrides, as in train.lr=1e-5 seed=2"
_DONE = {"pause": "pausing", "resume": "resumed", "cancel": "cancelled"}


def _split(text: str) -> list[str]:
    """Split typed overrides as a shell would."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadInput("overrides", str(error).lower(), "Close the quotes.") from None


def _names(runs: Sequence[Run]) -> str:
    return visuals.title(runs[0]) if len(runs) == 1 else f"{len(runs)} runs"


def _live_keys() -> tuple[str, ...]:
    """Return the editable keys. The schema is imported lazily, or it would delay the first screen."""
    from rlctl.config.recipe import LIVE_KEYS

    return LIVE_KEYS


def _live_values(run: RunDetail) -> Text:
    """List a run's editable keys with their current values, in two columns."""
    algorithm_keys = [f"algorithm.{key}" for key in run.recipe.get("algorithm", ())]
    keys = [key for key in _live_keys() if key in algorithm_keys or not key.startswith("algorithm.")]
    values = flatten(run.recipe)
    width = max(map(len, keys)) + 1
    cells = []
    for key in keys:
        value = one_line(values.get(key, "-"), 34 - width).ljust(35 - width)
        cells.append(Text.assemble(key.ljust(width), (value, "cyan")))
    rows = (len(cells) + 1) // 2
    lines = [Text.assemble(*cells[row::rows]) for row in range(rows)]
    if run.pending_edits:
        pending = "; ".join(edit.describe() for edit in run.pending_edits)
        lines.append(Text(one_line(f"Pending: {pending}", 70), "magenta"))
    return Text("\n").join(lines)


class SteeringScreen(LiveScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "submit", "Submit", tooltip="Submit a recipe"),
        Binding("p", "steer('pause')", "Pause", tooltip="Pause, with a checkpoint"),
        Binding("r", "steer('resume')", "Resume", tooltip="Resume from the last checkpoint"),
        Binding("x", "cancel", "Cancel", tooltip="Cancel"),
        Binding("e", "edit", "Edit", tooltip="Edit a live setting"),
        Binding("f", "fork", "Fork", tooltip="Fork from a checkpoint"),
        Binding("P", "priority", "Priority", tooltip="Change the priority"),
    ]

    def targets(self) -> Sequence[Run]:
        """Return the runs that an action applies to."""
        raise NotImplementedError

    def step_in_view(self) -> int | None:
        """Return the step that a fork should start at or before, or None for the newest checkpoint."""
        return None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action not in _ACTIONS:
            return super().check_action(action, parameters)
        count = len(self.targets())
        return not self.client.read_only and {"submit": True, "fork": count == 1}.get(action, count > 0)

    def _notify_plain(self, text: str, *, failed: bool = False) -> None:
        self.app.notify(plain(text), severity="error" if failed else "information", markup=False)

    def action_steer(self, action: Literal["pause", "resume", "cancel"], runs: Sequence[Run] = ()) -> None:
        async def steer(runs: Sequence[Run]) -> None:
            done = []
            for run in runs:
                try:
                    done.append(await self.client.ask(protocol.Steer(run.id, action)))
                except RlctlError as error:
                    self._notify_plain(str(error), failed=True)
            if done:
                self._notify_plain(f"{_names(done)}: {_DONE[action]}")

        self.app.run_worker(steer(runs or self.targets()), name="action")

    def action_cancel(self) -> None:
        runs = self.targets()
        detail = "\n".join(f"{visuals.title(run)}, {run.state} at step {run.step}" for run in runs[:8])
        detail += "\n…" if len(runs) > 8 else ""
        detail += "\n\nSteps since the last checkpoint are lost. The history stays."

        def answered(yes: bool | None) -> None:
            if yes:
                self.action_steer("cancel", runs)

        self.app.push_screen(Confirm(f"Cancel {_names(runs)}?", detail), answered)

    async def _change(self, runs: Sequence[Run], overrides: list[str]) -> str:
        if not overrides:
            raise BadInput("edit", "there is nothing to set", "For example: train.lr=1e-5")
        for count, run in enumerate(runs):
            try:
                await self.client.ask(protocol.EditRun(run.id, overrides))
            except RlctlError as error:
                if not count:
                    raise
                cause = f"{error}\n{_names(runs[:count])} accepted the edit."
                raise RlctlError(visuals.title(run), cause) from None
        return f"{_names(runs)}: {' '.join(overrides)}"

    def action_priority(self) -> None:
        runs = self.targets()

        async def change(priority: str) -> str:
            return await self._change(runs, [f"priority={priority}"])

        detail = f"It is {runs[0].priority} now. Higher runs start first, and preempt lower runs."
        fields = {"Priority, from -1000 to 1000": ()}
        self.app.push_screen(Form(f"Priority of {_names(runs)}", detail, fields, change))

    def action_edit(self) -> None:
        runs = self.targets()

        async def describe() -> Text:
            return _live_values(await self.client.ask(protocol.GetRun(runs[0].id)))

        async def change(overrides: str) -> str:
            return await self._change(runs, _split(overrides))

        fields = {"KEY=VALUE, from the next step on": [f"{key}=" for key in _live_keys()]}
        self.app.push_screen(Form(f"Edit {_names(runs)}", describe, fields, change))

    def action_fork(self) -> None:
        run = self.targets()[0]
        cursor = self.step_in_view()
        start: int | None = None

        async def choose_checkpoint() -> Text:
            nonlocal start
            steps = (await self.client.ask(protocol.GetRun(run.id))).checkpoints
            listed = f"Steps with a checkpoint: {', '.join(map(str, steps[-20:])) or 'none'}."
            eligible = [step for step in steps if cursor is None or step <= cursor]
            if not eligible:
                by = "" if cursor is None else f" by step {cursor}"
                raise BadInput("fork", f"there is no checkpoint{by}", listed)
            if start is None:
                start = eligible[-1]
            rest = f", with that step's weights, optimizer and data.\n{listed}"
            return Text.assemble("It starts ", (f"at step {start}", "bold"), rest)

        async def fork(overrides: str) -> str:
            if start is None:
                await choose_checkpoint()
            options = (f"--set={word}" for word in _split(overrides))
            return "Queued " + await self.client.run_cli("fork", f"{run.id}@{start}", *options)

        fields = {_OVERRIDES: [f"{key}=" for key in _live_keys()]}
        self.app.push_screen(Form(f"Fork {visuals.title(run)}", choose_checkpoint, fields, fork))

    def action_submit(self) -> None:
        async def submit(recipe: str, overrides: str) -> str:
            options = (f"--set={word}" for word in _split(overrides))
            file = os.path.expanduser(recipe.strip())  # noqa: PTH111 (it never raises)
            return "Queued " + await self.client.run_cli("submit", *options, "--", file)

        recipes = sorted(path.name for path in Path().glob("*.toml"))
        recipes += sorted(path.stem for path in SHIPPED.glob("*.toml"))
        fields = {"Recipe: a TOML file, or quickstart": recipes, _OVERRIDES: []}
        self.app.push_screen(Form("Submit a recipe", "It is checked before it is queued.", fields, submit))
