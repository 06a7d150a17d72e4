"""The driver's side of live edits: applying them at a step boundary, and replaying them after a crash."""

from typing import Any

import msgspec

from rlctl.config.recipe import Recipe
from rlctl.engine.driver.recorder import Recorder
from rlctl.run import edits
from rlctl.run.events import Edit
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan


class LiveEdits:
    def __init__(self, folder: RunFolder, plan: Plan, recorder: Recorder) -> None:
        self._folder = folder
        self._plan = plan
        self._recorder = recorder
        self.applied = edits.AppliedEdits.read(folder.applied_edits)

    def requested(self) -> edits.RequestedEdits:
        return edits.RequestedEdits.read(self._folder.requested_edits)

    def _in_force(self, step: int) -> list[Edit]:
        """A new layout holds from the attempt's start, which is before its first step."""
        return [edit for edit in self.applied.edits if edit.step <= step or edit.changes_layout]

    def values(self, step: int) -> dict[str, Any]:
        """Return the edited keys and their values, as of a step."""
        return edits.edited_values(self._in_force(step))

    def recipe(self, step: int) -> Recipe:
        return edits.recipe_with(self._plan, self._in_force(step))

    def record_layout(self, step: int) -> None:
        """Record that the plan's newest layout holds from `step`, the first step of this attempt.

        An earlier change moves back to this step if its own checkpoint was lost. An OOM edit that was made
        under an earlier layout, for a step that will now be repeated, is dropped.
        """
        applied = [*self.applied.edits, *self.applied.pending_layouts(self._plan)]
        if len(applied) > len(self.applied.edits):
            self._folder.memory_settings.unlink(missing_ok=True)  # they are chosen again
        recorded: list[Edit] = []
        for edit in applied:
            if edit.changes_layout:
                edit = msgspec.structs.replace(edit, step=min(edit.step or step, step))
                recorded = [
                    old for old in recorded if old.number or old.changes_layout or old.step < edit.step
                ]
            recorded.append(edit)
        if recorded != self.applied.edits:
            self.applied.edits = recorded
            self.applied.write(self._folder.applied_edits)

    def apply_due(self, step: int) -> Recipe:
        """Apply the edits that are due at the next step, journal them, and return that step's recipe."""
        if due := [edit for edit in self.applied.pending(self.requested()) if edit.step <= step]:
            self.add(*(msgspec.structs.replace(edit, step=step) for edit in due))
        for edit in self.applied.edits:
            if edit.step == step:
                self._recorder.write(edit)
                self._recorder.log(f"step {step}: {edit.describe()}")
        return self.recipe(step)

    def add(self, *applied: Edit) -> None:
        self.applied.edits += applied
        self.applied.write(self._folder.applied_edits)

    def protect_checkpoints(self, guard: str, steps: list[int]) -> None:
        """Protect the checkpoints from before a guard first fired against pruning."""
        steps = [step for step in steps if step > 0]  # the starting model can always be loaded again
        if steps and guard not in self.applied.held:
            self.applied.held[guard] = steps
            self.applied.write(self._folder.applied_edits)
            self._recorder.log(f"guard {guard}: the checkpoints of steps {steps} will not be pruned")
