"""The parts that a decoder layer is made of, with their sizes. `models/layers/` has their forward passes.

A part names modules by their paths in transformers' decoder layer. A linear module's bias is used if the
module has one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from rlctl.engine.kernels.activations import Glu

_STATIC_ROPE_TYPES = ("default", "linear", "yarn", "llama3")
_DELTA_NET_HEAD_DIMS = (16, 32, 64, 128)


class Part(ABC):
    @property
    def name(self) -> str:
        """What `rlctl check` calls this part. A part without a name goes unmentioned."""
        return ""

    @abstractmethod
    def paths(self) -> tuple[str, ...]:
        """Return the paths of the parameters that this part uses, or of the modules that own them."""

    @abstractmethod
    def activation_values(self, hidden: int) -> int:
        """Count the values that the backward pass needs saved, per token."""

    def transient_values(self, hidden: int) -> int:
        """Count the values per token that the backward pass needs in addition, while it is in this part."""
        return self.activation_values(hidden)


class Rope(NamedTuple):
    """Rotary embeddings. transformers' module computes the angles, with any YaRN or Llama 3 scaling."""

    dim: int
    """How many of a head's values are rotated."""
    layer_type: str | None = None
    """Set if the family has other frequencies for each type of layer."""
    is_multimodal: bool = False
    """Whether positions have three axes (M-RoPE). For text, all three are the token's index."""


@dataclass(frozen=True)
class Attention(Part):
    """Causal grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None
    """With a sliding window, the number of tokens that a token attends to, counting itself."""
    qk_norm: tuple[str, str] | tuple[()] = ()
    """The RMSNorms of the queries and the keys, which come before RoPE."""
    qk_norm_spans_heads: bool = False
    """Whether each of those normalizes all of its heads together."""
    output_gate: bool = False
    """Whether each query head is followed by a gate, whose sigmoid scales that head's output."""
    sinks: str | None = None
    qkv_proj: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    o_proj: str = "self_attn.o_proj"

    @classmethod
    def from_config(cls, config: Any, **differences: Any) -> Self:
        """Return Llama's attention at a configuration's sizes, apart from `differences`."""
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        defaults = {"scale": head_dim**-0.5, "rope": Rope(head_dim)}
        return cls(heads, config.num_key_value_heads, head_dim, **defaults | differences)

    @property
    def name(self) -> str:
        return f"a sliding window of {self.window}" if self.window else "full attention"

    def paths(self) -> tuple[str, ...]:
        return *self.qkv_proj, self.o_proj, *self.qk_norm, *([self.sinks] if self.sinks else [])

    def activation_values(self, hidden: int) -> int:
        return ((5 if self.output_gate else 3) * self.heads + 4 * self.kv_heads) * self.head_dim

    def why_unsupported(self, config: Any) -> str:
        """Return why the kernels cannot serve this part of a configuration, or "" if they can."""
        if not self.rope:
            return ""
        parameters = config.rope_parameters
        parameters = parameters[self.rope.layer_type] if self.rope.layer_type else parameters
        rope_type, fraction = parameters["rope_type"], parameters.get("partial_rotary_factor", 1)
        if rope_type in ("dynamic", "longrope"):
            return f"{rope_type} RoPE depends on the longest sequence in the batch"
        if rope_type not in _STATIC_ROPE_TYPES:
            return f"its RoPE is {rope_type}, and not one of {', '.join(_STATIC_ROPE_TYPES)}"
        if int(self.head_dim * fraction) != self.rope.dim or self.rope.dim % 2:
            return f"its partial_rotary_factor is {fraction}"
        return ""


@dataclass(frozen=True)
class GatedDeltaNet(Part):
    """Linear attention: a short causal convolution, the gated delta rule, and a gated RMSNorm."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    in_proj: tuple[str, ...] = tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a"))
    out_proj: str = "linear_attn.out_proj"
    conv: str = "linear_attn.conv1d.weight"
    a_log: str = "linear_attn.A_log"
    dt_bias: str = "linear_attn.dt_bias"
    norm: str = "linear_attn.norm.weight"

    @property
    def name(self) -> str:
        return "Gated DeltaNet"

    @property
    def channels(self) -> int:
        """The queries, keys and values of a token, which the convolution runs over."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def paths(self) -> tuple[str, ...]:
        return *self.in_proj, self.out_proj, self.conv, self.a_log, self.dt_bias, self.norm

    def activation_values(self, hidden: int) -> int:
        return self.channels + self.value_heads * (3 * self.value_dim + 2)

    def transient_values(self, hidden: int) -> int:
        # A chunk of 64 tokens has a state, that state's gradient, and about four 64 x 64 matrices.
        chunk_values = self.key_dim * self.value_dim // 32 + 4 * 64
        return 2 * self.channels + self.value_heads * (4 * self.value_dim + 2 * self.key_dim + chunk_values)

    def why_unsupported(self, config: Any) -> str:
        if config.hidden_act != "silu":
            return f"its Gated DeltaNet's activation is {config.hidden_act}, not silu"
        for size in (self.key_dim, self.value_dim):
            if size not in _DELTA_NET_HEAD_DIMS:
                return f"its Gated DeltaNet has a head size of {size}, not 16, 32, 64 or 128"
        return ""


@dataclass(frozen=True)
class GatedMLP(Part):
    """A dense MLP: `down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    width: int
    glu: Glu
    gate_up_proj: tuple[str, str] = ("mlp.gate_proj", "mlp.up_proj")
    down_proj: str = "mlp.down_proj"

    def paths(self) -> tuple[str, ...]:
        return *self.gate_up_proj, self.down_proj

    def activation_values(self, hidden: int) -> int:
        return 4 * self.width


class SharedExpert(NamedTuple):
    """An MLP for every token, whose output is scaled by the sigmoid of the linear module `gate`."""

    mlp: GatedMLP
    gate: str


@dataclass(frozen=True)
class MixtureOfExperts(Part):
    """A softmax router, and gated MLPs whose weights are stacked in `gate_up_proj` and `down_proj`."""

    count: int
    top_k: int
    width: int
    glu: Glu
    normalize: bool = True
    """Whether the weights of a token's experts are scaled to add up to 1."""
    shared: SharedExpert | None = None
    transposed: bool = False
    """Whether the stacked weights are [experts, in, out]."""
    has_bias: bool = False
    router: str = "mlp.gate"
    experts: str = "mlp.experts"

    @property
    def name(self) -> str:
        return f"{self.count} experts ({self.top_k} active)"

    def paths(self) -> tuple[str, ...]:
        stacks = [f"{self.experts}.gate_up_proj", f"{self.experts}.down_proj"]
        biases = [f"{stack}_bias" for stack in stacks if self.has_bias]
        shared = (*self.shared.mlp.paths(), self.shared.gate) if self.shared else ()
        return self.router, *stacks, *biases, *shared

    def activation_values(self, hidden: int) -> int:
        shared = self.shared.mlp.activation_values(hidden) + hidden if self.shared else 0
        return self.top_k * (3 * self.width + 12) + 2 * self.count + shared

    def transient_values(self, hidden: int) -> int:
        return self.top_k * (hidden + 2 * self.width) + hidden
