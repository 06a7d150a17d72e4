"""The losses of on-policy distillation, and of self-distillation."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from rlctl.config.algorithms.distill import DistillSettings
from rlctl.config.algorithms.sdpo import SdpoSettings
from rlctl.config.schema.sampling import UNMODIFIED, Sampling
from rlctl.engine.losses.divergences import Comparison, Jsd, TopKl
from rlctl.engine.losses.policy import PolicyLoss, Surrogate, beyond_rounding, bounded, kl


@dataclass(frozen=True)
class DistillLoss:
    """Reads the policy loss's arrays, and `divergence` if it has a comparison or else `teacher_logprob`."""

    settings: DistillSettings
    sampling: Sampling
    surrogate: Surrogate | None = None
    has_task_loss: bool = True
    """Without a task loss, every `advantage` is 0, and `surrogate` is not called on those."""

    @property
    def comparison(self) -> Comparison | None:
        settings = self.settings
        if settings.divergence == "top_k_kl":
            return Comparison(TopKl(settings.top_k, settings.min_logprob))
        alpha = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": settings.jsd_alpha}.get(settings.divergence)
        return None if alpha is None else Comparison(Jsd(alpha))

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        settings = self.settings
        match settings.divergence:
            case "k1" | "abs" | "k2" | "k3" as estimator:
                divergence = kl(estimator, logprobs - arrays["teacher_logprob"])
            case _:
                divergence = arrays["divergence"]
        if limit := settings.max_divergence:
            divergence = divergence.clamp(-limit, limit)
        task_surrogate = self.surrogate if self.has_task_loss else None
        sums = PolicyLoss(settings, self.sampling, task_surrogate)(logprobs, entropy, arrays)
        if self.surrogate:
            sums.pop("clip_fraction", None)
        if settings.policy_gradient:
            unregularized = settings.model_copy(update={"kl_coef": 0, "entropy_coef": 0})
            policy_loss = PolicyLoss(unregularized, self.sampling, self.surrogate)
            distill_sums = policy_loss(logprobs, entropy, {**arrays, "advantage": -divergence.detach()})
        else:
            distill_sums = {"loss": (arrays["weight"] * divergence).sum()}
        loss = sums["loss"] + settings.distill_coef * distill_sums["loss"]
        return sums | distill_sums | {"loss": loss, "divergence": divergence.sum()}


@dataclass(frozen=True)
class SdpoLoss:
    """Reads `divergence`, `weight` and `sampler_logprob`, and `old_logprob` after a step's first update."""

    settings: SdpoSettings
    sampling: Sampling

    @property
    def comparison(self) -> Comparison:
        return Comparison(Jsd(self.settings.jsd_alpha, self.settings.top_k), self.sampling.temperature)

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        divergence = arrays["divergence"]
        old = arrays.get("old_logprob", logprobs.detach())
        log_ratio = logprobs.detach() - old
        if self.settings.correction == "auto":
            log_ratio = log_ratio + beyond_rounding(old - arrays["sampler_logprob"])
        ratio = bounded(log_ratio).exp().clamp(max=self.settings.max_ratio)
        return {"loss": (arrays["weight"] * ratio * divergence).sum(), "divergence": divergence.sum()}


class ReverseKl:
    """The exact reverse KL at temperature 1, for evaluation, whichever divergence the run trains on."""

    sampling = UNMODIFIED
    comparison = Comparison(Jsd(1.0))

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": arrays["divergence"].sum()}


class SampledReverseKl:
    """The k3 estimate of the reverse KL, for a teacher server, which gives no full distribution."""

    sampling = UNMODIFIED
    comparison = None

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": kl("k3", logprobs - arrays["teacher_logprob"]).sum()}
