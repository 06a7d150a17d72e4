"""The `[train]` table."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rlctl.fields import (
    Auto,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Table,
    Whole,
)

Offload = Annotated[
    list[Literal["parameters", "optimizer", "activations"]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Train(Table):
    steps: Count | None = None
    """Steps to run. Give this or `epochs`; with neither, one epoch runs. For `rft`, the most steps."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Passes over the training rows, rounded up to whole steps."""
    batch_size: Count = 32
    """Examples or pairs in one step of `sft`, `dpo` or `rft`."""
    updates_per_step: Count = 1
    """Mini-batches that a step's samples are split into, each with one optimizer update."""
    lr: NonNegative = 1e-6
    """AdamW's peak learning rate."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises linearly to its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    min_lr: NonNegative = 0.0
    """The rate that `linear` and `cosine` fall towards."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's betas."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay, on all parameters."""
    max_grad_norm: Positive = 1.0
    """The gradient is scaled down to this norm."""
    micro_batch_tokens: Auto | Count = "auto"
    """Tokens in one forward pass; a longer sequence goes alone. It changes memory, not the gradient."""
    gradient_checkpointing: Auto | bool = "auto"
    """Recompute activations in the backward pass. `auto` does when they would not fit."""
    offload: Offload = []
    """What is kept in host memory, to spare the device's: any of `parameters` (with their gradients),
    `optimizer` and `activations`. It costs time, and does not change the gradient."""
    master_dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the weights that are updated, and of their gradients. `bfloat16` loses small updates."""
    deterministic: Auto | bool = "auto"
    """Use only deterministic kernels, so that a run repeats and resumes bit for bit. `auto` does on a GPU,
    unless `rollout.true_on_policy = false`, and not on an NPU. A CPU always does."""
    profile_steps: Annotated[list[Count], Field(max_length=100)] = []
    """Steps that leave a trace for Perfetto in the run's `traces` folder. One past the end means the last."""
