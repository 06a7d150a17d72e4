"""A roofline model of a decode step, which decides how many drafts pay. Time is counted in bytes read."""

from dataclasses import dataclass

from rlctl.engine.devices import Device
from rlctl.engine.inference.native.speculation.drafter import MAX_STEP_TOKENS
from rlctl.engine.kernels.matmul import MIN_ROWS
from rlctl.engine.models.architectures.parts import Attention, MixtureOfExperts
from rlctl.engine.models.language_model import LanguageModel

DRAFT_COUNTS = (1, 3, 7)
_MIN_SPEED_UP = 1.1  # the model is rough, and leaves out the time for drafting


@dataclass(frozen=True)
class StepCost:
    fixed: float
    """The weights that every token uses, and the time for launching the kernels."""
    per_token: float
    """The time for a token's matmuls."""
    per_key: float
    experts: float = 0.0
    """The weights of all routed experts."""
    active_fraction: float = 1.0
    """The fraction of the routed experts that a token uses."""
    drafts_share_keys: bool = True
    """Whether attention reads a sequence's keys once for all of its tokens."""

    @classmethod
    def of(cls, model: LanguageModel, device: Device) -> "StepCost":
        """A layer with a sliding window counts as having no keys."""
        shape, value_bytes = model.shape, model.hf.get_input_embeddings().weight.itemsize
        experts = sum(layer.count * layer.expert_weights for layer in shape.layer_shapes)
        parts = [part for spec in model.layer_specs for part in (spec.mixer, spec.feed_forward)]
        active = max(
            (part.top_k / part.count for part in parts if isinstance(part, MixtureOfExperts)), default=1
        )
        keys = sum(
            part.kv_heads * part.head_dim for part in parts if isinstance(part, Attention) and not part.window
        )
        dense = shape.parameters - experts
        return cls(
            fixed=dense * value_bytes + shape.layers * device.layer_overhead_bytes,
            per_token=2 * (dense + active * experts) / device.flops_per_byte,
            per_key=2 * keys * value_bytes,
            experts=experts * value_bytes,
            active_fraction=active,
            drafts_share_keys=model.triton,
        )

    def of_step(self, lengths: list[int], drafts: int) -> float:
        tokens = len(lengths) * (1 + drafts)
        experts = self.experts * (1 - (1 - self.active_fraction) ** tokens)
        keys = sum(lengths) * (1 if self.drafts_share_keys else 1 + drafts)
        return self.fixed + experts + self.per_token * max(tokens, MIN_ROWS) + self.per_key * keys

    def best_drafts(self, lengths: list[int], hit_rate: float) -> int:
        """Return the number of drafts with the most tokens per second, if each is right at `hit_rate`."""
        speeds = {0: _MIN_SPEED_UP / self.of_step(lengths, 0)}
        for drafts in DRAFT_COUNTS:
            if len(lengths) * (1 + drafts) <= MAX_STEP_TOKENS:
                kept = sum(hit_rate**accepted for accepted in range(1 + drafts))
                speeds[drafts] = kept / self.of_step(lengths, drafts)
        return max(speeds, key=speeds.__getitem__)
