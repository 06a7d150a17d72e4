"""Defines the plan: what checking a recipe found out, and all that a driver needs to run it."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rlctl.errors import BadInput, RlctlError, describe, too_new
from rlctl.run.layout import Layout
from rlctl.run.stored_recipe import with_absent_keys
from rlctl.system.resources import Demand

if TYPE_CHECKING:
    from rlctl.config.recipe import Recipe

FORMAT = 1
_LEFT_OUT = "(left out)"


class LayerShape(msgspec.Struct, frozen=True):
    """The sizes that decide the memory of one kind of decoder layer, as counts of values."""

    activations: int
    """What the backward pass needs saved, per token."""
    transient: int
    """What the backward pass needs in addition while it is in this layer, per token."""
    kv_cache: int = 0
    """What a token adds to the KV cache."""
    conv_state: int = 0
    """A sequence's convolution state, in a Gated DeltaNet layer."""
    recurrent_state: int = 0
    """A sequence's recurrent state in such a layer, which is always float32."""
    experts: int = 0
    expert_rows: int = 0
    """A token's copies for its experts, which torch's kernels save and Triton's do not."""
    expert_weights: int = 0
    heads: int = 0
    """The heads that context parallelism divides: the query heads, or Gated DeltaNet's value heads."""
    count: int = 1
    """How many of the model's layers are of this kind."""


class ModelShape(msgspec.Struct, frozen=True):
    """The sizes of a model that decide its memory."""

    parameters: int
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    in_use: int = 0
    """The parameters that FSDP holds unsharded at once: two layers, and all that is outside the layers."""
    adapter: int = 0
    """The parameters of the run's LoRA adapter."""
    layer_shapes: tuple[LayerShape, ...] = ()
    """The model's kinds of layer, if it has a native architecture."""
    quantisable: int = 0
    """The parameters that `model.quantization` applies to."""
    has_experts: bool = False

    @property
    def is_recurrent(self) -> bool:
        """Whether a layer keeps a recurrent state, as Gated DeltaNet does."""
        return any(layer.recurrent_state for layer in self.layer_shapes)


class ModelInfo(msgspec.Struct, frozen=True):
    folder: str
    revision: str | None
    """The hub's commit."""
    fingerprint: str
    architecture: str
    shape: ModelShape
    positions: int | None
    stop_tokens: list[int]
    is_native: bool = msgspec.field(name="tuned")
    """Whether the model runs on the native kernels. Other models take the transformers fallback."""
    path_reason: str
    """Why the model does or does not run on the native kernels."""
    trusted: bool = False
    """Whether the model's remote code may run."""


class Quantization(msgspec.Struct, frozen=True):
    """How a run holds its frozen weights."""

    scheme: str
    dtype: str
    """The compute dtype, from which the weights are quantised."""


class SourceRun(msgspec.Struct, frozen=True):
    """The run whose weights another run starts from."""

    run: str
    dir: str
    which: str
    """A step, `best`, or empty for the newest."""
    lora: dict[str, Any] = {}
    """The source run's `[lora]` table. With a rank, its checkpoints hold only an adapter."""
    is_native: bool = False
    """Whether the source run used the native kernels."""
    quantization: Quantization | None = None


class CheckpointKind(msgspec.Struct, frozen=True):
    """Says how a checkpoint applies to the weights below it."""

    lora: dict[str, Any]
    """The `[lora]` table that it was trained with. With a rank, the checkpoint holds only an adapter."""
    is_native: bool
    quantization: Quantization | None = None


class Serving(msgspec.Struct, frozen=True):
    """The endpoint of a run that `rlctl serve` or `rlctl chat` has made."""

    model: str
    """The name by which clients ask for the model."""
    port: int
    checkpoints: list[CheckpointKind]
    """They are applied in order, and `RunFolder.served_checkpoint` has their files."""


class LayoutChange(msgspec.Struct, frozen=True):
    """The layout keys that `rlctl resume --set` has changed, with their new and their previous values."""

    values: dict[str, Any]
    previous: dict[str, Any]
    by: str


class DroppedRows(msgspec.Struct, frozen=True):
    """Rows that were left out for one reason."""

    split: str
    reason: str
    count: int
    places: list[str]
    """The file and row of the first few."""


class Span(msgspec.Struct, frozen=True):
    """A span of a training sequence."""

    text: str
    trained: bool


class Inputs(msgspec.Struct, frozen=True, kw_only=True):
    """What the check found out about the data and the model. A fork inherits it."""

    rows: int
    eval_rows: int
    eval_sets: dict[str, int] = {}
    """The number of rows in each named evaluation set."""
    dropped: list[DroppedRows]
    prompt_key: str
    answer_key: str | None
    completion_keys: list[str] = msgspec.field(name="reply_keys", default_factory=list)
    prompt: str
    """The first training prompt, as the model sees it."""
    first_row: str = ""
    """With an agent, which makes its own prompts: the first row as JSON, cut short if it is long."""
    completions: list[str] = msgspec.field(name="replies", default_factory=list)
    """The text of every turn that the row trains on, in order."""
    sequences: list[list[Span]] = []
    """Every sequence that the first row trains on. For `dpo`, the chosen and then the rejected."""
    longest_prompt_tokens: int
    longest_example_tokens: int = 0
    """The greatest length of a prompt together with its row's completion."""
    model: ModelInfo
    source: SourceRun | None
    adapter: CheckpointKind | None = None
    """If `model.path` is a peft adapter, the checkpoint that `RunFolder.start` holds."""
    base_model: str = ""
    """If the run starts from an adapter or a run, the `model.path` of the model below that."""
    continues_adapter: bool = False
    """Whether the starting adapter is trained further. If not, it is merged into the model."""
    data_sha256: dict[str, str]
    """The hash of each data file. A file from the hub is named with its commit."""
    rendered_at: str = ""
    """The time that the chat template is given, throughout the run."""
    tools: list[str] = []
    """The names of the tools that the model can call."""
    tool_format: str = "hermes"
    """The syntax of the model's tool calls, by its name in `engine/chat/tool_formats`."""
    column_names: list[str] = []
    """The columns that the rows have between them, if the recipe has a Python reward."""

    @property
    def start_kind(self) -> CheckpointKind | None:
        """The checkpoint in `RunFolder.start`, if the run starts from an adapter or from another run."""
        source = self.source
        return CheckpointKind(source.lora, source.is_native, source.quantization) if source else self.adapter


class Plan(Inputs, frozen=True, kw_only=True, dict=True):
    format: int = FORMAT
    name: str
    steps: int
    completions_per_step: int = msgspec.field(name="replies_per_step")
    max_tokens_per_step: int
    updates_per_step: int
    trial_reward: float | None
    """The reward that the first row's own answer got."""
    demand: Demand
    layout: Layout | None = None
    """The layout that the check expects. The run itself resolves `train.sharding` when it first starts."""
    memory_bytes: int
    """The memory per device for weights, optimizer state and the longest sequence's activations."""
    other_memory_bytes: dict[str, int] = {}
    """The memory per device of each pool; and under `host`, a node's offloaded trainer state."""
    disk_bytes: int
    scorers: dict[str, ModelInfo] = {}
    """Teachers and reward models, by their place in the recipe."""
    draft_model: str | None = None
    """The folder of the draft model for speculative decoding."""
    sandbox: str = ""
    """The kind of sandbox that the check found, if the run needs a sandbox."""
    real_tokens: int = 0
    """The size of the tokenizer's vocabulary. A model's lm_head may be padded beyond it."""
    serving: Serving | None = None
    """If this is set, the run serves its model, and neither trains nor evaluates it."""
    layout_changes: list[LayoutChange] = []
    """The changes of layout, oldest first. The recipe and `demand` are those after the newest."""
    notes: list[str]
    versions: dict[str, str]
    recipe_table: dict[str, Any] = msgspec.field(name="recipe")
    """The recipe as it is stored and sent. Code reads `recipe`."""

    @cached_property
    def recipe(self) -> "Recipe":
        """The recipe as it was submitted, in its newest layout, and without live edits."""
        from rlctl.config.recipe import Recipe  # `rlctl ls` imports this module, and pydantic is slow to load

        try:
            return Recipe.model_validate(self.recipe_table)
        except ValueError as error:
            raise RlctlError(
                f"the plan of {self.name}",
                f"this version of rlctl does not know its recipe: {describe(error):.300}",
                "If rlctl was upgraded or edited, restart the daemon with `rlctl daemon stop`.",
            ) from None

    def require_not_serving(self, place: str) -> None:
        """Refuse to treat a run that serves a model as a run with weights and a recipe of its own."""
        if self.serving:
            fix = "Name the run or the model that it serves. To change a setting, serve the model again."
            raise BadInput(place, f"this run only serves {self.serving.model}", fix)

    @property
    def starts_from_checkpoint(self) -> bool:
        """Whether the run's starting weights differ from those in its model's folder."""
        return bool(self.start_kind or (self.serving and self.serving.checkpoints))

    @property
    def quantization(self) -> Quantization | None:
        model = self.recipe.model
        return Quantization(model.quantization, model.dtype) if model.is_quantized else None

    @property
    def checkpoint_kind(self) -> CheckpointKind:
        return CheckpointKind(self.recipe.lora.model_dump(), self.model.is_native, self.quantization)

    @property
    def checkpoints_need_start(self) -> bool:
        """Whether the run's checkpoints hold an adapter for weights that are not in its model's folder."""
        return bool(self.start_kind and self.recipe.lora.rank and not self.continues_adapter)

    @property
    def longest_sequence(self) -> int:
        return self.max_tokens_per_step // self.completions_per_step

    @classmethod
    def read(cls, path: Path) -> "Plan":
        fields = msgspec.json.decode(path.read_bytes())
        if fields.get("format") != FORMAT:
            raise too_new(path)
        fields["recipe"] = with_absent_keys(fields["recipe"])
        return msgspec.convert(fields, cls)


def shareable(recipe: dict[str, Any]) -> dict[str, Any]:
    """Mask a recipe for other users: variables, hooks and a reward's arguments can hold URLs and keys."""

    def hidden(table: dict[str, Any]) -> dict[str, Any]:
        masks = {key: dict.fromkeys(table[key], _LEFT_OUT) for key in ("kwargs", "options") if key in table}
        return table | masks | ({"url": _LEFT_OUT} if table.get("url") else {})

    shown = {key: value for key, value in recipe.items() if key not in ("env", "notify", "tracking")}
    shown |= {key: [hidden(table) for table in recipe[key]] for key in ("reward", "tool") if key in recipe}
    if len(command := recipe.get("agent", {}).get("command", ())) > 1:
        shown["agent"] = recipe["agent"] | {"command": [command[0], _LEFT_OUT]}
    return shown | {key: hidden(recipe[key]) for key in ("sandbox", "plugin") if key in recipe}
