"""The `[train]` table."""

from typing import Annotated, Literal

from pydantic import Field

from rlctl.fields import Auto, Count, Fraction, LoneStringAsList, NonNegative, Positive, Table, Whole

Offload = Annotated[list[Literal["parameters", "optimizer", "activations"]], LoneStringAsList]


class Train(Table):
    steps: Count | None = None
    """The number of steps. Give this or `epochs`; with neither, the run lasts one epoch. For `rft`, this is
    only a cap."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """The number of passes over the training rows, rounded up to whole steps."""
    batch_size: Count = 32
    """The number of examples or pairs in one step of `sft`, `dpo` or `rft`."""
    updates_per_step: Count = 1
    """The number of mini-batches that a step's completions are split into. Each mini-batch gets one optimizer
    update."""
    epochs_per_step: Annotated[int, Field(ge=1, le=1000)] = 1
    """The number of passes over a step's mini-batches, which PPO calls epochs."""
    lr: NonNegative = 1e-6
    """AdamW's peak learning rate."""
    warmup_steps: Whole = 0
    """The number of steps over which the learning rate rises linearly to its peak."""
    warmup_ratio: Fraction = 0.0
    """The warm-up as a share of the run, rounded up. Give this or `warmup_steps`."""
    schedule_unit: Literal["step", "update"] = "step"
    """What the schedule and `warmup_steps` count. With `update`, as in transformers, the learning rate
    changes at each optimizer update, and the warm-up starts at 0."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after the warm-up."""
    min_lr: NonNegative = 0.0
    """The learning rate that `linear` and `cosine` decay towards."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's betas."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay, on all parameters."""
    max_grad_norm: Positive = 1.0
    """The global norm to which the gradient is clipped."""
    load_balancing_coef: NonNegative = 0.0
    """The weight of an auxiliary loss that spreads each completion's tokens over the experts of a mixture of
    experts."""
    micro_batch_tokens: Auto | Count = "auto"
    """The token budget of one forward pass. A longer sequence gets a micro-batch of its own. This changes
    memory use, not the gradient."""
    gradient_checkpointing: Auto | bool = "auto"
    """Whether activations are recomputed in the backward pass. `auto` recomputes them when they would not
    fit, and under QLoRA."""
    sharding: Literal["auto", "full", "hybrid"] = "auto"
    """How FSDP2 shards the weights on several nodes: `full` over all ranks, or `hybrid` within each node,
    with a replica on every node. `auto` is `hybrid` if the model fits a node."""
    context_parallel: Count = 1
    """The number of ranks that share each micro-batch, by Ulysses sequence parallelism."""
    expert_parallel: Count = 1
    """For an MoE model, the number of ranks that each layer's experts are spread over."""
    offload: Offload = []
    """What is offloaded to host memory: any of `parameters` (with their gradients), `optimizer` and
    `activations`. Offloading costs time, and does not change the gradient."""
    master_dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of the master weights and their gradients. `bfloat16` loses small updates."""
    deterministic: Auto | bool = "auto"
    """Whether only deterministic kernels are used, so that a run repeats and resumes bit for bit. `auto` is
    true on a GPU, unless `rollout.true_on_policy = false`, and false on an NPU. A CPU is always
    deterministic."""
    profile_steps: Annotated[list[Count], Field(max_length=100)] = []
    """The steps to profile. Each leaves a trace for Perfetto in the run's `traces` folder. A number beyond
    the end of the run means the last step."""

    @property
    def total_updates_per_step(self) -> int:
        return self.updates_per_step * self.epochs_per_step

    @property
    def schedule_units_per_step(self) -> int:
        return self.total_updates_per_step if self.schedule_unit == "update" else 1
