"""Learning-rate schedules that stay continuous when a run's length or schedule is edited."""

import math
from typing import NamedTuple

from rlctl.config.schema.train import Train


class Decay(NamedTuple):
    """The part of a schedule that follows the warm-up. It is part of a checkpoint.

    Its steps are in `train.schedule_unit`, so they may be optimizer updates.
    """

    schedule: str
    steps: int
    anchor_step: int = 0
    """The last step before the length or the schedule changed; 0 if neither has."""
    anchor_progress: float = 0.0
    """How far along the curve that step was, from 0 to 1."""
    first_steps: int = 0
    """The length before any change, of which `train.warmup_ratio` is a share; 0 if nothing has changed."""
    units_per_step: int = 1
    """How many of these steps one step of the run is. A fork may change that."""

    def warmup_steps(self, settings: Train) -> int:
        return settings.warmup_steps or math.ceil(settings.warmup_ratio * (self.first_steps or self.steps))

    def factor(self, step: int, warmup_steps: int) -> float:
        """Return where the learning rate is between `min_lr` (0) and the peak (1)."""
        start, progress = warmup_steps + 1, 0.0
        if self.anchor_step > start:
            start, progress = self.anchor_step, self.anchor_progress
        progress += (1 - progress) * max(0, step - start) / max(1, self.steps + 1 - start)
        if self.schedule == "linear":
            return 1 - progress
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return 1.0

    def continued(self, settings: Train, step: int, steps: int) -> "Decay":
        """Return the decay from `step` on. A new length or schedule continues from the previous rate."""
        units = settings.schedule_units_per_step
        if (settings.schedule, steps, units) == (self.schedule, self.steps, self.units_per_step):
            return self
        factor = self.factor((step - 1) * self.units_per_step // units, self.warmup_steps(settings))
        progress = math.acos(2 * factor - 1) / math.pi if settings.schedule == "cosine" else 1 - factor
        first_steps = (self.first_steps or self.steps) * units // self.units_per_step
        return Decay(settings.schedule, steps, step - 1, progress, first_steps, units)

    def learning_rate(self, settings: Train, step: int) -> float:
        """The first step after the warm-up has the peak rate. Only a warm-up in updates starts at 0."""
        warmup = self.warmup_steps(settings)
        if step <= warmup:
            return settings.lr * (step - 1 if settings.schedule_unit == "update" else step) / warmup
        if self.schedule == "constant":
            return settings.lr
        return settings.min_lr + (settings.lr - settings.min_lr) * self.factor(step, warmup)


def learning_rate(settings: Train, step: int, steps: int) -> float:
    """Return the learning rate in a schedule of fixed length."""
    return Decay(settings.schedule, steps).learning_rate(settings, step)
