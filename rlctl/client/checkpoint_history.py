"""Resolves which checkpoint `RUN`, `RUN@STEP`, `RUN@best` and a resume mean.

A run's folder shows only the checkpoints that still exist. The database also knows those that were pruned or
deleted, so that an older or a worse checkpoint never silently replaces a missing checkpoint.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.rpc.reports import EventPage, Run, Step
from rlctl.run.checkpoints import CheckpointFolder, is_step, read_manifest
from rlctl.run.events import Checkpoints
from rlctl.text.display import number

# As in a checkpoint's manifest, a step's score is the first of these metrics that it has, times the sign.
_SCORE_SIGNS = {"eval/score": 1, "eval/reward": 1, "eval/divergence": -1, "eval/loss": -1}


@dataclass(frozen=True)
class CheckpointHistory:
    run: Run
    saved: set[int]
    """The steps that have had a checkpoint, up to the run's current step."""
    evaluations: dict[int, tuple[str, float]]
    """For each evaluated step, the name and the value of the metric that ranks it."""

    @classmethod
    def read(
        cls,
        run: Run,
        events: Callable[[protocol.GetEvents], EventPage],
        metrics: Callable[[protocol.GetMetrics], list[Step]],
    ) -> "CheckpointHistory":
        """Read the history through two functions that answer requests: `Client.ask`, or the daemon's
        queries."""
        saved: set[int] = set()
        request = protocol.GetEvents(run=run.id, kinds=["checkpoints"], limit=10_000, last=True)
        for record in events(request).records:
            if isinstance(record.event, Checkpoints):
                saved.update(step for step in record.event.steps if step <= run.step)
        evaluations = {}
        for row in metrics(protocol.GetMetrics(run.id, list(_SCORE_SIGNS))):
            name = next(name for name in _SCORE_SIGNS if name in row)
            if math.isfinite(row[name]):
                evaluations[int(row["step"])] = (name, row[name])
        return cls(run, saved, evaluations)

    def choose(self, stored: CheckpointFolder, place: str, which: str) -> int:
        """Resolve `which`: a step, `best`, or "" for the newest. Step 0 is the starting model, so it is
        returned with or without a checkpoint."""
        if is_step(which) and int(which) == 0:
            return 0
        if which == "best":
            return self._best(stored, place)
        if not which:
            return self._newest(stored, place)
        if not is_step(which) or int(which) not in stored.steps():
            raise BadInput(place, f"there is no checkpoint of step {which}", _list_steps(stored))
        return int(which)

    def choose_stored(self, stored: CheckpointFolder, place: str, which: str) -> int:
        """Like `choose`, for a caller that needs the checkpoint's files."""
        step = self.choose(stored, place, which)
        if step == 0 and not stored.path(0).exists():
            meaning = "the best step is" if which == "best" else "this is"
            raise BadInput(
                place,
                f"{meaning} step 0, the untrained starting model, of which the run has no checkpoint",
                f"Use that model itself, which `rlctl export {self.run.id}@0` writes. {_list_steps(stored)}",
            )
        return step

    def _newest(self, stored: CheckpointFolder, place: str) -> int:
        newest = max(stored.steps(), default=0)
        expected = max(self.saved, default=0)
        if newest and self.run.state == "succeeded":
            expected = self.run.step
        if newest < expected:
            fix = f"Name an older step, as in {self.run.id}@{newest}. {_list_steps(stored)}"
            raise BadInput(place, f"the checkpoint of step {expected}, the newest, is gone", fix)
        if newest == 0:
            fix = "Wait for a checkpoint, or use `rlctl pause`." if self.run.active else _list_steps(stored)
            raise BadInput(place, "the run has no checkpoint of a trained step", fix)
        return newest

    def _best(self, stored: CheckpointFolder, place: str) -> int:
        recorded = {step: _SCORE_SIGNS[name] * value for step, (name, value) in self.evaluations.items()}
        manifests = stored.manifests()
        on_disk = {manifest.step: manifest.score for manifest in manifests if manifest.score is not None}
        scores = {step: recorded[step] for step in recorded if step == 0 or step in self.saved} | on_disk
        if max(recorded | on_disk, default=0) == 0:
            raise BadInput(place, "no trained step was evaluated", _list_steps(stored))
        # Of equal scores, a checkpoint that still exists wins, and then the later step.
        best = max(scores, key=lambda step: (scores[step], step in on_disk, step), default=0)
        if best == 0:  # The starting model must also beat the steps that were never saved.
            scores = recorded | on_disk
            best = max(scores, key=lambda step: (scores[step], step == 0))
        if best != 0 and not stored.path(best).exists():
            cause = f"step {best} is the best, with {self.describe_score(best)}, and has no checkpoint"
            raise BadInput(place, cause, f"Name a step. {_list_steps(stored)}")
        return best

    def describe_score(self, step: int) -> str:
        name, value = self.evaluations[step]
        return f"{name} {number(value)}"

    def resume_step(self, stored: CheckpointFolder) -> int:
        """Return the step from which the run would resume. Refuse if that would discard what it had saved.

        A run that failed, or that was paused before it could save, repeats its unsaved steps.
        """
        run = self.run
        intact = [step for step in stored.steps() if _has_its_files(stored, step)]
        with_optimizer = {manifest.step for manifest in stored.manifests() if manifest.resumable}
        resumable = max(with_optimizer.intersection(intact), default=0)
        newest = run.step if run.state == "succeeded" else max([0, *self.saved, *intact])
        if run.step == 0 or 0 < newest == resumable:
            return resumable
        if newest and newest not in intact:
            cause = f"its checkpoint of step {newest} was pruned or deleted"
        elif run.state == "failed" or (run.state == "paused" and newest == 0):
            return resumable
        elif newest:
            cause = f"its checkpoint of step {newest} has weights only"
        else:
            cause = f"it has no checkpoint of its {run.step} steps"
        start = f"continue from step {resumable}" if resumable else "start over"
        fix = f"To {start} in a new run, use `rlctl fork {run.id}@{resumable}`."
        if max(intact, default=0) > resumable:
            fix += f' To start from its newest weights, set model.path = "run:{run.id}@{max(intact)}".'
        raise BadInput(run.id, f"{cause}, so it would start again from step {resumable + 1}", fix)


def _has_its_files(stored: CheckpointFolder, step: int) -> bool:
    """Check only that the files exist. The driver verifies their contents."""
    manifest = read_manifest(stored.path(step))
    return manifest is not None and all((stored.path(step) / name).exists() for name in manifest.files)


def _list_steps(stored: CheckpointFolder) -> str:
    return f"Steps with a checkpoint: {', '.join(map(str, stored.steps())) or 'none'}."
