"""The recipe: every key that describes a run, with its default and its meaning."""

from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from rlctl.guards import Guard
from rlctl.recipe_algorithms import (
    Algorithm,
    Dpo,
    Evaluation,
    Grpo,
    PolicyGradient,
    Rft,
    Sdpo,
    SelfPlay,
    Sft,
)
from rlctl.recipe_data import Data
from rlctl.recipe_engines import Engine
from rlctl.recipe_plugin import Plugin
from rlctl.recipe_rewards import ModelReward, Reward
from rlctl.recipe_tools import Episode, Sandbox, Tool
from rlctl.recipe_tracking import WANDB_KEY, Tracking
from rlctl.recipe_types import (
    Argument,
    Auto,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Sources,
    Table,
    Text,
    Url,
    Variable,
    Whole,
    name_pattern,
)
from rlctl.recipe_weights import Lora, Offload


class Model(Table):
    path: Text
    """A folder in transformers' format, a name on the Hugging Face hub, or another run's weights:
    `run:NAME`, `run:NAME@STEP` or `run:NAME@best`."""
    revision: Text | None = None
    """The hub branch, tag or commit."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in; `auto` is bfloat16 on a GPU or NPU."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model or its tokenizer, with all of your rights."""


class Teacher(Engine):
    path: Text
    """A folder or a hub name. It must have the model's tokenizer."""
    revision: Text | None = None
    """The hub branch, tag or commit."""
    trust_remote_code: bool = False
    """Run the Python code that comes with it, with all of your rights."""
    key: Sources = []
    """The values of `data.teacher_key` whose rows it teaches: one, or a list. A lone teacher needs none."""


class Rollout(Engine):
    prompts_per_step: Count = 32
    """Prompts in one step. For `rft`, how many are sampled, and then cached, at a time."""
    samples_per_prompt: Count = 8
    """Replies to each prompt: the size of a group."""
    max_response_tokens: Count = 1024
    """A reply is cut here, and counted as truncated. With tools, it covers all turns and their results."""
    temperature: Annotated[float, Field(ge=1e-3)] = 1.0
    """Logits are divided by this, in the sampler and the trainer alike."""
    max_batch_size: Count = 512
    """The most replies that one device decodes at once."""
    true_on_policy: Auto | bool = "auto"
    """The sampler's log-probabilities are the trainer's, bit for bit. `auto` is on where that costs under
    5%. `true` is refused where it cannot hold, and fails the run at any gap. `false` is the fastest."""
    max_staleness_steps: Annotated[int, Field(ge=0, le=64)] = 0
    """Sample this many steps ahead of training, so that the two overlap. No token is trained on more than
    this many steps late. It needs `devices_per_node`."""
    speculation: Literal["none", "ngram", "eagle3"] = "none"
    """How a server guesses tokens ahead, to check several at once."""
    draft_model: Text | None = None
    """For `eagle3`, the folder or hub name of the model that guesses."""
    draft_tokens: Annotated[int, Field(ge=1, le=64)] = 3
    """How many tokens are guessed at a time."""
    deterministic: bool = False
    """SGLang's deterministic mode, in which a reply depends on its seed and not on its batch."""
    weight_transfer: Literal["memory", "storage"] = "memory"
    """How new weights reach a server: through its node's memory, or through the run's folder."""
    bucket_mib: Annotated[int, Field(ge=1, le=2**16)] = 512
    """New weights travel in buckets of this size. A larger tensor goes alone. An OOM in weight sync
    lowers the size."""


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


class Priming(Table):
    data: Sources = []
    """Rows with replies, as for `sft`, that teach a format in the run's first steps."""
    steps: Count = 20
    """They count among `train.steps`. The last is evaluated and saved, and gives the KL reference. The
    optimizer then starts anew."""
    batch_size: Annotated[int, Field(ge=1, le=2**20)] = 8
    """Examples in one of those steps."""
    lr: Positive = 1e-5
    """Their learning rate, which falls linearly."""


class Eval(Table):
    every_steps: Count = 20
    """Evaluation also runs before the first step and after the last."""
    samples_per_prompt: Annotated[int, Field(ge=1, le=4096)] = 1
    """Replies to each prompt, and the largest k of pass@k."""
    temperature: NonNegative | None = None
    """0 is greedy. The default is `rollout.temperature`."""
    max_prompts: Count | None = None
    """Score only this many rows: a sample spread over every file, the same for every seed."""
    pass_score: float = 1.0
    """For pass@k and the majority vote, a reply passes when the first reward gives it at least this.
    `rft` and `sdpo` also select by it."""
    group_by: Sources = []
    """A column, or a list of them. Figures are also given for each of a column's values, at most 200."""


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
    """This many steps with the highest `eval/reward` are saved and kept as well. Step 0 counts. With no
    reward, the lowest `eval/loss` or `eval/divergence` is the best."""
    keep_every_steps: Count | None = None
    """Milestones: every this many steps, a checkpoint is saved and kept for good."""


class Recovery(Table):
    retries: Whole = 5
    """How many faults of the machine in a row, with no new checkpoint between them, are retried."""
    backoff_seconds: Annotated[float, Field(ge=0, le=86400)] = 10.0
    """The first retry is at once, and the second after this long. The wait then doubles, up to 32-fold."""
    hang_minutes: Annotated[float, Field(gt=0, le=1e5)] = 30.0
    """A run that makes no progress for this long is restarted. Each micro-batch, decoded token and reward
    counts, as does each tensor that is loaded, saved or synced. Start-up has at least 10 minutes."""


class Notify(Table):
    webhook: Url | None = None
    """A URL that gets a POST of JSON when a guard fires, and when the run ends or pauses."""
    webhook_secret: Variable | None = None
    """In place of `webhook`, a variable of the submitting shell that holds the URL. It is kept secret."""
    command: list[Argument] = []
    """A program and its arguments, run without a shell on the daemon's host, with that JSON on stdin."""


class Resources(Table):
    accelerator: Literal["auto", "cpu", "gpu", "npu"] = "auto"
    """`auto` is `gpu` where the daemon has one, and otherwise `npu` where it has one of those."""
    nodes: Count = 1
    """Machines."""
    devices_per_node: Count = 1
    """GPUs or NPUs that train; on a CPU, trainer processes."""
    cpus: Auto | Count = "auto"
    """Cores on each node, shared by its workers. `auto` is one per device, and for a CPU run, all that the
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
    name: Annotated[str, *name_pattern(r"^\w[\w.+-]{0,63}$")] = "run"
    """Up to 64 letters, digits and `._+-`. The default is the recipe file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1
    """Keys the order of rows and every sampled token."""
    model: Model
    data: Data = Data()
    algorithm: Algorithm = Grpo()
    plugin: Plugin = Plugin()
    teacher: list[Teacher] = []
    rollout: Rollout = Rollout()
    reward: list[Reward] = []
    train: Train = Train()
    lora: Lora = Lora()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    tool: list[Tool] = []
    episode: Episode = Episode()
    sandbox: Sandbox = Sandbox()
    priming: Priming = Priming()
    guard: list[Guard] = []
    recovery: Recovery = Recovery()
    notify: Notify = Notify()
    tracking: Tracking = Tracking()
    resources: Resources = Resources()
    env: Env = Env()

    @model_validator(mode="after")
    def _keys_agree(self, info: ValidationInfo) -> Self:
        if info.context and info.context.get("unchecked"):
            return self
        from rlctl.recipe_rules import require_agreement

        require_agreement(self)
        return self

    @property
    def steps(self) -> int:
        """Of a recipe that is being run, whose epochs have been turned into steps. For `rft`, 0 is no cap."""
        return self.train.steps or 0

    @property
    def primed_steps(self) -> int:
        return self.priming.steps if self.priming.data else 0

    @property
    def is_deterministic(self) -> bool:
        """`train.deterministic`, with `auto` decided for an accelerator."""
        if self.train.deterministic == "auto":
            return self.resources.accelerator == "gpu" and self.rollout.true_on_policy is not False
        return self.train.deterministic

    @property
    def eval_temperature(self) -> float:
        return self.rollout.temperature if self.eval.temperature is None else self.eval.temperature

    @property
    def replies_at_once(self) -> int:
        """The most that one step samples together."""
        replies, algorithm = self.rollout.prompts_per_step * self.rollout.samples_per_prompt, self.algorithm
        return replies * (
            len(algorithm.task_types) * algorithm.attempts if isinstance(algorithm, SelfPlay) else 1
        )

    @property
    def plays_itself(self) -> bool:
        return isinstance(self.algorithm, SelfPlay)

    @property
    def runs_code(self) -> bool:
        """Whether it needs the sandbox."""
        return self.plays_itself or any(one.type == "code" for one in (*self.reward, *self.tool))

    @property
    def has_environment(self) -> bool:
        return any(tool.type == "environment" for tool in self.tool)

    @property
    def trains(self) -> bool:
        return not isinstance(self.algorithm, Evaluation)

    @property
    def is_supervised(self) -> bool:
        """Whether it trains on the replies in the data, and on no others."""
        return isinstance(self.algorithm, Sft | Dpo)

    @property
    def is_on_policy(self) -> bool:
        return isinstance(self.algorithm, PolicyGradient | Sdpo)

    @property
    def samples(self) -> bool:
        return not self.is_supervised or bool(self.reward and self.data.eval)

    @property
    def replies_read(self) -> int:
        """How many replies of its own a training row must have."""
        if isinstance(self.algorithm, Rft):
            return int(self.algorithm.original_replies != "ignore")
        return self.is_supervised + isinstance(self.algorithm, Dpo)

    @property
    def scorers(self) -> dict[str, Teacher | ModelReward]:
        """The other models that workers hold, each named by its place in the recipe."""
        rewards = {f"reward.{n}": one for n, one in enumerate(self.reward) if isinstance(one, ModelReward)}
        return {**{f"teacher.{index}": one for index, one in enumerate(self.teacher)}, **rewards}

    @property
    def samples_in_trainers(self) -> bool:
        """Whether each trainer's process samples too, from a whole copy of the policy."""
        return self.samples and "policy" not in self.pools

    @property
    def pools(self) -> dict[str, Engine | ModelReward]:
        """The models that have processes of their own, by name. `policy` stands for the samplers."""
        models = {**({"policy": self.rollout} if self.samples else {}), **self.scorers}
        return {
            name: one
            for name, one in models.items()
            if one.devices_per_node or (isinstance(one, Engine) and one.is_server)
        }

    @property
    def workers_per_node(self) -> int:
        """Devices; on a CPU, shares of its cores."""
        return self.resources.devices_per_node + sum(one.devices_per_node for one in self.pools.values())

    @property
    def secret_names(self) -> list[str]:
        keys = [reward.key_secret for reward in self.reward if reward.type == "judge"]
        return [
            *self.env.secrets,
            *filter(None, [self.notify.webhook_secret, self.sandbox.key_secret, *keys]),
            *[WANDB_KEY] * self.tracking.uses_wandb_server,
        ]

    @property
    def reward_names(self) -> list[str]:
        return [reward.name or reward.type for reward in self.reward]

    @property
    def process_reward(self) -> str | None:
        """The name of the reward that gives rejection sampling its process score."""
        typed = (
            name for name, one in zip(self.reward_names, self.reward, strict=True) if one.type == "process"
        )
        return (
            (self.algorithm.process_reward or next(typed, None)) if isinstance(self.algorithm, Rft) else None
        )

    def teacher_of(self, columns: dict[str, str]) -> str | None:
        """The name of a row's teacher."""
        fits = (not one.key or columns[self.data.teacher_key] in one.key for one in self.teacher)
        return next((f"teacher.{index}" for index, fit in enumerate(fits) if fit), None)
