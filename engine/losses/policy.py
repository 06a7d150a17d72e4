"""The policy-gradient loss of GRPO, PPO and their variants."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rlctl.config.algorithms.policy_gradient import KlEstimator, PolicyGradientSettings
from rlctl.config.schema.sampling import Sampling

_LARGEST_LOG_RATIO = 20.0
# Kernels in float32 differ by about 1e-5 in a log-probability, and kernels in bfloat16 by about 1e-2.
_LARGEST_ROUNDING_GAP = 1e-3


class Surrogate(Protocol):
    """A replacement for `algorithm.loss`."""

    @property
    def corrects_for_sampler(self) -> bool:
        """Whether it does its own importance correction, so that `correction = "auto"` adds none."""

    def __call__(
        self, logprobs: Tensor, old_logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each token's loss, and sums over the tokens to log."""


@dataclass(frozen=True)
class PolicyLoss:
    """Reads the arrays `advantage`, `weight` and `sampler_logprob`, and if present `old_logprob` and
    `reference_logprob`. Without `old_logprob`, the weights have not changed since sampling."""

    settings: PolicyGradientSettings
    sampling: Sampling
    surrogate: Surrogate | None = None
    comparison = None

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        settings, weight = self.settings, arrays["weight"]
        old = arrays.get("old_logprob", logprobs.detach())
        if self.surrogate:
            losses, sums = self.surrogate(logprobs, old, entropy, arrays)
        else:
            losses, clipped = _surrogate(settings, logprobs, old, arrays["advantage"], arrays["sequence"])
            sums = {"clip_fraction": clipped.sum()}
        corrects_itself = self.surrogate and self.surrogate.corrects_for_sampler
        if settings.correction != "none" and not (settings.correction == "auto" and corrects_itself):
            correction = _importance_weights(settings, old - arrays["sampler_logprob"], arrays["sequence"])
            losses = losses * correction
            sums["correction_weight"] = correction.sum()
        if settings.has_kl_loss:
            divergence = kl(settings.kl_estimator, logprobs - arrays["reference_logprob"])
            if settings.kl_estimator == "k3_unbiased":
                divergence = divergence * bounded(logprobs - old).exp()
            losses = losses + settings.kl_coef * divergence
            sums["kl"] = divergence.sum()
        if settings.entropy_coef:
            losses = losses - settings.entropy_coef * entropy
        return {"loss": (weight * losses).sum(), **sums}


def kl(estimator: KlEstimator, log_ratio: Tensor) -> Tensor:
    """Estimate the KL divergence at each token, from the policy's log-probability minus the reference's."""
    if estimator == "k1":
        return log_ratio
    if estimator == "abs":
        return log_ratio.abs()
    if estimator == "k2":
        return log_ratio.square() / 2
    reverse = bounded(-log_ratio)
    k3 = reverse.expm1() - reverse
    return k3 if estimator == "k3_unbiased" else k3.clamp(-10, 10)


def _surrogate(
    settings: PolicyGradientSettings, logprobs: Tensor, old: Tensor, advantage: Tensor, sequence: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and whether it was clipped."""
    log_ratio = logprobs - old
    if settings.loss == "gspo":
        # The value is the completion's mean; the gradient flows through each token's own log-probability.
        mean = per_sequence(log_ratio.detach(), sequence) / per_sequence(torch.ones_like(old), sequence)
        log_ratio = mean + (logprobs - logprobs.detach())
    elif settings.loss == "sequence_clip":
        log_ratio = per_sequence(log_ratio, sequence)
    ratio = bounded(log_ratio).exp()
    clipped_ratio = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    if settings.loss == "cispo":
        return -clipped_ratio.detach() * advantage * logprobs, clipped_ratio != ratio
    unclipped = -advantage * ratio
    clipped = -advantage * clipped_ratio
    losses = torch.where(clipped > unclipped, clipped, unclipped)
    if settings.dual_clip:
        is_capped = (advantage < 0) & (ratio > settings.dual_clip)
        losses = torch.where(is_capped, -settings.dual_clip * advantage, losses)
    return losses, losses != unclipped


def _importance_weights(settings: PolicyGradientSettings, log_ratio: Tensor, sequence: Tensor) -> Tensor:
    """Return the importance weights, from the trainer's log-probabilities minus the sampler's."""
    if settings.correction == "auto":
        log_ratio = beyond_rounding(log_ratio)
    if settings.correction_level == "sequence":
        log_ratio = per_sequence(log_ratio, sequence)
    ratio = bounded(log_ratio).exp()
    if settings.correction == "mask":
        return ratio * ((ratio >= settings.correction_low) & (ratio <= settings.correction_high))
    return ratio.clamp(max=settings.correction_high)


def beyond_rounding(gap: Tensor) -> Tensor:
    """Zero the trainer's log-probability minus the sampler's where that gap is only float32's rounding.

    The sampler's rounding can depend on its batch, and must not make the update depend on the batch too.
    """
    return gap.masked_fill(gap.abs() < _LARGEST_ROUNDING_GAP, 0.0)


def per_sequence(values: Tensor, sequence: Tensor) -> Tensor:
    """Give each token the sum of the values in its sequence."""
    return torch.zeros_like(values).index_add_(0, sequence, values)[sequence]


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
