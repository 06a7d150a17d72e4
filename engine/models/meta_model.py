"""Builds transformers models on the meta device, and allocates their parameters later."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

from rlctl.engine.models import quantization
from rlctl.engine.models.files import read_json, untrusted_code_error
from rlctl.errors import BadInput, describe
from rlctl.run.plan import ModelInfo

_VISION_MODULES = {"gemma3": ("vision_tower", "multi_modal_projector")}
"""By model type, the modules that transformers' causal LM includes, and that text never reaches."""


class _SkipMetaInit(TorchFunctionMode):
    """Skip the random initialisation of meta tensors, which stores nothing and takes half of a build."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.normal_, nn.init.kaiming_uniform_) and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def _build(folder: Path, trusted: bool, auto_class: Any) -> Any:
    if auto_class:  # transformers itself loads a reward model
        quantization.require_unquantised(folder)
    else:
        quantization.require_readable(folder)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        vars(config).pop(quantization.CONFIG_KEY, None)  # the module holds dequantised weights
        with _SkipMetaInit():
            model = (auto_class or AutoModelForCausalLM).from_config(
                config, trust_remote_code=trusted, dtype=torch.float32
            )
    except Exception as error:
        if not auto_class and not trusted and "trust_remote_code" in str(error):
            raise untrusted_code_error(folder) from None
        wanted, usable = ("model", "model") if auto_class else ("causal language model", "decoder-only model")
        raise BadInput(
            "model.path",
            f"transformers cannot build a {wanted} from it ({describe(error).splitlines()[0]})",
            f"Use a {usable} that the installed transformers knows.",
        ) from None
    if not auto_class:
        for name in omitted_modules(model):
            setattr(model.base_model, name, None)
    return model


def omitted_modules(model: Any) -> tuple[str, ...]:
    """Name the modules that a causal LM is built without, so that they take no memory and are not trained."""
    is_from_transformers = type(model).__module__.startswith("transformers.")
    return _VISION_MODULES.get(model.config.model_type, ()) if is_from_transformers else ()


def meta_model(folder: Path, trusted: bool, auto_class: Any = None) -> Any:
    """Build a model with names and shapes only. `auto_class` defaults to `AutoModelForCausalLM`."""
    with torch.device("meta"):
        return _build(folder, trusted, auto_class)


def decoder_prefixes(model: Any, folder: Path) -> tuple[str, str] | None:
    """Return the prefix of the decoder's parameters in `model`, and in the folder's multimodal model.

    Return None unless `model` is only the text model of the folder's architecture.
    """
    config = read_json(folder / "config.json")
    name = (config.get("architectures") or [""])[0]
    if config["model_type"] == model.config.model_type or not hasattr(transformers, name):
        return None
    with torch.device("meta"):
        composite = getattr(transformers, name)(AutoConfig.from_pretrained(folder, trust_remote_code=False))

    def prefix(root: Any) -> str:
        decoders = (path for path, module in root.named_modules() if type(module) is type(model.base_model))
        return f"{next(decoders)}."

    return prefix(model), prefix(composite)


def with_meta_parameters(info: ModelInfo) -> Any:
    """Build a model whose parameters are on the meta device. Its buffers are real, as most are in no file."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:  # so tied parameters stay tied
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        return _build(Path(info.folder), info.trusted, None)


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give the meta parameters of a model uninitialized memory on `device`."""
    for parameter in model.parameters():
        empty = torch.empty_like(parameter, device=device, memory_format=torch.contiguous_format)
        torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
    model.to(device)


def cast(model: nn.Module, frozen: torch.dtype, trained: torch.dtype) -> None:
    """Cast the parameters but not the buffers, since RoPE's frequencies must stay in float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(trained if parameter.requires_grad else frozen)
