"""Reads a LoRA adapter in peft's format, and stores it as a checkpoint with a `[lora]` table."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlctl.config.schema.lora import Lora
from rlctl.engine.models import shards
from rlctl.engine.models.files import read_json
from rlctl.engine.models.lora import Adapter, moe_parameters
from rlctl.engine.models.meta_model import decoder_prefixes, meta_model
from rlctl.engine.models.starting_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rlctl.errors import BadInput, describe
from rlctl.run import checkpoints
from rlctl.run.plan import CheckpointKind, ModelInfo

_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("trainable_token_indices", "modules_to_save", "arrow_config", "kasa_config", "monteclora_config"),
)
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""The others, such as PiSSA, change the base model's weights too."""
_FIX = "Merge it into its base model with peft's `merge_and_unload`, and use that model."


def import_adapter(folder: Path, base: ModelInfo, target: Path, base_key: str) -> CheckpointKind:
    """Write the adapter as the checkpoint `target`. An adapter that would compute otherwise is refused.

    `base_key` is the key with which the user can name another base model.
    """
    config = read_json(folder / ADAPTER_CONFIG)
    _require_plain_lora(folder, config)
    model = meta_model(Path(base.folder), base.trusted)
    prefixes = decoder_prefixes(model, Path(base.folder))
    stored = _read_factors(folder, prefixes)
    try:
        parameters = [name.removesuffix(".weight") for name in config.get("target_parameters") or ()]
        lora = Lora(
            rank=config["r"],
            alpha=config["lora_alpha"],
            targets=[*_linear_targets(model, stored), *sorted(parameters)],
            rslora=bool(config.get("use_rslora")),
            rank_pattern=_in_text_model(config.get("rank_pattern") or {}, prefixes),
            alpha_pattern=_in_text_model(config.get("alpha_pattern") or {}, prefixes),
        )
        is_native = base.is_native or bool(parameters)
        with torch.device("meta"):  # peft would otherwise allocate each factor for a moment
            adapter = Adapter(model, lora, is_native=is_native)
    except (AttributeError, KeyError, TypeError, ValueError, BadInput) as error:
        cause = error.cause if isinstance(error, BadInput) else describe(error)
        raise BadInput(str(folder), f"the adapter cannot be applied ({cause:.300})", _FIX) from None

    factors = {}
    for name, expected in adapter.parameters().items():
        factor = stored.pop(name.replace(".default.", "."), None)
        if factor is None or factor.shape != expected.shape:
            cause = f"it has no tensor of shape {list(expected.shape)} for {name}"
            raise BadInput(str(folder), cause, f"Name the adapter's base model with --set {base_key}=MODEL.")
        factors[name] = factor.float()
    if stored:
        raise BadInput(str(folder), f"{min(stored)!r:.200} is no LoRA factor of a layer of this model", _FIX)
    partial = target.with_name("partial")
    partial.mkdir(parents=True)
    file = f"{checkpoints.WEIGHTS}-0.safetensors"
    checkpoints.publish(
        partial, target, checkpoints.Manifest(0, {}, None, {file: shards.write(partial / file, factors)})
    )
    return CheckpointKind(lora.model_dump(), is_native)


def _linear_targets(model: nn.Module, stored: dict[str, Tensor]) -> list[str]:
    """Name the linear layers that have factors, whichever list or regular expression chose them.

    The end of a name stands for its layers if all of them are adapted, and if it could not mean an expert.
    """
    linear = {path for path, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    adapted = {name.partition(".lora_")[0] for name in stored} & linear
    ambiguous = {path.rpartition(".")[2] for path in linear - adapted}
    if moe_parameters(model):
        ambiguous |= {path.rpartition(".")[2] for path in adapted if ".self_attn." not in path}
    endings = {path: path.rpartition(".")[2] for path in adapted}
    return sorted({path if ending in ambiguous else ending for path, ending in endings.items()})


def _in_text_model(patterns: dict[str, Any], prefixes: tuple[str, str] | None) -> dict[str, Any]:
    """Make patterns for a multimodal model's layers match the same layers of its text model."""
    if not prefixes:
        return patterns
    patterns = {pattern.removeprefix(prefixes[1]): value for pattern, value in patterns.items()}
    if any("language_model" in pattern for pattern in patterns):
        raise ValueError("a rank or alpha pattern names the multimodal model's language_model")
    return patterns


def _require_plain_lora(folder: Path, config: dict[str, Any]) -> None:
    variants = [key for key in _VARIANTS if config.get(key)]
    if config.get("peft_type") != "LORA":
        variants.append("peft_type")
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        variants.append("init_lora_weights")
    if variants:
        setting = f"{variants[0]} = {config.get(variants[0])!r:.80}"
        raise BadInput(str(folder), f"rlctl takes only plain LoRA, and this adapter has {setting}", _FIX)


def _read_factors(folder: Path, prefixes: tuple[str, str] | None) -> dict[str, Tensor]:
    """Return the tensors by their names in the text model. `prefixes` come from `decoder_prefixes`."""
    path = folder / ADAPTER_WEIGHTS
    try:
        stored = load_file(path)
    except Exception as error:
        cause = f"it is missing or damaged ({describe(error)})"
        raise BadInput(str(path), cause, "Copy it again. Only safetensors files are read.") from None
    factors = {name.removeprefix("base_model.model."): tensor for name, tensor in stored.items()}
    if prefixes:
        factors = {name.replace(prefixes[1], prefixes[0], 1): tensor for name, tensor in factors.items()}
    return factors
