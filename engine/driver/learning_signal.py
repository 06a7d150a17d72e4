"""Tracks whether a run has ever had anything to learn from. A run without a signal must not succeed."""

import json
import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

from rlctl.config.algorithms.grpo import GrpoSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.rollouts import flatten
from rlctl.engine.algorithms.step import Step, StepOutput
from rlctl.errors import RlctlError
from rlctl.run.events import TRUNCATED_FINISHES
from rlctl.text.display import number

PATIENCE_STEPS = 20


@dataclass
class LearningSignal:
    """This state is saved in checkpoints. It does not observe the steps of the SFT warm-up."""

    seen: bool = False
    idle_steps: int = 0
    """Steps without a signal, while there has never been one."""
    skipped_steps: int = 0
    """The idle steps that had a signal, but no finite gradient."""
    samples: int = 0
    truncated: int = 0
    lowest_reward: float | None = None
    highest_reward: float | None = None
    reward_digest: int | None = None
    """A hash of the reward settings under which this was observed. A checkpoint of 0.1.0 has none."""

    def carried_to(self, recipe: Recipe) -> "LearningSignal":
        """Start afresh in a fork with other rewards, about which its parent's signal says nothing."""
        rewards = [reward.model_dump(mode="json", exclude_defaults=True) for reward in recipe.reward]
        settings = [rewards, recipe.rollout.max_response_tokens]
        digest = zlib.crc32(json.dumps(settings, sort_keys=True).encode())
        signal = self if self.reward_digest in (None, digest) else LearningSignal()
        return replace(signal, reward_digest=digest)

    def observe(self, algorithm: Algorithm[Any], step: Step[Any], output: StepOutput) -> None:
        if self.seen:
            return
        rollouts = flatten(output.groups)
        self.samples += len(rollouts)
        self.truncated += sum(rollout.trajectory.finish in TRUNCATED_FINISHES for rollout in rollouts)
        rewards = [self.lowest_reward, self.highest_reward, *(rollout.score.reward for rollout in rollouts)]
        known = [reward for reward in rewards if reward is not None]
        self.lowest_reward, self.highest_reward = min(known, default=None), max(known, default=None)

        has_signal = algorithm.has_learning_signal(step, output, rewards_differ=self._rewards_differ)
        self.seen = has_signal and _was_applied(step.recipe, output)
        if not self.seen:
            self.idle_steps += 1
            if has_signal:
                self.skipped_steps += 1

    @property
    def _rewards_differ(self) -> bool:
        return self.lowest_reward != self.highest_reward

    @property
    def is_missing(self) -> bool:
        return self.idle_steps > 0 and not self.seen

    @property
    def is_overdue(self) -> bool:
        """True after every `PATIENCE_STEPS` idle steps, so that a run with a sparse reward can be resumed."""
        return self.is_missing and self.idle_steps % PATIENCE_STEPS == 0

    def failure(self, algorithm: Algorithm[Any], step: Step[Any]) -> RlctlError:
        place = f"step {step.number}"
        span = f"in {self.idle_steps} steps" if self.idle_steps > 1 else "in 1 step"
        if self.skipped_steps:
            cause = f"nothing was learned: no update {span} had a finite gradient"
            return RlctlError(place, cause, "Check the model's weights and the rewards for NaN and overflow.")
        reason, fix = self._diagnosis(step.recipe)
        cause = f"nothing was learned: no sample {span} had {algorithm.signal_description}. {reason}"
        return RlctlError(place, cause, fix)

    def _diagnosis(self, recipe: Recipe) -> tuple[str, str]:
        reason = "The completions of each prompt all got the same reward"
        if self.lowest_reward is None and recipe.reward:
            reason = "Every reward returned None for every completion"
        elif not self._rewards_differ:
            reason = f"Every completion got the reward {number(self.lowest_reward)}"
        elif isinstance(recipe.algorithm, GrpoSettings) and recipe.algorithm.mask_truncated:
            reason = "The rewards differ, but algorithm.mask_truncated leaves out truncated completions"
        elif recipe.plugin.path:
            reason = "The rewards differ, so look at the plug-in's advantages"
        if self.truncated > self.samples / 2:
            limit = recipe.rollout.max_response_tokens
            reason += f", and {self.truncated} of {self.samples} were truncated at {limit} tokens"
            return reason, "Read `rlctl samples RUN`, and raise rollout.max_response_tokens."
        return reason, (
            "Read `rlctl samples RUN`, and check the reward with `rlctl grade`. If the task is too hard or "
            "too easy, change the rows or raise rollout.samples_per_prompt."
        )


def _was_applied(recipe: Recipe, output: StepOutput) -> bool:
    """Whether at least one of the step's updates had a finite gradient, and so reached the weights."""
    if "grad_norm" not in output.metrics:  # the step trained another model, such as a critic
        return True
    finite = math.isfinite(output.metrics["grad_norm"])
    return finite or output.metrics["skipped_updates"] < recipe.train.total_updates_per_step
