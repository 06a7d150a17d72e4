"""Judging each step's metrics: what deserves a warning, and what ends the run."""

from collections.abc import Mapping

from rlctl.errors import RlctlError
from rlctl.recipe import Recipe

_PATIENCE = 3  # steps in a row


class Health:
    def __init__(self, recipe: Recipe, steps: int) -> None:
        self._recipe, self._steps = recipe, steps
        self._not_finite = self._idle = 0

    def judge(self, step: int, metrics: Mapping[str, float]) -> str:
        """Returns a warning or nothing, or raises."""
        if self._recipe.rollout.true_on_policy is True and metrics.get("logprob_gap/max", 0) != 0:
            raise RlctlError(
                "rollout.true_on_policy",
                f"at step {step} the trainer differed from the sampler by {metrics['logprob_gap/max']}",
                'Set it to "auto" to train with the gap.',
            )
        if metrics["trained_tokens"]:
            self._idle, self._not_finite = 0, self._not_finite + 1 if metrics["skipped_updates"] else 0
        else:
            self._idle += 1
        if self._not_finite == _PATIENCE:
            raise RlctlError(
                f"step {step}",
                f"training has diverged: the gradient was not finite in {_PATIENCE} steps in a row",
                "Submit again with a lower train.lr.",
            )
        if metrics["skipped_updates"]:
            return "a gradient was not finite, so its update was left out"
        if self._idle == step == min(_PATIENCE, self._steps):
            return "nothing has been trained on so far, since no reply scored better or worse than the others"
        return ""
