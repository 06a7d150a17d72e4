"""The losses of on-policy distillation, and of self-distillation."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from rlctl.config.algorithms.distill import DistillSettings
from rlctl.config.algorithms.sdpo import SdpoSettings
from rlctl.engine.losses.divergences import Comparison, Jsd, TopKl
from rlctl.engine.losses.policy import PolicyLoss, Surrogate, beyond_rounding, bounded, kl


@dataclass(frozen=True)
class DistillLoss:
    """Reads what the policy loss does, and `divergence`, or with no comparison, `teacher_logprob`."""

    settings: DistillSettings
    temperature: float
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
        sums = PolicyLoss(settings, self.temperature, task_surrogate)(logprobs, entropy, arrays)
        if self.surrogate:
            sums.pop("clip_fraction", None)
        if settings.policy_gradient:
            bare = PolicyLoss(
                settings.model_copy(update={"kl_coef": 0, "entropy_coef": 0}),
                self.temperature,
                self.surrogate,
            )
            own = bare(logprobs, entropy, {**arrays, "advantage": -divergence.detach()})
        else:
            own = {"loss": (arrays["weight"] * divergence).sum()}
        loss = sums["loss"] + settings.distill_coef * own["loss"]
        return sums | own | {"loss": loss, "divergence": divergence.sum()}


@dataclass(frozen=True)
class SdpoLoss:
    """Reads `divergence`, `weight` and `sampler_logprob`, and `old_logprob` after a step's first update."""

    settings: SdpoSettings
    temperature: float

    @property
    def comparison(self) -> Comparison:
        return Comparison(Jsd(self.settings.jsd_alpha, self.settings.top_k), self.temperature)

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        now, divergence = logprobs.detach(), arrays["divergence"]
        old = arrays.get("old_logprob", now)
        log_ratio = now - old
        if self.settings.correction == "auto":
            log_ratio = log_ratio + beyond_rounding(old - arrays["sampler_logprob"])
        ratio = bounded(log_ratio).exp().clamp(max=self.settings.max_ratio)
        return {"loss": (arrays["weight"] * ratio * divergence).sum(), "divergence": divergence.sum()}


class ReverseKl:
    """For evaluation: the exact divergence at temperature 1, whichever the run trains on."""

    temperature, comparison = 1.0, Comparison(Jsd(1.0))

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": arrays["divergence"].sum()}


class SampledReverseKl:
    """The same, estimated from `teacher_logprob` by k3, for a teacher that gives no whole distribution."""

    temperature, comparison = 1.0, None

    def __call__(self, logprobs: Tensor, entropy: Tensor, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": kl("k3", logprobs - arrays["teacher_logprob"]).sum()}
