"""What an architecture declares, and how a transformers model is checked against that."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from rlctl.engine.kernels.activations import GLUS
from rlctl.engine.models.architectures.parts import Attention, GatedDeltaNet, GatedMLP, MixtureOfExperts
from rlctl.run.plan import LayerShape

QK_NORM = ("self_attn.q_norm", "self_attn.k_norm")


class LayerSpec(NamedTuple):
    """The parts of a decoder layer, and the paths of the RMSNorms before and after each."""

    mixer: Attention | GatedDeltaNet
    feed_forward: GatedMLP | MixtureOfExperts
    pre_norms: tuple[str, str] | tuple[()] = ("input_layernorm", "post_attention_layernorm")
    post_norms: tuple[str, str] | tuple[()] = ()
    """These come before the residual addition."""

    def shape(self, hidden: int) -> LayerShape:
        mixer, feed_forward = self.mixer, self.feed_forward
        norms = (4 + len(self.post_norms)) * hidden
        activations = mixer.activation_values(hidden) + feed_forward.activation_values(hidden) + norms
        transient = max(activations, mixer.transient_values(hidden), feed_forward.transient_values(hidden))
        sizes = {}
        if isinstance(mixer, Attention):
            sizes["kv_cache"] = 2 * mixer.kv_heads * mixer.head_dim
            sizes["heads"] = mixer.heads
        else:
            sizes["heads"] = mixer.value_heads
            sizes["conv_state"] = (mixer.conv_size - 1) * mixer.channels
            sizes["recurrent_state"] = mixer.value_heads * mixer.key_dim * mixer.value_dim
        if isinstance(feed_forward, MixtureOfExperts):
            sizes["experts"] = feed_forward.count
            sizes["expert_rows"] = 2 * feed_forward.top_k * hidden
            sizes["expert_weights"] = 3 * feed_forward.count * feed_forward.width * hidden
        return LayerShape(activations, transient, **sizes)


class Architecture(NamedTuple):
    layer: Callable[[Any, int], LayerSpec]
    """Describes a layer, given transformers' configuration of the text model and the layer's index."""
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    """The entries of the configuration's `layer_types` that `layer` knows."""
    norm_offset: float = 0.0
    """The RMSNorms scale by `norm_offset + weight`."""
    activation_key: str = "hidden_act"
    check_config: Callable[[Any], str] = lambda config: ""
    """Returns why a configuration is unsupported, for limits that the parts do not know of."""

    def layer_specs(self, config: Any) -> list[LayerSpec]:
        return [self.layer(config, index) for index in range(config.num_hidden_layers)]

    def layer_shapes(self, config: Any) -> tuple[LayerShape, ...]:
        counts = Counter(spec.shape(config.hidden_size) for spec in self.layer_specs(config))
        return tuple(msgspec.structs.replace(shape, count=count) for shape, count in counts.items())

    def describe(self, config: Any) -> str:
        """Say which parts the layers have, such as "full attention in every layer"."""
        specs = self.layer_specs(config)
        parts = Counter(part.name for part in (*(s.mixer for s in specs), *(s.feed_forward for s in specs)))
        return ", ".join(
            f"{name} in {'every layer' if count == len(specs) else f'{count} of {len(specs)} layers'}"
            for name, count in parts.items()
            if name
        )

    def why_unsupported(self, config: Any, layers: Sequence[Any]) -> str:
        """Return why the native kernels cannot run transformers' decoder layers, or "" if they can."""
        for layer_type in getattr(config, "layer_types", None) or ():
            if layer_type not in self.layer_types:
                return f"some layers use {layer_type}"
        if not getattr(config, "is_causal", True):
            return "its attention is bidirectional"
        if (activation := getattr(config, self.activation_key)) not in GLUS:
            return f"its activation is {activation}, and not one of {', '.join(GLUS)}"
        for spec, layer in zip(self.layer_specs(config), layers, strict=True):
            if reason := spec.mixer.why_unsupported(config):
                return reason
            norms = (f"{norm}.weight" for norm in (*spec.pre_norms, *spec.post_norms))
            used = {*spec.mixer.paths(), *spec.feed_forward.paths(), *norms}
            for name, _ in layer.named_parameters():
                if name not in used and name.rpartition(".")[0] not in used:
                    return f"its layers have {name}, which the native kernels would ignore"
        return self.check_config(config)


def dense_mlp(config: Any) -> GatedMLP:
    """Return Llama's MLP at a configuration's size."""
    return GatedMLP(config.intermediate_size, GLUS[config.hidden_act])


def window_of(config: Any, index: int) -> int | None:
    """Return a layer's sliding window, in a family whose `layer_types` say which layers have it."""
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None
