"""Decides which quantised models can be trained: those in MXFP4, whose weights are dequantised on load."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlctl.engine.models import files
from rlctl.errors import BadInput

CONFIG_KEY = "quantization_config"


def _method(config: Mapping[str, Any]) -> str | None:
    settings = config.get(CONFIG_KEY) or (config.get("text_config") or {}).get(CONFIG_KEY)
    if not settings:
        return None
    return str(settings.get("quant_method", "unnamed")) if isinstance(settings, dict) else "unnamed"


def is_mxfp4(folder: Path) -> bool:
    """Say whether a model is gpt-oss in MXFP4. Other families lay that format out in other ways."""
    config = files.read_json(folder / "config.json")
    return _method(config) == "mxfp4" and config.get("model_type") == "gpt_oss"


def require_unquantised(folder: Path) -> None:
    if method := _method(files.read_json(folder / "config.json")):
        raise BadInput(
            "model.path",
            f"its weights are quantised ({method:.40}), and rlctl dequantises only gpt-oss's MXFP4",
            "Use the unquantised model.",
        )


def require_updatable(folder: Path, engine: str) -> None:
    """Refuse a policy whose weights a server could not replace. A teacher's weights are never replaced."""
    if is_mxfp4(folder):
        raise BadInput(
            "rollout.engine",
            f"{engine} would hold the model's experts in MXFP4, and could not take the unquantised weights "
            "that rlctl sends it",
            'Set it to "native", or start from an unquantised copy of the model, such as an export.',
        )
