"""The interface through which the model runner uses a source of drafts."""

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from rlctl.engine.inference.native.cache_writes import PackedSequence
from rlctl.engine.inference.native.decode_layouts import DecodeLayouts
from rlctl.engine.inference.native.decode_rows import DecodeRows, StepInputs
from rlctl.engine.inference.native.sequence import Sequence
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.models.architectures.parts import Attention
from rlctl.engine.models.layers.context import MixerBackend

MAX_STEP_TOKENS = 1024
"""The most tokens of a step with drafts, before padding. Their logits take memory while the graphs exist."""


class Prefill(NamedTuple):
    """A forward pass over prompts, or over their uncached ends."""

    sequences: list[PackedSequence]
    packing: Packing
    backend: MixerBackend
    layer_inputs: list[Tensor]
    sampled: Tensor


class VerifiedStep(NamedTuple):
    """A decode step whose results are in its rows."""

    rows: DecodeRows
    layouts: DecodeLayouts
    inputs: StepInputs
    layer_inputs: list[Tensor]
    sampled: Tensor
    kept: Tensor
    """How many of the sampled tokens each row kept."""
    truncates: bool


class Drafter:
    """Makes no drafts. A drafter can only change the speed, so nothing of it is in a checkpoint."""

    most_drafts = 0
    read_layers: tuple[int, ...] = ()
    """The policy's layers whose inputs the drafter needs."""
    cached_layers: tuple[Attention, ...] = ()
    """The drafter's own attention layers. In the KV cache, they follow the policy's layers."""

    def drafts_for(self, seqs: Collection[Sequence]) -> int:
        """Return how many drafts each of a batch's sequences is to get in each step of the next launch."""
        return self.most_drafts

    def after_prefill(self, prefill: Prefill) -> None:
        pass

    def after_step(self, step: VerifiedStep) -> None:
        """Set the drafts for the next step, as many as this step had. A CUDA graph can capture this."""

    def after_launch(self, rows: DecodeRows, count: int, most_tokens: int) -> None:
        """Take note of the tokens that a launch added to its first `count` rows."""
