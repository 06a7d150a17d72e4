"""Reads a LoRA adapter in peft's format, and stores it as a checkpoint that a worker merges as it loads."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlctl.config.schema.lora import Lora
from rlctl.engine.models import shards
from rlctl.engine.models.files import read_json
from rlctl.engine.models.lora import Adapter
from rlctl.engine.models.meta_model import decoder_prefixes, meta_model
from rlctl.errors import BadInput, describe
from rlctl.run import checkpoints
from rlctl.run.plan import ModelInfo, ServedCheckpoint

_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""The others, such as PiSSA, change the base model's weights too."""
_FIX = "Merge it into its base model with peft's `merge_and_unload`, and serve that model."


def import_adapter(folder: Path, base: ModelInfo, target: Path) -> ServedCheckpoint:
    """Write the adapter as the checkpoint `target`. An adapter that would be merged wrongly is refused."""
    config = read_json(folder / "adapter_config.json")
    _require_plain_lora(folder, config)
    model = meta_model(Path(base.folder), base.trusted)
    stored = _read_factors(folder, decoder_prefixes(model, Path(base.folder)))
    linear = {path for path, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    parameters = [name.removesuffix(".weight") for name in config.get("target_parameters") or ()]
    layers = {name.partition(".lora_")[0] for name in stored} & linear
    try:
        rank, alpha = int(config["r"]), float(config["lora_alpha"])
        lora = Lora(rank=rank, alpha=max(1, round(alpha)), targets=[*sorted(layers), *parameters])
        with torch.device("meta"):  # peft would otherwise allocate each factor for a moment
            adapter = Adapter(model, lora, is_native=bool(parameters))
    except (KeyError, TypeError, ValueError, BadInput) as error:
        cause = error.cause if isinstance(error, BadInput) else describe(error)
        raise BadInput(str(folder), f"the adapter cannot be applied ({cause:.300})", _FIX) from None
    correction = alpha / lora.alpha * (rank**0.5 if config.get("use_rslora") else 1)

    factors = {}
    for name, expected in adapter.parameters().items():
        factor = stored.pop(name.replace(".default.", "."), None)
        if factor is None or factor.shape != expected.shape:
            cause = f"it has no tensor of shape {list(expected.shape)} for {name}"
            raise BadInput(str(folder), cause, "Name the adapter's base model with --set model.path=MODEL.")
        factors[name] = factor.float() * (correction if ".lora_B." in name else 1)
    if stored:
        raise BadInput(str(folder), f"{min(stored)!r:.200} is no LoRA factor of a layer of this model", _FIX)
    partial = target.with_name("partial")
    partial.mkdir(parents=True)
    file = f"{checkpoints.WEIGHTS}-0.safetensors"
    checkpoints.publish(
        partial, target, checkpoints.Manifest(0, {}, None, {file: shards.write(partial / file, factors)})
    )
    return ServedCheckpoint(lora.model_dump(), is_native=bool(parameters))


def _require_plain_lora(folder: Path, config: dict[str, Any]) -> None:
    variants = [key for key in _VARIANTS if config.get(key)]
    if config.get("peft_type") != "LORA":
        variants.append("peft_type")
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        variants.append("init_lora_weights")
    if variants:
        setting = f"{variants[0]} = {config.get(variants[0])!r:.80}"
        raise BadInput(str(folder), f"only plain LoRA is served, and this adapter has {setting}", _FIX)


def _read_factors(folder: Path, prefixes: tuple[str, str] | None) -> dict[str, Tensor]:
    """Return the tensors by their names in the text model. `prefixes` come from `decoder_prefixes`."""
    path = folder / "adapter_model.safetensors"
    try:
        stored = load_file(path)
    except Exception as error:
        cause = f"it is missing or damaged ({describe(error)})"
        raise BadInput(str(path), cause, "Copy it again. Only safetensors files are read.") from None
    factors = {name.removeprefix("base_model.model."): tensor for name, tensor in stored.items()}
    if prefixes:
        factors = {name.replace(prefixes[1], prefixes[0], 1): tensor for name, tensor in factors.items()}
    return factors
