"""Decides which quantised models rlctl reads, and which of a model's layers a run keeps quantised."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlctl.engine.models import files
from rlctl.errors import BadInput

CONFIG_KEY = "quantization_config"


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = config.get(CONFIG_KEY) or (config.get("text_config") or {}).get(CONFIG_KEY) or {}
    return settings if isinstance(settings, dict) else {"quant_method": "unnamed"}


def _method(config: Mapping[str, Any]) -> str | None:
    settings = _settings(config)
    return str(settings.get("quant_method", "unnamed")) if settings else None


def is_mxfp4(folder: Path) -> bool:
    """Say whether a model is gpt-oss in MXFP4. Other families lay that format out in other ways."""
    config = files.read_json(folder / "config.json")
    return _method(config) == "mxfp4" and config.get("model_type") == "gpt_oss"


def stored_scheme(folder: Path) -> str | None:
    """Return `nf4`, `fp4` or `int8` if a model's files are in a format of bitsandbytes."""
    config = files.read_json(folder / "config.json")
    if _method(config) != "bitsandbytes":
        return None
    settings = _settings(config)
    return "int8" if settings.get("load_in_8bit") else str(settings.get("bnb_4bit_quant_type", "fp4"))


def require_library(place: str) -> None:
    if not importlib.util.find_spec("bitsandbytes"):
        cause = "quantised weights need bitsandbytes, which is not installed"
        raise BadInput(place, cause, "Install rlctl's extra: pip install 'rlctl[quantization]'")


def require_readable(folder: Path) -> None:
    """Refuse a causal LM whose weights rlctl could not dequantise."""
    if stored_scheme(folder):
        require_library("model.path")
    elif not is_mxfp4(folder):
        require_unquantised(folder)


def require_unquantised(folder: Path) -> None:
    if method := _method(files.read_json(folder / "config.json")):
        raise BadInput(
            "model.path",
            f"its weights are quantised ({method:.40}), and rlctl reads only a causal language model in "
            "the formats of bitsandbytes, and gpt-oss's MXFP4",
            "Use the unquantised model.",
        )


def require_updatable(folder: Path, engine: str) -> None:
    """Refuse a policy whose weights a server could not replace. A teacher's weights are never replaced."""
    if scheme := "MXFP4" if is_mxfp4(folder) else stored_scheme(folder):
        raise BadInput(
            "rollout.engine",
            f"{engine} would hold the model in {scheme}, and could not take the unquantised weights "
            "that rlctl sends it",
            'Set it to "native", or start from an unquantised copy of the model, such as an export.',
        )


def linear_weights(model: Any) -> dict[str, Any]:
    """Return the weights that transformers has bitsandbytes quantise: of each linear layer but lm_head."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    lm_head = model.get_output_embeddings()
    return {
        f"{path}.weight": module.weight
        for path, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module is not lm_head
    }


def count_quantisable(model: Any, folder: Path) -> int:
    """Count the parameters that a run can keep quantised, without the files of the weights."""
    skipped = _settings(files.read_json(folder / "config.json")).get("llm_int8_skip_modules") or ()
    return sum(
        weight.numel()
        for name, weight in linear_weights(model).items()
        if not any(f".{module}." in f".{name}" for module in skipped)
    )
