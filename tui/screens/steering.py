"""The actions on runs, for every screen that has a run under its cursor."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal

from rich.text import Text
from textual.binding import Binding, BindingType

from rlctl.errors import BadInput, RlctlError
from rlctl.rpc import protocol
from rlctl.rpc.reports import Run
from rlctl.system.paths import SHIPPED
from rlctl.text.display import one_line, plain
from rlctl.tui import look
from rlctl.tui.dialogs import Confirm, Form
from rlctl.tui.panes.recipe import flat
from rlctl.tui.screens.live import LiveScreen

_ACTIONS = ("submit", "steer", "cancel", "priority", "edit", "fork")
_OVERRIDES = "Changes, as in train.lr=1e-5 seed=2"
_DONE = {"pause": "pausing", "resume": "resumed", "cancel": "cancelled"}


def _words(text: str) -> list[str]:
    """As a shell splits them."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadInput("changes", str(error).lower(), "Close the quotes.") from None


def _names(runs: Sequence[Run]) -> str:
    return look.title(runs[0]) if len(runs) == 1 else f"{len(runs)} runs"


def _live_keys() -> tuple[str, ...]:
    """The recipe's schema is imported on demand, because it would delay the first screen."""
    from rlctl.config.recipe import LIVE_KEYS

    return LIVE_KEYS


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
        raise NotImplementedError

    def step_in_view(self) -> int | None:
        return None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action not in _ACTIONS:
            return super().check_action(action, parameters)
        count = len(self.targets())
        return not self.link.read_only and {"submit": True, "fork": count == 1}.get(action, count > 0)

    def _tell(self, text: str, *, failed: bool = False) -> None:
        self.app.notify(plain(text), severity="error" if failed else "information", markup=False)

    def action_steer(self, action: Literal["pause", "resume", "cancel"], runs: Sequence[Run] = ()) -> None:
        async def steer(runs: Sequence[Run]) -> None:
            done = []
            for run in runs:
                try:
                    done.append(await self.link.ask(protocol.Steer(run.id, action)))
                except RlctlError as error:
                    self._tell(str(error), failed=True)
            if done:
                self._tell(f"{_names(done)}: {_DONE[action]}")

        self.app.run_worker(steer(runs or self.targets()), name="action")

    def action_cancel(self) -> None:
        runs = self.targets()
        detail = "\n".join(f"{look.title(run)}, {run.state} at step {run.step}" for run in runs[:8])
        detail += "\n…" * (len(runs) > 8) + "\n\nSteps since the last checkpoint are lost. The history stays."

        def answered(yes: bool | None) -> None:
            if yes:
                self.action_steer("cancel", runs)

        self.app.push_screen(Confirm(f"Cancel {_names(runs)}?", detail), answered)

    async def _change(self, runs: Sequence[Run], overrides: list[str]) -> str:
        if not overrides:
            raise BadInput("edit", "there is nothing to set", "For example: train.lr=1e-5")
        for count, run in enumerate(runs):
            try:
                await self.link.ask(protocol.Change(run.id, overrides))
            except RlctlError as error:
                if not count:
                    raise
                raise RlctlError(
                    look.title(run), f"{error}\n{_names(runs[:count])} took the change."
                ) from None
        return f"{_names(runs)}: {' '.join(overrides)}"

    def action_priority(self) -> None:
        runs = self.targets()
        detail = f"It is {runs[0].priority} now. Higher ones start first, and preempt lower ones."
        fields = {"Priority, from -1000 to 1000": ()}
        form = Form(
            f"Priority of {_names(runs)}", detail, fields, lambda to: self._change(runs, [f"priority={to}"])
        )
        self.app.push_screen(form)

    def action_edit(self) -> None:
        runs = self.targets()

        async def values() -> Text:
            run = await self.link.ask(protocol.GetRun(runs[0].id))
            recipe = run.recipe
            own = [f"algorithm.{key}" for key in recipe.get("algorithm", ())]
            now = flat(recipe)
            keys = [key for key in _live_keys() if key in own or not key.startswith("algorithm.")]
            width = max(map(len, keys)) + 1
            cells = [
                Text.assemble(
                    key.ljust(width), (one_line(now.get(key, "-"), 34 - width).ljust(35 - width), "cyan")
                )
                for key in keys
            ]
            rows = (len(cells) + 1) // 2
            lines = [Text.assemble(*cells[row::rows]) for row in range(rows)]
            if run.pending_edits:
                pending = "; ".join(edit.describe() for edit in run.pending_edits)
                lines.append(Text(one_line(f"Pending: {pending}", 70), "magenta"))
            return Text("\n").join(lines)

        fields = {"KEY=VALUE, from the next step on": [f"{key}=" for key in _live_keys()]}
        self.app.push_screen(
            Form(f"Edit {_names(runs)}", values, fields, lambda to: self._change(runs, _words(to)))
        )

    def action_fork(self) -> None:
        run, cursor, offered = self.targets()[0], self.step_in_view(), list[int]()

        async def offer() -> Text:
            kept = (await self.link.ask(protocol.GetRun(run.id))).checkpoints
            listed = f"Steps with a checkpoint: {', '.join(map(str, kept[-20:])) or 'none'}."
            if not (before := [step for step in kept if cursor is None or step <= cursor]):
                by = "" if cursor is None else f" by step {cursor}"
                raise BadInput("fork", f"there is no checkpoint{by}", listed)
            offered.append(before[-1])
            rest = f", with that step's weights, optimizer and data.\n{listed}"
            return Text.assemble("It starts ", (f"at step {before[-1]}", "bold"), rest)

        async def fork(changes: str) -> str:
            if not offered:
                await offer()
            options = (f"--set={word}" for word in _words(changes))
            return "Queued " + await self.link.command("fork", f"{run.id}@{offered[0]}", *options)

        fields = {_OVERRIDES: [f"{key}=" for key in _live_keys()]}
        self.app.push_screen(Form(f"Fork {look.title(run)}", offer, fields, fork))

    def action_submit(self) -> None:
        async def submit(recipe: str, changes: str) -> str:
            options = (f"--set={word}" for word in _words(changes))
            file = os.path.expanduser(recipe.strip())  # noqa: PTH111 (it never raises)
            return "Queued " + await self.link.command("submit", *options, "--", file)

        recipes = [
            *sorted(path.name for path in Path().glob("*.toml")),
            *sorted(path.stem for path in SHIPPED.glob("*.toml")),
        ]
        fields = {"Recipe: a TOML file, or quickstart": recipes, _OVERRIDES: []}
        self.app.push_screen(Form("Submit a recipe", "It is checked before it is queued.", fields, submit))
