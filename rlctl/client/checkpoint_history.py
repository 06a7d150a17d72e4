"""Which checkpoint `RUN`, `RUN@STEP`, `RUN@best` and a resume mean.

A run's folder shows only the checkpoints that are left. The database also knows those that were pruned or
deleted, so that an older or a worse checkpoint never takes the place of one that is gone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.rpc.reports import Records, Run, Step
from rlctl.run.checkpoints import CheckpointFolder, is_step, read_manifest
from rlctl.run.events import Checkpoints
from rlctl.text.display import number

# As in a checkpoint's manifest, a step's score is the first of these metrics that it has, times the sign.
_SCORE_SIGNS = {"eval/reward": 1, "eval/divergence": -1, "eval/loss": -1}


@dataclass(frozen=True)
class CheckpointHistory:
    run: Run
    saved: set[int]
    """The steps that have had a checkpoint, up to the run's current step."""
    evaluations: dict[int, tuple[str, float]]
    """By step, the name and the value of the metric that ranks it."""

    @classmethod
    def read(
        cls,
        run: Run,
        events: Callable[[protocol.GetEvents], Records],
        metrics: Callable[[protocol.GetMetrics], list[Step]],
    ) -> "CheckpointHistory":
        """The two functions answer requests: a client's `ask`, or the daemon's own queries."""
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

    def choose(self, kept: CheckpointFolder, place: str, which: str) -> int:
        """`which` is a step, `best`, or empty for the newest. Step 0 is the starting model, so it is returned
        with or without a checkpoint."""
        if is_step(which) and int(which) == 0:
            return 0
        if which == "best":
            return self._best(kept, place)
        if not which:
            return self._newest(kept, place)
        if not is_step(which) or int(which) not in kept.steps():
            raise BadInput(place, f"there is no checkpoint of step {which}", _listed(kept))
        return int(which)

    def choose_stored(self, kept: CheckpointFolder, place: str, which: str) -> int:
        """Like `choose`, for a caller that needs the checkpoint's files."""
        step = self.choose(kept, place, which)
        if step == 0 and not kept.path(0).exists():
            meaning = "the best step is" if which == "best" else "this is"
            raise BadInput(
                place,
                f"{meaning} step 0, the untrained starting model, of which the run has no checkpoint",
                f"Use that model itself, which `rlctl export {self.run.id}@0` writes. {_listed(kept)}",
            )
        return step

    def _newest(self, kept: CheckpointFolder, place: str) -> int:
        newest = max(kept.steps(), default=0)
        expected = max(self.saved, default=0)
        if newest and self.run.state == "succeeded":
            expected = self.run.step
        if newest < expected:
            fix = f"Name an older step, as in {self.run.id}@{newest}. {_listed(kept)}"
            raise BadInput(place, f"the checkpoint of step {expected}, the newest, is gone", fix)
        if newest == 0:
            fix = "Wait for one, or get one with `rlctl pause`." if self.run.active else _listed(kept)
            raise BadInput(place, "the run has no checkpoint of a trained step", fix)
        return newest

    def _best(self, kept: CheckpointFolder, place: str) -> int:
        recorded = {step: _SCORE_SIGNS[name] * value for step, (name, value) in self.evaluations.items()}
        left = {manifest.step: manifest.score for manifest in kept.manifests() if manifest.score is not None}
        scores = {step: recorded[step] for step in recorded if step == 0 or step in self.saved} | left
        if max(recorded | left, default=0) == 0:
            raise BadInput(place, "no trained step was evaluated", _listed(kept))
        # Of equal scores, a checkpoint that is left wins, and then the later step.
        best = max(scores, key=lambda step: (scores[step], step in left, step), default=0)
        if best == 0:  # The starting model must also beat the steps that were never saved.
            scores = recorded | left
            best = max(scores, key=lambda step: (scores[step], step == 0))
        if best != 0 and not kept.path(best).exists():
            cause = f"step {best} is the best, with {self.describe_score(best)}, and has no checkpoint"
            raise BadInput(place, cause, f"Name a step. {_listed(kept)}")
        return best

    def describe_score(self, step: int) -> str:
        name, value = self.evaluations[step]
        return f"{name} {number(value)}"

    def resume_step(self, kept: CheckpointFolder) -> int:
        """The step from which a resume goes on. Refuses a resume that would discard what the run had saved.

        A run that failed, or that was paused before it could save, does its unsaved steps again.
        """
        run, whole = self.run, [step for step in kept.steps() if _has_its_files(kept, step)]
        manifests = {manifest.step: manifest for manifest in kept.manifests() if manifest.step in whole}
        resumable = max((step for step in manifests if manifests[step].resumable), default=0)
        newest = run.step if run.state == "succeeded" else max([0, *self.saved, *whole])
        if run.step == 0 or 0 < newest == resumable:
            return resumable
        if newest and newest not in whole:
            cause = f"its checkpoint of step {newest} was pruned or deleted"
        elif run.state == "failed" or (run.state, newest) == ("paused", 0):
            return resumable
        elif newest:
            cause = f"its checkpoint of step {newest} has weights only"
        else:
            cause = f"it has no checkpoint of its {run.step} steps"
        start = f"go on from step {resumable}" if resumable else "start over"
        fix = f"To {start} in a new run, use `rlctl fork {run.id}@{resumable}`."
        if max(whole, default=0) > resumable:
            fix += f' To start from its newest weights, set model.path = "run:{run.id}@{max(whole)}".'
        raise BadInput(run.id, f"{cause}, so it would start again from step {resumable + 1}", fix)


def _has_its_files(kept: CheckpointFolder, step: int) -> bool:
    """Their contents are not read here: the driver verifies every byte."""
    manifest = read_manifest(kept.path(step))
    return manifest is not None and all((kept.path(step) / name).exists() for name in manifest.files)


def _listed(kept: CheckpointFolder) -> str:
    return f"Steps with a checkpoint: {', '.join(map(str, kept.steps())) or 'none'}."
