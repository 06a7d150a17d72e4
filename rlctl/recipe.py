"""The recipe: every key that describes a run, with its default and its meaning."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from rlctl.errors import BadInput
from rlctl.guards import Guard
from rlctl.recipe_types import (
    Argument,
    Auto,
    Count,
    Fraction,
    Name,
    NonNegative,
    Positive,
    Sources,
    Table,
    Text,
    Variable,
    Whole,
)

Estimator = Literal["grpo", "dr_grpo", "rloo", "reinforce", "reinforce++"]
Aggregation = Literal["token_mean", "sequence_mean", "sequence_sum", "constant"]
KlEstimator = Literal["k1", "abs", "k2", "k3"]
GROUP_ESTIMATORS = ("grpo", "dr_grpo", "rloo")
MAX_REPLIES_PER_STEP = 2**20


class Model(Table):
    path: Text
    """A folder in transformers' format, a name on the Hugging Face hub, or another run's weights:
    `run:NAME`, `run:NAME@STEP` or `run:NAME@best`."""
    revision: Text | None = None
    """The hub branch, tag or commit."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in; `auto` is bfloat16 on a GPU. Master weights are always float32."""


class Data(Table):
    train: Annotated[Sources, Field(min_length=1)]
    """A JSONL or Parquet file, a glob, `builtin:NAME`, or a list of these."""
    eval: Sources = []
    """Held-out prompts, in the same forms."""
    prompt_key: Text | None = None
    """The column with the prompt, as text or chat messages. Detected when left out."""
    answer_key: Text | None = None
    """The column with the answer; a dot reaches into a nested one. Detected when left out."""
    system: str | None = None
    """A system message for rows that have none."""
    max_prompt_tokens: Count = 2048
    """Longer prompts are dropped and counted, never cut."""
    chat_template: Text | None = None
    """A Jinja file to use in place of the model's template, or `none` for plain text."""
    template_kwargs: dict[str, Any] = {}
    """Keyword arguments for the chat template, such as `enable_thinking`."""
    shuffle: bool = True
    """Draw a new order of rows for each epoch."""


class Grpo(Table):
    type: Literal["grpo"] = "grpo"
    """The algorithm."""
    estimator: Estimator = "grpo"
    """How rewards become advantages."""
    loss: Literal["clip", "gspo", "cispo"] = "clip"
    """The policy loss."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio is clipped below at 1 minus this. With `gspo` the default is 0.0003."""
    clip_high: NonNegative = 0.2
    """The ratio is clipped above at 1 plus this. With `gspo` the default is 0.0004."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Caps the ratio where the advantage is negative."""
    aggregation: Aggregation = "token_mean"
    """How token losses become one number. The default is `sequence_mean` with `gspo`, and
    `constant` with `dr_grpo`."""
    kl_coef: NonNegative = 0.0
    """The weight of the KL divergence from the starting model."""
    kl_estimator: KlEstimator = "k3"
    """How that divergence is estimated from the sampled tokens."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    correction: Literal["none", "truncate", "mask"] = "none"
    """Weigh the loss by the trainer's probability over the sampler's: capped, or zero outside a band."""
    correction_level: Literal["token", "sequence"] = "token"
    """Whether that weight is taken per token or over a whole reply."""
    correction_low: NonNegative = 0.5
    """The lower end of the band, for `mask`."""
    correction_high: Positive = 2.0
    """The cap for `truncate`, and the upper end of the band for `mask`."""
    resample_rounds: Annotated[int, Field(ge=0, le=1000)] = 0
    """DAPO: drop groups of equal reward, and sample up to this many more rounds to replace them."""
    overlong_buffer_tokens: Whole = 0
    """DAPO: a penalty that grows from 0 to 1 over the last this many tokens that a reply may have."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_variant(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("loss") == "gspo":
            return {"clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "sequence_mean"} | given
        if isinstance(given, dict) and given.get("estimator") == "dr_grpo":
            return {"aggregation": "constant"} | given
        return given


class Rollout(Table):
    engine: Literal["native"] = "native"
    """What samples the replies."""
    prompts_per_step: Count = 32
    """Prompts in one step."""
    samples_per_prompt: Count = 8
    """Replies to each prompt: the size of a group."""
    max_response_tokens: Count = 1024
    """A reply is cut here, and counted as truncated."""
    temperature: Annotated[float, Field(ge=1e-3)] = 1.0
    """Logits are divided by this, in the sampler and the trainer alike."""
    max_batch_size: Count = 512
    """The most replies that one device decodes at once."""
    true_on_policy: Auto | bool = "auto"
    """The sampler's log-probabilities are the trainer's, bit for bit. `auto` is on where that costs under
    5%. `true` is refused where it cannot hold, and fails the run at any gap. `false` is the fastest."""


class _Reward(Table):
    name: Name | None = None
    """The name of its metric, `reward/parts/NAME`. The default is its type."""
    weight: float = 1.0
    """Its weight in the sum of rewards."""
    timeout_seconds: Annotated[float, Field(gt=0, le=86400)] = 10.0
    """The deadline for one reply. The process is killed when it passes."""
    finished_only: bool = False
    """A truncated reply scores 0, whatever it says."""


class MathReward(_Reward):
    """1 if the reply's final answer equals the row's answer mathematically."""

    type: Literal["math"]


class ExactReward(_Reward):
    """1 if the reply, less its thinking and surrounding white space, is the row's answer."""

    type: Literal["exact"]
    ignore_case: bool = False
    """Treat upper and lower case alike."""


class RegexReward(_Reward):
    """1 if a regular expression is found in the reply."""

    type: Literal["regex"]
    pattern: Text
    """In Python's syntax; a dot also matches a line break."""
    match_answer: bool = False
    """Also require that the last match (its first group, if it has one) is the row's answer."""

    @model_validator(mode="after")
    def _compiles(self) -> Self:
        try:
            re.compile(self.pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise BadInput(
                f"reward pattern {self.pattern!r:.80}", str(error), "Use Python's syntax."
            ) from None
        return self


class LengthReward(_Reward):
    """Minus the distance of the reply's length from a target, over `rollout.max_response_tokens`."""

    type: Literal["length"]
    target_tokens: Whole = 0
    """The best length."""


class PythonReward(_Reward):
    """Your own function, called as verl calls it."""

    type: Literal["python"]
    path: Text
    """The Python file."""
    function: Text = "compute_score"
    """The function's name."""
    kwargs: dict[str, Any] = {}
    """More keyword arguments for it."""


Reward = Annotated[
    MathReward | ExactReward | RegexReward | LengthReward | PythonReward, Field(discriminator="type")
]


class Train(Table):
    steps: Count | None = None
    """Steps to run. Give this or `epochs`; with neither, one epoch runs."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Passes over the training rows, rounded up to whole steps."""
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
    deterministic: bool = False
    """Use deterministic GPU kernels, even with `rollout.true_on_policy = false`. A CPU always does."""
    profile_steps: Annotated[list[Count], Field(max_length=100)] = []
    """Steps that leave a trace for Perfetto in the run's `traces` folder. One past the end means the last."""


class Eval(Table):
    every_steps: Count = 20
    """Evaluation also runs before the first step and after the last."""
    samples_per_prompt: Annotated[int, Field(ge=1, le=4096)] = 1
    """Replies to each prompt, and the largest k of pass@k."""
    temperature: NonNegative | None = None
    """0 is greedy. The default is `rollout.temperature`."""
    max_prompts: Count | None = None
    """Use only the first this many rows."""
    pass_score: float = 1.0
    """For pass@k, a reply passes when the first reward gives it at least this."""


class Checkpoint(Table):
    save: Literal["full", "weights", "off"] = "full"
    """`weights` leaves out the optimizer: a third of the size, but a crash then starts the run over. A pause
    always writes a full checkpoint."""
    every_steps: Count = 20
    """A checkpoint is also written on a pause and at the end."""
    every_minutes: Positive = 30.0
    """The longest time between two checkpoints, checked after each step."""
    keep: Count = 2
    """How many of the newest are kept."""
    keep_best: Whole = 1
    """This many steps with the highest `eval/reward` are saved and kept as well."""
    keep_every_steps: Count | None = None
    """Milestones: every this many steps, a checkpoint is saved and kept for good."""


class Recovery(Table):
    retries: Whole = 5
    """How many faults of the machine in a row, with no new checkpoint between them, are retried."""
    backoff_seconds: Annotated[float, Field(ge=0, le=86400)] = 10.0
    """The first retry is at once, and the second after this long. The wait then doubles, up to 32-fold."""
    hang_minutes: Annotated[float, Field(gt=0, le=1e5)] = 30.0
    """A run whose workers and rewards finish nothing for this long is restarted. It must be longer than one
    update takes. Start-up has at least 10 minutes."""


class Notify(Table):
    webhook: Annotated[str, Field(pattern=r"^https?://[!-~]+$")] | None = None
    """A URL that gets a POST of JSON when a guard fires, and when the run ends or pauses."""
    webhook_secret: Variable | None = None
    """In place of `webhook`, a variable of the submitting shell that holds the URL. It is kept secret."""
    command: list[Argument] = []
    """A program and its arguments, run without a shell on the daemon's host, with that JSON on stdin."""


class Resources(Table):
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` is `gpu` where the daemon has one."""
    nodes: Count = 1
    """Machines."""
    devices_per_node: Count = 1
    """GPUs; on a CPU, trainer processes."""
    cpus: Auto | Count = "auto"
    """Cores on each node, shared by its trainers. `auto` is one per GPU, and for a CPU run, all that the
    smallest node has."""
    reward_processes: Auto | Annotated[int, Field(ge=1, le=1024)] = "auto"
    """Processes that compute rewards, on the daemon's host. `auto` is half a node's cores, at most 8."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.devices_per_node


class Env(Table):
    set: dict[Variable, Argument] = {}
    """Environment variables for all of the run's processes."""
    secrets: list[Variable] = ["HF_TOKEN"]
    """Variables taken from the shell that submits. Their values are kept out of the recipe and logs."""


class Recipe(Table):
    name: Annotated[str, Field(pattern=r"^\w[\w.+-]{0,63}$")] = "run"
    """Up to 64 letters, digits and `._+-`. The default is the recipe file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1
    """Keys the order of rows and every sampled token."""
    model: Model
    data: Data
    algorithm: Grpo = Grpo()
    rollout: Rollout = Rollout()
    reward: Annotated[list[Reward], Field(min_length=1)]
    train: Train = Train()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    guard: list[Guard] = []
    recovery: Recovery = Recovery()
    notify: Notify = Notify()
    resources: Resources = Resources()
    env: Env = Env()

    @model_validator(mode="after")
    def _keys_agree(self, info: ValidationInfo) -> Self:
        if info.context and info.context.get("edited"):
            return self
        algorithm, rollout, train = self.algorithm, self.rollout, self.train
        replies = rollout.prompts_per_step * rollout.samples_per_prompt
        needs_groups = algorithm.estimator in GROUP_ESTIMATORS or algorithm.resample_rounds
        if rollout.samples_per_prompt == 1 and needs_groups:
            raise BadInput(
                "rollout.samples_per_prompt",
                "with one sample per prompt a group has nothing to compare, so every advantage would be 0",
                'Sample 2 or more, or use algorithm.estimator = "reinforce++" without resample_rounds.',
            )
        if replies > MAX_REPLIES_PER_STEP:
            raise BadInput(
                "rollout.prompts_per_step",
                f"a step would have {replies:,} replies, and the limit is {MAX_REPLIES_PER_STEP:,}",
                "Lower it or rollout.samples_per_prompt.",
            )
        if train.steps and train.epochs:
            raise BadInput("train.epochs", "train.steps is set too", "Keep one of the two.")
        if train.updates_per_step > replies:
            raise BadInput(
                "train.updates_per_step", f"a step has only {replies} replies to split", "Lower it."
            )
        if train.min_lr > train.lr:
            raise BadInput("train.min_lr", f"it is above train.lr ({train.lr})", "Lower it.")
        if algorithm.overlong_buffer_tokens > rollout.max_response_tokens:
            raise BadInput(
                "algorithm.overlong_buffer_tokens",
                "it is longer than rollout.max_response_tokens",
                "Lower it.",
            )
        if algorithm.correction == "mask" and not algorithm.correction_low <= 1 <= algorithm.correction_high:
            raise BadInput(
                "algorithm.correction_low",
                "the band leaves out 1, so every on-policy token would be masked",
                "Keep correction_low at most 1, and correction_high at least 1.",
            )
        if len(set(self.reward_names)) < len(self.reward):
            raise BadInput("reward", "two rewards have the same name", 'Give each its own name = "...".')
        if len({guard.title for guard in self.guard}) < len(self.guard):
            raise BadInput("guard", "two guards have the same name", 'Give each its own name = "...".')
        if self.notify.webhook and self.notify.webhook_secret:
            raise BadInput("notify.webhook", "notify.webhook_secret is set too", "Keep one of the two.")
        return self

    @property
    def steps(self) -> int:
        """Of a recipe that is being run, whose epochs have been turned into steps."""
        assert self.train.steps
        return self.train.steps

    @property
    def secret_names(self) -> list[str]:
        return [*self.env.secrets, *filter(None, [self.notify.webhook_secret])]

    @property
    def reward_names(self) -> list[str]:
        return [reward.name or reward.type for reward in self.reward]
