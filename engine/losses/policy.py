"""The policy-gradient loss of GRPO and its relatives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rlctl.config.algorithms.policy_gradient import KlEstimator, PolicyGradientSettings

_LARGEST_LOG_RATIO = 20.0
# Kernels in float32 differ by about 1e-5 in a log-probability, and kernels in bfloat16 by about 1e-2.
_LARGEST_ROUNDING_GAP = 1e-3

Surrogate = Callable[[Tensor, Tensor, Tensor, Mapping[str, Tensor]], tuple[Tensor, dict[str, Tensor]]]
"""From log-probabilities, the old ones, entropy and the arrays, to each token's loss and some sums."""


@dataclass(frozen=True)
class PolicyLoss:
    """Reads the arrays `advantage`, `weight` and `sampler_logprob`, and if present `old_logprob` and
    `reference_logprob`. Without `old_logprob`, the weights have not changed since sampling."""

    settings: PolicyGradientSettings
    temperature: float
    surrogate: Surrogate | None = None
    """In place of `settings.loss`. If it has a true `corrects_for_the_sampler`, `auto` adds no correction."""
    comparison = None

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        settings, weight = self.settings, arrays["weight"]
        old = arrays.get("old_logprob", logprobs.detach())
        if self.surrogate:
            losses, sums = self.surrogate(logprobs, old, entropy, arrays)
        else:
            losses, clipped = _surrogate(settings, logprobs, old, arrays["advantage"], arrays["sequence"])
            sums = {"clip_fraction": clipped.sum()}
        corrects_itself = getattr(self.surrogate, "corrects_for_the_sampler", False)
        if settings.correction != "none" and not (settings.correction == "auto" and corrects_itself):
            correction = _correction(settings, old - arrays["sampler_logprob"], arrays["sequence"])
            losses = losses * correction
            sums["correction_weight"] = correction.sum()
        if settings.kl_coef and settings.kl_in == "loss":
            divergence = kl(settings.kl_estimator, logprobs - arrays["reference_logprob"])
            losses = losses + settings.kl_coef * divergence
            sums["kl"] = divergence.sum()
        if settings.entropy_coef:
            losses = losses - settings.entropy_coef * entropy
        return {"loss": (weight * losses).sum(), **sums}


def kl(estimator: KlEstimator, difference: Tensor) -> Tensor:
    """Per token, from the policy's log-probability minus the reference's."""
    if estimator == "k1":
        return difference
    if estimator == "abs":
        return difference.abs()
    if estimator == "k2":
        return difference.square() / 2
    reverse = bounded(-difference)
    return (reverse.expm1() - reverse).clamp(-10, 10)


def _surrogate(
    settings: PolicyGradientSettings, logprobs: Tensor, old: Tensor, advantage: Tensor, sequence: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether a clip acted on it."""
    log_ratio = logprobs - old
    if settings.loss == "gspo":
        # The value is the reply's mean; the gradient flows through each token's own log-probability.
        mean = per_sequence(log_ratio.detach(), sequence) / per_sequence(torch.ones_like(old), sequence)
        log_ratio = mean + (logprobs - logprobs.detach())
    ratio = bounded(log_ratio).exp()
    held = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    if settings.loss == "cispo":
        return -held.detach() * advantage * logprobs, held != ratio
    free = -advantage * ratio
    losses = torch.where(-advantage * held > free, -advantage * held, free)
    if settings.dual_clip:
        losses = torch.where(
            (advantage < 0) & (ratio > settings.dual_clip), -settings.dual_clip * advantage, losses
        )
    return losses, losses != free


def _correction(settings: PolicyGradientSettings, log_ratio: Tensor, sequence: Tensor) -> Tensor:
    if settings.correction == "auto":
        log_ratio = beyond_rounding(log_ratio)
    if settings.correction_level == "sequence":
        log_ratio = per_sequence(log_ratio, sequence)
    ratio = bounded(log_ratio).exp()
    if settings.correction == "mask":
        return ratio * ((ratio >= settings.correction_low) & (ratio <= settings.correction_high))
    return ratio.clamp(max=settings.correction_high)


def beyond_rounding(gap: Tensor) -> Tensor:
    """The trainer's log-probability minus the sampler's, or 0 where that is only float32's rounding.

    The sampler's rounding can depend on its batch, and must not make the update depend on the batch too.
    """
    return gap.masked_fill(gap.abs() < _LARGEST_ROUNDING_GAP, 0.0)


def per_sequence(values: Tensor, sequence: Tensor) -> Tensor:
    """At each token, the sum over its sequence."""
    return torch.zeros_like(values).index_add_(0, sequence, values)[sequence]


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
