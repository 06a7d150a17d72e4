"""LoRA adapters. peft injects the adapter into a model, and computes the update of each weight."""

import hashlib
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn

from rlctl.config.schema.lora import Lora
from rlctl.engine.kernels.low_rank import LoraFactors, lora_matmul
from rlctl.engine.kernels.matmul import Projection
from rlctl.engine.kernels.moe.inputs import ExpertWeights
from rlctl.engine.models import library_internals, shards
from rlctl.engine.models.meta_model import omitted_modules
from rlctl.errors import BadInput, describe
from rlctl.run.checkpoints import WEIGHTS

_ADAPTER_NAME = "default"


def base_name(name: str) -> str:
    """Return a tensor's name in the base model. peft moves each layer that it adapts one level down."""
    return name.replace(".base_layer", "")


def _merged_weight(layer: Any) -> Tensor:
    """Merge a layer's update into its weight. The trainer and every sampler merge here, for the same bits."""
    weight: Tensor = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
    if weight.dim() == 2:
        delta: Tensor = layer.get_delta_weight(_ADAPTER_NAME)
        return weight + delta
    return _merged_experts(weight, *layer.get_delta_factors(_ADAPTER_NAME))


def _merged_experts(weight: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    if weight.is_cuda and weight.dtype == torch.bfloat16:  # `baddbmm` would copy the weights first
        from rlctl.engine.kernels.moe.triton_merge import merge

        return merge(weight, left, right, scale)
    return torch.baddbmm(weight, left, right, alpha=scale)


def moe_parameters(model: nn.Module) -> list[str]:
    """Name the weights of the experts and the routers, which transformers does not keep in linear layers."""
    names = []
    for path, module in model.named_modules():
        if hasattr(module, "is_transposed"):  # transformers gives this attribute to a module of experts
            names += [f"{path}.{name}" for name, weight in module.named_parameters() if weight.dim() == 3]
        elif type(module).__name__.endswith("TopKRouter") and hasattr(module, "weight"):
            names.append(f"{path}.weight")
    return names


def _parameter_endings(target: str) -> list[str]:
    """Return how the name of a weight may end, if `target` refers to that weight."""
    return [f"{target}.weight", target, re.sub(r"\b(gate|up)_proj$", "gate_up_proj", target)]


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _peft_targets(moe_names: list[str], targets: list[str]) -> dict[str, Any]:
    """Return peft's settings for the targets. By itself, peft finds the experts of a few families only."""
    if not targets:
        endings = {".".join(name.split(".")[-2:]) for name in moe_names}
        return {"target_modules": "all-linear", "target_parameters": sorted(endings) or None}
    modules, endings = [], set()
    for target in targets:
        matching = {
            ending
            for ending in _parameter_endings(target)
            if any(_ends_with(name, ending) for name in moe_names)
        }
        endings |= matching
        if f"{target}.weight" not in matching:  # peft refuses a router as a module
            modules.append(target)
        if matching - {f"{target}.weight", target}:
            halves = [re.sub(r"(gate|up)_proj$", half, target) for half in ("gate_proj", "up_proj")]
            if not set(halves) <= set(targets):
                cause = f"the experts keep {' and '.join(halves)} in one tensor"
                raise BadInput("lora.targets", cause, "Name both, or neither.")
    return {"target_modules": modules, "target_parameters": sorted(endings) or None}


class _MergeModule(nn.Module):
    """Exposes `_merged_weight` as a forward pass, so that `functional_call` can substitute its tensors."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self) -> Tensor:
        return _merged_weight(self.layer)


class Adapter:
    def __init__(self, model: Any, settings: Lora, *, is_native: bool) -> None:
        """Adapt the model in place, and freeze the rest of it. The new parameters are on the meta device.

        On the native kernels, experts and routers can be targets. On the fallback, peft decides that.
        """
        import peft
        from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
        from transformers.pytorch_utils import Conv1D

        embeddings = [model.get_input_embeddings(), model.get_output_embeddings()]
        linear_names = {
            name.rpartition(".")[2]
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module not in embeddings
        }
        moe_names = moe_parameters(model) if is_native else []
        linear_names |= {name.removesuffix(".weight").rpartition(".")[2] for name in moe_names}
        fix = f"Leave it out to adapt them all, or choose among: {', '.join(sorted(linear_names))}."
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.rank,
            lora_alpha=int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,  # type: ignore[arg-type]
            use_rslora=settings.rslora,
            rank_pattern=dict(settings.rank_pattern),
            alpha_pattern=dict(settings.alpha_pattern),
            **_peft_targets(moe_names, settings.targets),
        )
        try:
            with warnings.catch_warnings(action="ignore"):  # peft warns of settings that it corrects itself
                self._peft = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
        except re.error as error:
            cause = f"the pattern {error.pattern!r:.200} is not a regular expression ({error.msg})"
            raise BadInput("lora", cause, "Fix it in lora.rank_pattern or lora.alpha_pattern.") from None
        except ValueError as error:
            raise BadInput("lora.targets", f"peft refuses them ({describe(error)[:200]})", fix) from None

        self._model = model
        full_names = {base_name(name): name for name, _ in model.named_parameters()}
        self._layers: dict[str, tuple[str, Any]] = {}
        self.targets: dict[str, str] = {}
        """Maps each adapted weight's name in the base model to its name in the adapted model."""
        for path, layer in model.named_modules():
            if isinstance(layer, LoraLayer):
                if not isinstance(layer, Linear | ParamWrapper) or layer.get_base_layer() in embeddings:
                    raise BadInput("lora.targets", f"{path} is not a linear layer of the decoder", fix)
                name = f"{base_name(path)}.{getattr(layer, 'parameter_name', 'weight')}"
                self._layers[name] = path, layer
                self.targets[name] = full_names[name]
        # A fallback run's stored targets may name layers of a vision tower, which is not built.
        if is_native or not omitted_modules(model):
            self._check_targets(settings.targets, fix)

    def _check_targets(self, targets: list[str], fix: str) -> None:
        """Refuse a target that matches nothing. peft is satisfied if any one target matches."""
        for target in targets:
            endings = [*_parameter_endings(target), *library_internals.fused_expert_names(target)]
            if not any(_ends_with(name, ending) for name in self.targets for ending in endings):
                raise BadInput("lora.targets", f"the model has no layer {target!r:.80}", fix)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: factor for name, factor in self._model.named_parameters() if ".lora_" in name}

    def initial_values(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each parameter with peft's initialization, keyed by the seed and the name alone."""
        for name, parameter in self.parameters().items():
            values = torch.zeros(parameter.shape)
            if ".lora_A." in name:
                key = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:8])
                nn.init.kaiming_uniform_(values, 5**0.5, generator=torch.Generator().manual_seed(key))
            yield parameter, values

    def set_enabled(self, enabled: bool) -> None:
        for _, layer in self._layers.values():
            layer.enable_adapters(enabled)
            for factor in (layer.lora_A, layer.lora_B):  # FSDP notes once, at its first pass, what is trained
                factor.requires_grad_(True)

    @contextmanager
    def off(self) -> Iterator[None]:
        self.set_enabled(False)
        try:
            yield
        finally:
            self.set_enabled(True)

    def factor_names(self, name: str) -> list[str]:
        """Return the names of the factors A and B that adapt a weight."""
        return [f"{self._layers[name][0]}.lora_{side}.{_ADAPTER_NAME}.weight" for side in "AB"]

    @torch.no_grad()
    def merged(self, name: str, weight: Tensor, factor: Callable[[str], Tensor]) -> Tensor:
        """Return a full weight plus its update. `factor` returns a full LoRA factor, given its name."""
        path, layer = self._layers[name]
        tensors = {key: factor(key) for key in self.factor_names(name)}
        tensors[self.targets[name]] = weight
        inner = {"layer" + key.removeprefix(path): tensor for key, tensor in tensors.items()}
        merged: Tensor = torch.func.functional_call(_MergeModule(layer), inner, tie_weights=False)
        return merged

    def read(self, checkpoint: Path) -> dict[str, Tensor]:
        factors = {name: torch.empty(factor.shape) for name, factor in self.parameters().items()}
        shards.read(checkpoint, WEIGHTS, factors)
        return factors

    def save(
        self,
        factors: dict[str, Tensor],
        folder: Path,
        base: str,
        revision: str | None,
        prefixes: tuple[str, str] | None,
    ) -> None:
        """Save the adapter in peft's format. `prefixes` come from `meta_model.decoder_prefixes`.

        With `prefixes`, each factor is stored under both names. The base model can be loaded whole or as its
        text model, and peft leaves a factor untrained if the file has it under the other name only.
        """
        config: Any = self._peft.peft_config[_ADAPTER_NAME]
        config.base_model_name_or_path, config.revision = base, revision
        if prefixes:  # without its prefix, a target matches in both models
            config.target_modules = {target.removeprefix(prefixes[0]) for target in config.target_modules}
            if config.target_parameters:
                config.target_parameters = [
                    name.removeprefix(prefixes[0]) for name in config.target_parameters
                ]
        if omitted := omitted_modules(self._model):  # a target such as q_proj would match in a vision tower
            config.exclude_modules = rf"(.*\.)?({'|'.join(omitted)})\..*"
        named = {f"base_model.model.{name}": tensor for name, tensor in factors.items()}
        self._peft.save_pretrained(str(folder), state_dict=named, save_embedding_layers=False)
        if prefixes:
            path = folder / "adapter_model.safetensors"
            old, new = (f"base_model.model.{prefix}" for prefix in prefixes)
            saved = load(path.read_bytes())
            renamed = {name.replace(old, new, 1): tensor.clone() for name, tensor in saved.items()}
            save_file(saved | renamed, path, metadata={"format": "pt"})


def active_factors(layer: Any) -> LoraFactors | None:
    if getattr(layer, "disable_adapters", True):
        return None
    name = _ADAPTER_NAME
    return LoraFactors(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])


class LoraProjection(Projection):
    """A projection whose layers may be peft's. It multiplies by their merged weights, as a sampler does."""

    def __call__(self, rows: Tensor) -> Tensor:
        layers: tuple[Any, ...] = self._layers
        updates = [active_factors(layer) for layer in layers]
        if not any(updates):
            return super().__call__(rows)
        with torch.no_grad():
            pairs = zip(layers, updates, strict=True)
            merged = [_merged_weight(layer) if update else layer.weight for layer, update in pairs]
        weights, biases = self._weights_and_biases()
        return lora_matmul(rows, self._is_tiled(), merged, biases, weights, updates)


def _unwrap(module: Any, name: str) -> tuple[Any, Any]:
    """Return transformers' module, and the enabled peft layer that adapts its parameter `name`, if any.

    peft wraps a module once for each parameter that it adapts.
    """
    adapting = None
    while hasattr(module, "base_layer"):
        if getattr(module, "parameter_name", "weight") == name and not module.disable_adapters:
            adapting = module
        module = module.base_layer
    return module, adapting


def base_module(module: nn.Module) -> nn.Module:
    """Return transformers' module, which peft may have wrapped."""
    base: nn.Module = _unwrap(module, "weight")[0]
    return base


def expert_weights(experts: nn.Module, name: str, bias_name: str | None, transposed: bool) -> ExpertWeights:
    """Look up one linear layer of a module of experts, which peft may have wrapped.

    `transposed` says that the parameter is [experts, in, out]. FSDP swaps the parameters of a module, so call
    this in each forward pass. With expert parallelism, the result has this rank's experts only.
    """
    base, layer = _unwrap(experts, name)
    weight, held = shards.held_rows(getattr(base, name))
    bias = shards.held_rows(getattr(base, bias_name))[0] if bias_name else None
    if layer is None:
        return ExpertWeights(weight.mT if transposed else weight, bias)
    left, right, scale = layer.get_delta_factors(_ADAPTER_NAME)
    if len(left) > len(weight):
        left, right = left[held], right[held]
    with torch.no_grad():
        merged = _merged_experts(weight, left, right, scale)
    if transposed:
        return ExpertWeights(weight.mT, bias, LoraFactors(left.mT, right.mT, scale), merged.mT)
    return ExpertWeights(weight, bias, LoraFactors(right, left, scale), merged)


def router_weight(router: nn.Module) -> tuple[Tensor, Tensor | None]:
    """Return a router's weight, with any LoRA update merged, and its bias. Both are differentiable."""
    base, layer = _unwrap(router, "weight")
    return base.weight if layer is None else _merged_weight(layer), getattr(base, "bias", None)
