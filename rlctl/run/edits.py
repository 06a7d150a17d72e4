"""Changes to a run after it was submitted.

Each file has one writer. The daemon writes what was asked for to the orders. The driver writes the step at
which it took each edit to the ledger, before it runs that step, so a later attempt replays it there.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from rlctl.errors import too_new
from rlctl.run.events import Edit
from rlctl.run.plan import Plan
from rlctl.system.files import write_atomically

if TYPE_CHECKING:
    from rlctl.config.recipe import Recipe
    from rlctl.config.schema.checkpoint import Checkpoint

FORMAT = 1


class _File(msgspec.Struct, kw_only=True):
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


class RequestedEdits(_File):
    edits: list[Edit] = []
    """Each has the earliest step at which it may be taken."""
    pinned: list[int] = []
    needed: dict[str, str] = {}
    """For each queued run that will start from this one's weights, which: a step, `best`, or empty."""

    @property
    def spared(self) -> set[int]:
        return {*self.pinned, *(int(which) for which in self.needed.values() if which.isdecimal())}

    def widen(self, rules: "Checkpoint") -> "Checkpoint":
        """Rules that also keep the newest or the best, if a queued run needs it."""
        needed = self.needed.values()
        least = {"keep": int("" in needed), "keep_best": int("best" in needed)}
        return rules.model_copy(update={key: max(getattr(rules, key), count) for key, count in least.items()})


class AppliedEdits(_File):
    edits: list[Edit] = []
    """In the order in which they were taken. Of two that are in force, the later one wins."""
    held: dict[str, list[int]] = {}
    """For each guard that has fired, the checkpoints that there were when it first did."""

    @property
    def held_steps(self) -> set[int]:
        return {step for steps in self.held.values() for step in steps}

    def pending(self, orders: RequestedEdits) -> list[Edit]:
        taken = {edit.number for edit in self.edits}
        return sorted((edit for edit in orders.edits if edit.number not in taken), key=lambda edit: edit.step)

    def until(self, step: int) -> list[Edit]:
        return [edit for edit in self.edits if edit.step <= step]


def applied(plan: Plan, edits: Iterable[Edit]) -> dict[str, Any]:
    """The plan's recipe with these edits, and with its length in steps."""
    table = {
        name: dict(value) if isinstance(value, dict) else value for name, value in plan.recipe_table.items()
    }
    if not plan.recipe.algorithm.sets_own_length:
        table["train"] |= {"steps": plan.steps or None, "epochs": None}
    for edit in edits:
        for key, value in edit.values.items():
            name, _, inner = key.partition(".")
            table[name][inner] = value
    return table


def recipe_with(plan: Plan, edits: Iterable[Edit]) -> "Recipe":
    """Edits were checked when they were made, and one that is in force must never end a run."""
    from rlctl.config.recipe import Recipe

    return Recipe.model_validate(applied(plan, edits))
