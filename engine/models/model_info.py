"""What a model is, read from its configuration and with no weights loaded.

Building a model takes seconds of imports, so what that shows is cached, and this file imports no torch.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rlctl.config.schema.lora import Lora
from rlctl.engine.models import files
from rlctl.errors import BadInput
from rlctl.run.plan import ModelInfo, Shape
from rlctl.system import probe_cache

T = TypeVar("T")
_TUNED_TYPES = ("llama", "qwen2", "qwen3")


class _Findings(msgspec.Struct):
    """The part of a `ModelPlan` that takes the model's class to find out."""

    architecture: str
    shape: Shape
    positions: int | None
    eos_token_id: Any
    is_native: bool
    path_reason: str


def read_model_info(
    folder: Path, revision: str | None, tokenizer: Any, trusted: bool = False, kind: Any = None
) -> ModelInfo:
    """What a model is, without reading its weights. `kind` is its auto class, unless it is a causal one."""
    found = _remembered(
        "survey", folder, trusted, kind and kind.__name__, lambda: _examine(folder, trusted, kind)
    )
    findings = msgspec.convert(found, _Findings)
    return ModelInfo(
        folder=str(folder),
        revision=revision,
        fingerprint=files.fingerprint(folder, trusted),
        architecture=findings.architecture,
        shape=findings.shape,
        positions=findings.positions,
        stop_tokens=_stop_tokens(folder, findings, tokenizer),
        is_native=findings.is_native,
        path_reason=findings.path_reason,
        trusted=trusted,
    )


def _remembered(name: str, folder: Path, trusted: bool, causes: object, probe: Callable[[], T]) -> T:
    """For a probe that builds the model. A model's own code can depend on anything, so it is always run."""
    if trusted:
        return probe()
    configuration = probe_cache.contents(folder, "*config*.json")
    return probe_cache.cached_probe(
        name, [configuration, probe_cache.variables(*files.VARIABLES), causes], probe
    )


def _examine(folder: Path, trusted: bool, kind: Any) -> Any:
    """Returns `_Findings` as a JSON object."""
    from rlctl.engine.models.meta_model import meta_model

    model = meta_model(folder, trusted, kind)
    config = model.config
    if getattr(config, "quantization_config", None):
        raise BadInput("model.path", "quantised weights cannot be trained", "Use the unquantised model.")
    text: Any = config.get_text_config()
    hidden, heads = text.hidden_size, getattr(text, "num_attention_heads", 1)
    kinds = model._no_split_modules or ()
    layers = [_size(module) for module in model.modules() if type(module).__name__ in kinds]
    shape = Shape(
        parameters=_size(model),
        layers=text.num_hidden_layers,
        hidden=hidden,
        intermediate=_width(text),
        heads=heads,
        kv_heads=getattr(text, "num_key_value_heads", None) or heads,
        head_dim=getattr(text, "head_dim", None) or hidden // heads,
        vocabulary=text.vocab_size,
        in_use=max(0, _size(model) - sum(layers)) + sum(sorted(layers)[-2:]),
    )
    own_code = not type(model).__module__.startswith("transformers.")
    obstacle = "it comes with code of its own" if own_code else why_not_tuned(config)
    findings = _Findings(
        architecture=type(model).__name__,
        shape=shape,
        positions=getattr(text, "max_position_embeddings", None),
        eos_token_id=getattr(text, "eos_token_id", None),
        is_native=not obstacle,
        path_reason=obstacle or f"{config.model_type} with full attention in every layer",
    )
    return msgspec.to_builtins(findings)


def _size(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _width(config: Any) -> int:
    """Of a token's way through a layer's MLP. In a mixture, each of its experts also gets a copy of it."""

    def number(key: str) -> int:
        return value if isinstance(value := getattr(config, key, None), int) else 0

    dense, chosen = number("intermediate_size") or 4 * number("hidden_size"), number("num_experts_per_tok")
    expert = number("moe_intermediate_size") or dense
    shared = number("shared_expert_intermediate_size") or number("n_shared_experts") * expert
    return chosen * (expert + number("hidden_size")) + shared if chosen else dense


def why_not_tuned(config: Any) -> str:
    """What keeps a model off the tuned path; nothing if it can take it."""
    if config.model_type not in _TUNED_TYPES:
        return f"the tuned path serves {', '.join(_TUNED_TYPES)}, and this is {config.model_type}"
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        return "some layers use sliding-window attention"
    if (rope := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        return f"{rope} rotary embeddings depend on the longest sequence in the batch"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}, not silu"
    return ""


def _stop_tokens(folder: Path, findings: _Findings, tokenizer: Any) -> list[int]:
    """Chat models often list their end-of-turn token in only one of these three places."""
    named = [
        files.read_json(folder / "generation_config.json").get("eos_token_id"),
        findings.eos_token_id,
        tokenizer.eos_token_id,
    ]
    tokens = {token for entry in named for token in (entry if isinstance(entry, list) else [entry])}
    return sorted(token for token in tokens if token is not None and token < findings.shape.vocabulary)


def check_tensors(model: ModelInfo) -> None:
    """Whether the files have each of the model's tensors, in its shape."""
    folder = Path(model.folder)

    def compare() -> None:
        from rlctl.engine.models.weight_layout import WeightLayout

        WeightLayout(folder, model.trusted)

    _remembered("tensors", folder, model.trusted, files.stored_shapes(folder), compare)


def adapter_size(model: ModelInfo, lora: Lora) -> int:
    """The parameters of the adapter. This also checks its targets."""
    folder = Path(model.folder)

    def count() -> int:
        from rlctl.engine.models.lora import Adapter
        from rlctl.engine.models.meta_model import meta_model

        adapter = Adapter(meta_model(folder, model.trusted), lora)
        return sum(parameter.numel() for parameter in adapter.parameters().values())

    return _remembered("adapter", folder, model.trusted, lora.model_dump(), count)
