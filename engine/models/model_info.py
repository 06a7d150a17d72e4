"""Reads a model's sizes and capabilities from its configuration, with no weights loaded.

Building a model takes seconds of imports, so the results are cached, and this module imports no torch.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rlctl.config.schema.lora import Lora
from rlctl.engine.models import files, library_internals, quantization
from rlctl.engine.models.architectures.registry import ARCHITECTURES
from rlctl.run.plan import ModelInfo, ModelShape
from rlctl.system import probe_cache

T = TypeVar("T")


class _Inspection(msgspec.Struct):
    """The part of a `ModelInfo` that needs the model to be built."""

    architecture: str
    shape: ModelShape
    positions: int | None
    eos_token_id: list[Any]
    """The entries of the configuration, and of its text model's configuration."""
    is_native: bool
    path_reason: str


def read_model_info(
    folder: Path, revision: str | None, tokenizer: Any, trusted: bool = False, kind: Any = None
) -> ModelInfo:
    """Describe a model without loading its weights. `kind` is its auto class, if it is not a causal LM."""
    inspection = _cached_inspection(folder, trusted, kind)
    return ModelInfo(
        folder=str(folder),
        revision=revision,
        fingerprint=files.fingerprint(folder, trusted),
        architecture=inspection.architecture,
        shape=inspection.shape,
        positions=inspection.positions,
        stop_tokens=_stop_tokens(folder, inspection, tokenizer),
        is_native=inspection.is_native,
        path_reason=inspection.path_reason,
        trusted=trusted,
    )


def inspected_again(model: ModelInfo) -> ModelInfo:
    """Decide anew whether a stored run's model can use the native kernels, which may serve it by now."""
    found = _cached_inspection(Path(model.folder), model.trusted, None)
    return msgspec.structs.replace(
        model, shape=found.shape, is_native=found.is_native, path_reason=found.path_reason
    )


def _cached_inspection(folder: Path, trusted: bool, kind: Any) -> _Inspection:
    causes = kind and kind.__name__
    table = _cached("model-info", folder, trusted, causes, lambda: _inspect(folder, trusted, kind))
    return msgspec.convert(table, _Inspection)


def _cached(name: str, folder: Path, trusted: bool, causes: object, probe: Callable[[], T]) -> T:
    """Cache a probe that builds the model. Custom code can depend on anything, so it is never cached."""
    if trusted:
        return probe()
    configuration = probe_cache.contents(folder, "*config*.json")
    variables = probe_cache.variables(*files.CLASS_VARIABLES)
    return probe_cache.cached_probe(name, [configuration, variables, causes], probe)


def _inspect(folder: Path, trusted: bool, kind: Any) -> Any:
    """Build the model on the meta device, and return an `_Inspection` as a JSON object."""
    from rlctl.engine.models.meta_model import meta_model

    model = meta_model(folder, trusted, kind)
    config = model.config
    text: Any = config.get_text_config()
    heads = getattr(text, "num_attention_heads", 1)
    layers = library_internals.decoder_layers(model)
    layer_sizes = sorted(_count_parameters(layer) for layer in layers)
    shape = ModelShape(
        parameters=_count_parameters(model),
        layers=text.num_hidden_layers,
        hidden=text.hidden_size,
        intermediate=_mlp_width(text),
        heads=heads,
        kv_heads=getattr(text, "num_key_value_heads", None) or heads,
        head_dim=getattr(text, "head_dim", None) or text.hidden_size // heads,
        vocabulary=text.vocab_size,
        in_use=max(0, _count_parameters(model) - sum(layer_sizes)) + sum(layer_sizes[-2:]),
        quantisable=quantization.count_quantisable(model, folder),
        has_experts=any(hasattr(module, "is_transposed") for module in model.modules()),
    )
    obstacle = _why_not_native(model)
    path_reason = obstacle
    if not obstacle:
        architecture = ARCHITECTURES[config.model_type]
        shape = msgspec.structs.replace(shape, layer_shapes=architecture.layer_shapes(text))
        path_reason = f"{config.model_type} with {architecture.describe(text)}"
    inspection = _Inspection(
        architecture=type(model).__name__,
        shape=shape,
        positions=getattr(text, "max_position_embeddings", None),
        eos_token_id=[getattr(part, "eos_token_id", None) for part in (config, text)],
        is_native=not obstacle,
        path_reason=path_reason,
    )
    return msgspec.to_builtins(inspection)


def _count_parameters(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _mlp_width(config: Any) -> int:
    """Return the intermediate size that a token uses. In an MoE, each active expert also copies it."""

    def size(key: str) -> int:
        value = getattr(config, key, None)
        return value if isinstance(value, int) else 0

    dense = size("intermediate_size") or 4 * size("hidden_size")
    active_experts = size("num_experts_per_tok")
    expert = size("moe_intermediate_size") or dense
    shared = size("shared_expert_intermediate_size") or size("n_shared_experts") * expert
    return active_experts * (expert + size("hidden_size")) + shared if active_experts else dense


def _why_not_native(model: Any) -> str:
    """Return why a model must take the transformers fallback, or "" if the native kernels can run it."""
    if not type(model).__module__.startswith("transformers."):
        return "it comes with code of its own"
    model_type = model.config.model_type
    if model_type not in ARCHITECTURES:
        return f"the native kernels serve {', '.join(ARCHITECTURES)}, and this is {model_type}"
    return ARCHITECTURES[model_type].why_unsupported(
        model.config.get_text_config(), model.get_decoder().layers
    )


def _stop_tokens(folder: Path, inspection: _Inspection, tokenizer: Any) -> list[int]:
    """Collect the stop tokens. Chat models often list their end-of-turn token in only one of three places."""
    named = [
        files.read_json(folder / "generation_config.json").get("eos_token_id"),
        *inspection.eos_token_id,
        tokenizer.eos_token_id,
    ]
    tokens = {token for entry in named for token in (entry if isinstance(entry, list) else [entry])}
    return sorted(token for token in tokens if token is not None and token < inspection.shape.vocabulary)


def check_tensors(model: ModelInfo) -> None:
    """Refuse a model whose files lack one of its tensors, or have it in another shape."""
    folder = Path(model.folder)

    def compare() -> None:
        from rlctl.engine.models.weight_layout import WeightLayout

        WeightLayout(folder, model.trusted)

    _cached("tensors", folder, model.trusted, files.stored_shapes(folder), compare)


def adapter_size(model: ModelInfo, lora: Lora) -> int:
    """Count the parameters of the LoRA adapter. This also checks its targets."""
    folder = Path(model.folder)

    def count() -> int:
        import torch

        from rlctl.engine.models.lora import Adapter
        from rlctl.engine.models.meta_model import meta_model

        with torch.device("meta"):  # peft would otherwise allocate each factor for a moment
            adapter = Adapter(meta_model(folder, model.trusted), lora, is_native=model.is_native)
        return sum(parameter.numel() for parameter in adapter.parameters().values())

    return _cached("adapter", folder, model.trusted, [lora.model_dump(), model.is_native], count)
