"""A model's files: where they are, which revision they are, and what their configuration says."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec

from rlctl.errors import BadInput, RlctlError, describe
from rlctl.plan import ModelPlan, Shape
from rlctl.recipe import Model

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_TUNED_TYPES = ("llama", "qwen2", "qwen3")


def locate(model: Model) -> tuple[Path, str | None]:
    """The model's folder and revision. A hub model is downloaded, all but its weights."""
    if model.path.startswith("run:"):
        raise BadInput("model.path", "a run cannot be named here", "Use `rlctl export`, and give the folder.")
    local = model.path.startswith("/")
    folder = Path(model.path) if local else _download(model, weights=False)
    if not (folder / "config.json").is_file():
        cause = "has no config.json" if folder.is_dir() else "is not a folder"
        raise BadInput("model.path", f"{folder} {cause}", "Give a folder that `save_pretrained` wrote.")
    if local:
        _check_weights(folder)
    return folder, None if local else folder.name


def fetch_weights(name: str, model: ModelPlan) -> ModelPlan:
    """Download a hub model's weights, unless they are here already."""
    folder = Path(model.folder)
    try:
        _check_weights(folder)
    except BadInput:
        _check_weights(_download(Model(path=name, revision=model.revision), weights=True))
    return msgspec.structs.replace(model, fingerprint=fingerprint(folder))


def _download(model: Model, weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    patterns = [*_SMALL_FILES, "model*.safetensors"] if weights else _SMALL_FILES
    try:
        with contextlib.nullcontext() if weights else disable_progress_bars():
            folder = snapshot_download(
                model.path, revision=model.revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise BadInput(
            "model.path",
            f"{model.path!r} is no folder here, and the hub did not give it ({cause})",
            "Check the name. For a gated model, export HF_TOKEN; with no network, give a local folder.",
        ) from None
    return Path(folder)


def _check_weights(folder: Path) -> None:
    from safetensors import safe_open

    index = folder / "model.safetensors.index.json"
    try:
        names = (
            json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
        )
        for name in sorted(set(names)):
            safe_open(folder / name, "numpy")
    except Exception as error:
        raise BadInput(
            "model.path",
            f"the weights in {folder} are missing or damaged ({describe(error)})",
            "Copy or download them again. Only safetensors files are read.",
        ) from None


def fingerprint(folder: Path) -> str:
    """Tells a folder's weights from others, by sizes and by samples: hashing all would take minutes."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for part in range(64):
                file.seek(size * part // 64)
                digest.update(file.read(2**14))
    return digest.hexdigest()[:32]


def require_unchanged(model: ModelPlan) -> None:
    if fingerprint(Path(model.folder)) != model.fingerprint:
        raise RlctlError(
            "model.path",
            f"the weights in {model.folder} are gone or changed since the run was submitted",
            "Put them back: a run needs its starting model to resume and to export.",
        )


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if tokenizer.encode("a b 1", add_special_tokens=False):
            return tokenizer
        cause = "it has no vocabulary"
    except Exception as error:
        cause = describe(error).splitlines()[0]
    raise BadInput(
        "model.path", f"no tokenizer loads from {folder} ({cause})", "Save the model's tokenizer beside it."
    )


def survey(folder: Path, revision: str | None, tokenizer: Any) -> tuple[ModelPlan, int | None]:
    """What a model is, and how many positions it has, without reading its weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:
        raise BadInput(
            "model.path",
            f"transformers cannot build a causal language model from it ({describe(error).splitlines()[0]})",
            "Use a decoder-only model that the installed transformers knows.",
        ) from None
    if getattr(config, "quantization_config", None):
        raise BadInput("model.path", "quantised weights cannot be trained", "Use the unquantised model.")
    text: Any = model.config.get_text_config()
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
    obstacle = why_not_tuned(model.config)
    plan = ModelPlan(
        folder=str(folder),
        revision=revision,
        fingerprint=fingerprint(folder),
        architecture=type(model).__name__,
        shape=shape,
        stop_tokens=_stop_tokens(folder, text, tokenizer),
        tuned=not obstacle,
        path_reason=obstacle or f"{config.model_type} with full attention in every layer",
    )
    return plan, getattr(text, "max_position_embeddings", None)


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
    generation = folder / "generation_config.json"
    named = [
        json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None,
        getattr(config, "eos_token_id", None),
        tokenizer.eos_token_id,
    ]
    tokens = {token for entry in named for token in (entry if isinstance(entry, list) else [entry])}
    return sorted(token for token in tokens if token is not None and token < config.vocab_size)
