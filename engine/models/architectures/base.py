"""What an architecture declares, and how a transformers model is checked against that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlctl.engine.models.architectures.parts import Part, RMSNorm, TokenMixer


class LayerSpec(NamedTuple):
    """The parts of a pre-norm decoder layer."""

    mixer: TokenMixer
    feed_forward: Part
    mixer_norm: Part = RMSNorm("input_layernorm")
    feed_forward_norm: Part = RMSNorm("post_attention_layernorm")


class Architecture(NamedTuple):
    model_class: str
    """The name of transformers' causal LM class, which a plan stores as `ModelInfo.architecture`."""
    layer_types: Mapping[str, LayerSpec]
    """A layer for each supported entry of the configuration's `layer_types`."""
    final_norm: Part = RMSNorm("norm")
    check_config: Callable[[Any], str] = lambda config: ""
    """Returns why a configuration is unsupported, for limits that the parts do not know of."""

    def layer_specs(self, config: Any) -> list[LayerSpec]:
        return [self.layer_types[layer_type] for layer_type in _layer_types(config)]

    def why_unsupported(self, config: Any, layers: Sequence[Any]) -> str:
        """Return why the native kernels cannot run transformers' decoder layers, or "" if they can."""
        for layer_type in _layer_types(config):
            if layer_type not in self.layer_types:
                name = "sliding-window attention" if layer_type == "sliding_attention" else layer_type
                return f"some layers use {name}"
        for spec, layer in zip(self.layer_specs(config), layers, strict=True):
            for part in spec:
                if reason := part.why_unsupported(config):
                    return reason
            used = {module for part in spec for module in part.modules()}
            for name, _ in layer.named_parameters():
                if name.rpartition(".")[0] not in used:
                    return f"its layers have {name}, which the native kernels would ignore"
        return self.check_config(config)


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
