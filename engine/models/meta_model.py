"""Building a transformers model with no weights in it."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

from rlctl.engine.models.files import read_json, untrusted_code
from rlctl.errors import BadInput, describe
from rlctl.run.plan import ModelInfo


class _SkipMetaInit(TorchFunctionMode):
    """Skip the random initialisation of meta tensors, which stores nothing and takes half of a build."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.normal_, nn.init.kaiming_uniform_) and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def _build(folder: Path, trusted: bool, kind: Any) -> Any:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        with _SkipMetaInit():
            return (kind or AutoModelForCausalLM).from_config(
                config, trust_remote_code=trusted, dtype=torch.float32
            )
    except Exception as error:
        if not kind and not trusted and "trust_remote_code" in str(error):
            raise untrusted_code(folder) from None
        raise BadInput(
            "model.path",
            f"transformers cannot build a {'' if kind else 'causal language '}model from it "
            f"({describe(error).splitlines()[0]})",
            f"Use a {'' if kind else 'decoder-only '}model that the installed transformers knows.",
        ) from None


def meta_model(folder: Path, trusted: bool, kind: Any = None) -> Any:
    """Names and shapes only. `kind` is its auto class, unless it is a causal one."""
    with torch.device("meta"):
        return _build(folder, trusted, kind)


def decoder_prefixes(model: Any, folder: Path) -> tuple[str, str] | None:
    """If `model` is only the text model of the folder's architecture: the prefix of the decoder's parameters
    in `model`, and their prefix in that architecture."""
    config = read_json(folder / "config.json")
    name = (config.get("architectures") or [""])[0]
    if config["model_type"] == model.config.model_type or not hasattr(transformers, name):
        return None
    with torch.device("meta"):
        whole = getattr(transformers, name)._from_config(
            AutoConfig.from_pretrained(folder, trust_remote_code=False)
        )

    def prefix(root: Any) -> str:
        decoders = (path for path, module in root.named_modules() if type(module) is type(model.base_model))
        return f"{next(decoders)}."

    return prefix(model), prefix(whole)


def hollow(plan: ModelInfo) -> Any:
    """Only its parameters are absent. Buffers are computed as usual, since most are in no file."""

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:  # which keeps tied ones tied
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(emptied):
        return _build(Path(plan.folder), plan.trusted, None)


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give a hollow model's parameters memory, with nothing in it yet."""
    for parameter in model.parameters():
        empty = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
    model.to(device)


def cast(model: nn.Module, frozen: torch.dtype, trained: torch.dtype) -> None:
    """Only parameters: the rotary frequencies are a buffer, and must stay float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(trained if parameter.requires_grad else frozen)
