"""Stores the live edits of a run, in two files that have one writer each.

The daemon writes the requested edits. The driver writes the applied edits, each with its step, before it runs
that step. A later attempt therefore replays each edit at the same step.

A change of layout is requested in the plan instead, and is then among the applied edits too.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from rlctl.config.layout_keys import with_layout
from rlctl.errors import too_new
from rlctl.run.events import Edit
from rlctl.run.folder import RunFolder
from rlctl.run.plan import LayoutChange, Plan
from rlctl.system.files import write_atomically

if TYPE_CHECKING:
    from rlctl.config.recipe import Recipe
    from rlctl.config.schema.checkpoint import Checkpoint

FORMAT = 1


class _JsonFile(msgspec.Struct, kw_only=True):
    format: int = FORMAT

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = msgspec.json.decode(path.read_bytes())
        except FileNotFoundError:
            return cls()
        if fields.get("format") != FORMAT:
            raise too_new(path)
        return msgspec.convert(fields, cls)

    def write(self, path: Path) -> None:
        write_atomically(path, msgspec.json.format(msgspec.json.encode(self)))


class RequestedEdits(_JsonFile):
    edits: list[Edit] = []
    """An edit's `step` is the earliest step at which it may be applied."""
    pinned: list[int] = []
    needed: dict[str, str] = {}
    """For each queued run that will start from this run's weights: a step, `best`, or "" for the newest."""

    @property
    def spared(self) -> set[int]:
        return {*self.pinned, *(int(which) for which in self.needed.values() if which.isdecimal())}

    def retention_rules(self, rules: "Checkpoint") -> "Checkpoint":
        """Return retention rules that also keep the newest or the best checkpoint, if a child needs it."""
        keep = max(rules.keep, 1 if "" in self.needed.values() else 0)
        keep_best = max(rules.keep_best, 1 if "best" in self.needed.values() else 0)
        return rules.model_copy(update={"keep": keep, "keep_best": keep_best})


class AppliedEdits(_JsonFile):
    edits: list[Edit] = []
    """The edits in the order in which they were applied. A later edit overrides an earlier edit."""
    held: dict[str, list[int]] = {}
    """For each guard that has fired, the checkpoints that existed when it first fired."""

    @property
    def held_steps(self) -> set[int]:
        return {step for steps in self.held.values() for step in steps}

    def pending(self, requested: RequestedEdits) -> list[Edit]:
        numbers = {edit.number for edit in self.edits}
        pending = [edit for edit in requested.edits if edit.number not in numbers]
        return sorted(pending, key=lambda edit: edit.step)

    def pending_layouts(self, plan: Plan) -> list[Edit]:
        """Return the changes of layout with which no attempt has started yet."""
        return [Edit(0, change.values, change.by) for change in _later_layout_changes(plan, self.edits)]

    def until(self, step: int) -> list[Edit]:
        return [edit for edit in self.edits if edit.step <= step]


def read_edits(folder: RunFolder) -> tuple[RequestedEdits, AppliedEdits]:
    return RequestedEdits.read(folder.requested_edits), AppliedEdits.read(folder.applied_edits)


def _later_layout_changes(plan: Plan, applied: Sequence[Edit]) -> list[LayoutChange]:
    return plan.layout_changes[len([edit for edit in applied if edit.changes_layout]) :]


def edited_values(edits: Iterable[Edit]) -> dict[str, Any]:
    """Return the values that these edits leave in force, apart from the layout, which is in the plan.

    A change of layout ends the edits that followed an OOM, since the devices' memory is used differently.
    """
    in_force: list[Edit] = []
    for edit in edits:
        if edit.changes_layout:
            in_force = [earlier for earlier in in_force if earlier.number]
        else:
            in_force.append(edit)
    return {key: value for edit in in_force for key, value in edit.values.items()}


def recipe_table_with(plan: Plan, edits: Iterable[Edit]) -> dict[str, Any]:
    """Return the plan's recipe table, in its newest layout, with these edits and with its length in steps."""
    from rlctl.config.algorithms.registry import ALGORITHM_TYPES  # pydantic is slow to load

    table = {
        name: dict(value) if isinstance(value, dict) else value for name, value in plan.recipe_table.items()
    }
    if not ALGORITHM_TYPES[table["algorithm"]["type"]].sets_own_length:
        table["train"] |= {"steps": plan.steps or None, "epochs": None}
    for key, value in edited_values(edits).items():
        name, _, inner = key.partition(".")
        table[name][inner] = value
    return table


def past_layout(plan: Plan, applied: Sequence[Edit]) -> dict[str, Any]:
    """Return the earlier values of the layout keys that have changed since these edits were applied."""
    layout: dict[str, Any] = {}
    for change in reversed(_later_layout_changes(plan, applied)):
        layout |= change.previous
    return layout


def past_recipe_table(plan: Plan, applied: Sequence[Edit]) -> dict[str, Any]:
    """Return the recipe table, with its layout, as it was when only these edits had been applied."""
    return with_layout(recipe_table_with(plan, applied), past_layout(plan, applied))


def recipe_with(plan: Plan, edits: Iterable[Edit]) -> "Recipe":
    """Return the edited recipe. Edits were checked when requested, so no rule here can end a run."""
    from rlctl.config.recipe import Recipe

    return Recipe.model_validate(recipe_table_with(plan, edits))
