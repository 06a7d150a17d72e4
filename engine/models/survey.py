"""What a model is, read from its configuration and with no weights loaded."""

from pathlib import Path
from typing import Any

from rlctl.engine.models.files import fingerprint, read_json, stored_shapes
from rlctl.errors import BadInput, describe
from rlctl.plan import ModelPlan, Shape

_TUNED_TYPES = ("llama", "qwen2", "qwen3")


def _skeleton(folder: Path, kind: Any = None) -> Any:
    """The model with no weights in it."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            return (kind or AutoModelForCausalLM).from_config(config, trust_remote_code=False)
    except Exception as error:
        raise BadInput(
            "model.path",
            f"transformers cannot build a {'' if kind else 'causal language '}model from it "
            f"({describe(error).splitlines()[0]})",
            f"Use a {'' if kind else 'decoder-only '}model that the installed transformers knows.",
        ) from None


def survey(folder: Path, revision: str | None, tokenizer: Any, kind: Any = None) -> ModelPlan:
    """What a model is, without reading its weights. `kind` is its auto class, unless it is a causal one."""
    model = _skeleton(folder, kind)
    config = model.config
    if getattr(config, "quantization_config", None):
        raise BadInput("model.path", "quantised weights cannot be trained", "Use the unquantised model.")
    text: Any = config.get_text_config()
    hidden, heads = text.hidden_size, getattr(text, "num_attention_heads", 1)
    intermediate = getattr(text, "intermediate_size", None)
    shape = Shape(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        layers=text.num_hidden_layers,
        hidden=hidden,
        intermediate=intermediate if isinstance(intermediate, int) else 4 * hidden,
        heads=heads,
        kv_heads=getattr(text, "num_key_value_heads", None) or heads,
        head_dim=getattr(text, "head_dim", None) or hidden // heads,
        vocabulary=text.vocab_size,
    )
    obstacle = why_not_tuned(config)
    return ModelPlan(
        folder=str(folder),
        revision=revision,
        fingerprint=fingerprint(folder),
        architecture=type(model).__name__,
        shape=shape,
        positions=getattr(text, "max_position_embeddings", None),
        stop_tokens=_stop_tokens(folder, text, tokenizer),
        tuned=not obstacle,
        path_reason=obstacle or f"{config.model_type} with full attention in every layer",
    )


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


def _stop_tokens(folder: Path, config: Any, tokenizer: Any) -> list[int]:
    """Chat models often list their end-of-turn token in only one of these three places."""
    named = [
        read_json(folder / "generation_config.json").get("eos_token_id"),
        getattr(config, "eos_token_id", None),
        tokenizer.eos_token_id,
    ]
    tokens = {token for entry in named for token in (entry if isinstance(entry, list) else [entry])}
    return sorted(token for token in tokens if token is not None and token < config.vocab_size)


def check_tensors(folder: Path) -> None:
    """For the tuned path's models, whose tensors transformers loads under their stored names."""
    stored = {name.removeprefix("model."): shape for name, shape in stored_shapes(folder).items()}
    aliases: dict[Any, list[str]] = {}  # tied weights are stored under one of their names
    for name, parameter in _skeleton(folder).named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name.removeprefix("model."))
    for parameter, names in aliases.items():
        found = next((stored[name] for name in names if name in stored), "missing")
        if found != list(parameter.shape):
            raise BadInput(
                "model.path",
                f"config.json asks for {names[0]} of shape {list(parameter.shape)}, "
                f"and in the weights it is {found}",
                "Use a whole causal language model, with its own config.json.",
            )
