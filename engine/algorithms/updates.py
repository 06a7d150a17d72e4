"""The learning rate of a step, and the figures that its updates leave."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from rlctl.engine.algorithms.verbs import Update
from rlctl.engine.trajectory import Floats, Trajectory
from rlctl.recipe import Train


def learning_rate(settings: Train, step: int, steps: int) -> float:
    """The first step after the warm-up has the peak rate, and no step has 0 unless the peak is."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    if settings.schedule == "constant":
        return settings.lr
    share = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.min_lr + (settings.lr - settings.min_lr) * share


def summarise_updates(updates: Sequence[Update]) -> dict[str, float]:
    """`loss` and `grad_norm` are means over updates; the loss's other sums, over the tokens forwarded."""
    tokens = sum(len(logprobs) for update in updates for logprobs in update.logprobs)
    names = dict.fromkeys(name for update in updates for name in update.sums if name != "loss")
    return {
        "loss": fmean(update.sums.get("loss", 0.0) for update in updates),
        "grad_norm": fmean(update.grad_norm for update in updates),
        "skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates),
        "trained_tokens": tokens,
        **{name: sum(update.sums.get(name, 0.0) for update in updates) / tokens for name in names},
    }


def logprob_gap(trajectories: Sequence[Trajectory], logprobs: Sequence[Floats]) -> dict[str, float]:
    """How far the trainer is from the sampler at the same weights. A NaN stays a NaN."""
    if not trajectories:
        return {}
    sampled = np.concatenate([trajectory.arrays["sampler_logprob"] for trajectory in trajectories])
    gap = np.abs(np.concatenate(logprobs) - sampled)
    return {
        "logprob_gap/max": float(gap.max()),
        "logprob_gap/mean": float(gap.mean(dtype=np.float64)),
        "logprob_gap/tokens": len(gap),
    }
