"""A LoRA adapter: peft puts it into a model, and says what it adds to each weight."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn

from rlctl.config.schema.lora import Lora
from rlctl.engine.kernels.low_rank import LowRank, adapted_product
from rlctl.engine.kernels.matmul import Projection
from rlctl.engine.models import shards
from rlctl.errors import BadInput, describe
from rlctl.run.checkpoints import WEIGHTS

_NAME = "default"


def plain_name(name: str) -> str:
    """peft moves each layer that it adapts one level down."""
    return name.replace(".base_layer", "")


def _merged(layer: Any) -> Tensor:
    """The one place where a weight is merged, so that the trainer and every sampler get the same bits."""
    weight: Tensor = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
    delta: Tensor = layer.get_delta_weight(_NAME)
    return weight + delta


class _Merging(nn.Module):
    """For `functional_call`, which lends a module other tensors for the time of a forward pass."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self) -> Tensor:
        return _merged(self.layer)


class Adapter:
    def __init__(self, model: Any, settings: Lora) -> None:
        """It changes the model in place, and freezes all else. The new parameters have no memory yet."""
        import peft
        from peft.tuners.lora import Linear, LoraLayer, ParamWrapper

        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
        kinds = sorted(
            {name.rpartition(".")[2] for name, one in model.named_modules() if _is_matrix(one, ends)}
        )
        fix = f"Leave it out to adapt them all, or choose among: {', '.join(kinds)}."
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.rank,
            lora_alpha=settings.alpha,
            target_modules=settings.targets or "all-linear",
        )
        try:
            with warnings.catch_warnings(action="ignore"):  # of what it sets right itself
                self._peft = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
        except ValueError as error:
            raise BadInput("lora.targets", f"peft refuses them ({describe(error)[:200]})", fix) from None

        self._model, full_names = model, {plain_name(name): name for name, _ in model.named_parameters()}
        self._layers: dict[str, tuple[str, Any]] = {}
        self.targets: dict[str, str] = {}
        """For the plain name of each adapted weight, its name in the model now."""
        for path, layer in model.named_modules():
            if isinstance(layer, LoraLayer):
                if not isinstance(layer, Linear | ParamWrapper) or layer.get_base_layer() in ends:
                    raise BadInput("lora.targets", f"{path} is no linear layer of the model's body", fix)
                name = f"{plain_name(path)}.{getattr(layer, 'parameter_name', 'weight')}"
                self._layers[name], self.targets[name] = (path, layer), full_names[name]
        self._require_each(settings.targets, fix)

    def _require_each(self, targets: list[str], fix: str) -> None:
        """peft is content if any one of them matches. It finds experts by the names that their files use."""
        from peft.utils.transformers_weight_conversion import _MOE_TARGET_MODULE_MAPPING

        for target in targets:
            fused = [one[target] for one in _MOE_TARGET_MODULE_MAPPING.values() if target in one]
            endings = tuple(f".{one}" for one in (f"{target}.weight", target, *fused))
            if not any(f".{name}".endswith(endings) for name in self.targets):
                raise BadInput("lora.targets", f"the model has no layer {target!r:.80}", fix)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: one for name, one in self._model.named_parameters() if ".lora_" in name}

    def initial(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter with its first values. They are peft's, but keyed by the seed and the name alone."""
        for name, parameter in self.parameters().items():
            values = torch.zeros(parameter.shape)
            if ".lora_A." in name:
                key = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:8])
                nn.init.kaiming_uniform_(values, 5**0.5, generator=torch.Generator().manual_seed(key))
            yield parameter, values

    def switch(self, *, on: bool) -> None:
        for _, layer in self._layers.values():
            layer.enable_adapters(on)
            for factor in (layer.lora_A, layer.lora_B):  # FSDP notes once, at its first pass, what is trained
                factor.requires_grad_(True)

    @contextmanager
    def off(self) -> Iterator[None]:
        self.switch(on=False)
        try:
            yield
        finally:
            self.switch(on=True)

    @torch.no_grad()
    def merged(self, name: str, weight: Tensor, factor: Callable[[str], Tensor]) -> Tensor:
        """A whole weight, plus the product of whole factors, which are asked for by name."""
        path, layer = self._layers[name]
        lent = {key: factor(key) for key in (f"{path}.lora_{side}.{_NAME}.weight" for side in "AB")}
        lent[self.targets[name]] = weight
        inner = {"layer" + key.removeprefix(path): tensor for key, tensor in lent.items()}
        merged: Tensor = torch.func.functional_call(_Merging(layer), inner, tie_weights=False)
        return merged

    def read(self, checkpoint: Path) -> dict[str, Tensor]:
        factors = {name: torch.empty(one.shape) for name, one in self.parameters().items()}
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
        """In peft's format. `prefixes` are those of `skeleton.decoder_prefixes`.

        With `prefixes`, each factor is stored under both names. The base model can be loaded whole or as its
        text model, and peft leaves a factor untrained if the file has it under the other name only.
        """
        config: Any = self._peft.peft_config[_NAME]
        config.base_model_name_or_path, config.revision = base, revision
        if prefixes:  # without its prefix, a target matches in both models
            config.target_modules = {target.removeprefix(prefixes[0]) for target in config.target_modules}
        named = {f"base_model.model.{name}": tensor for name, tensor in factors.items()}
        self._peft.save_pretrained(str(folder), state_dict=named, save_embedding_layers=False)
        if prefixes:
            path = folder / "adapter_model.safetensors"
            old, new = (f"base_model.model.{prefix}" for prefix in prefixes)
            saved = load(path.read_bytes())
            renamed = {name.replace(old, new, 1): tensor.clone() for name, tensor in saved.items()}
            save_file(saved | renamed, path, metadata={"format": "pt"})


def _is_matrix(module: nn.Module, ends: list[nn.Module]) -> bool:
    is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    return is_linear and module not in ends


class AdaptedProjection(Projection):
    """Some of its layers may be peft's. It multiplies by their merged weights, as a sampler does."""

    def __call__(self, rows: Tensor) -> Tensor:
        layers: tuple[Any, ...] = self._layers
        updates = [
            None
            if getattr(one, "disable_adapters", True)
            else LowRank(one.lora_A[_NAME].weight, one.lora_B[_NAME].weight, one.scaling[_NAME])
            for one in layers
        ]
        if not any(updates):
            return super().__call__(rows)
        with torch.no_grad():
            merged = [
                _merged(one) if update else one.weight for one, update in zip(layers, updates, strict=True)
            ]
        weights, *biases = self._parameters()
        return adapted_product(rows, self._is_tiled(), merged, biases[0] if biases else [], weights, updates)
