"""Opens a worker's device, and builds, loads and probes the models on it."""

from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch

from rlctl.config.schema.lora import Lora
from rlctl.engine import devices
from rlctl.engine.kernels import matmul
from rlctl.engine.models import exactness, shards
from rlctl.engine.models.bnb import QuantisedWeight
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.tiling import sizes_to_tile
from rlctl.engine.models.weight_source import Overlay, WeightSource, split_off_adapter, starting_overlays
from rlctl.engine.parallel.replica import ONE_RANK, Replica
from rlctl.engine.trainer import offload
from rlctl.engine.trainer.placement import Placement
from rlctl.run.checkpoints import WEIGHTS
from rlctl.run.plan import ModelInfo, Plan

M = TypeVar("M", bound=LanguageModel)
_PROBE_TOKENS = 8


class InferenceModels:
    """The models that generate or teach. They can wait in host memory while a server runs."""

    def __init__(self, device: torch.device) -> None:
        self.loaded: dict[str, LanguageModel] = {}
        self.is_offloaded = False
        self._device = device

    def on_device(self, name: str) -> LanguageModel:
        """Return a model, after moving all the models back to the device if they were offloaded."""
        if self.is_offloaded:
            for model in self.loaded.values():
                offload.move(model, self._device)
                model.fuse_projections()
            self.is_offloaded = False
        return self.loaded[name]

    def offload(self) -> None:
        self.is_offloaded = True
        for model in self.loaded.values():
            offload.move(model, torch.device("cpu"))


class ModelLoader:
    def __init__(self, plan: Plan) -> None:
        recipe = plan.recipe
        self.plan, self.recipe = plan, recipe
        self.start: Path | None = None
        """A checkpoint whose weights replace those of the starting model."""
        self.why_inexact = exactness.why_not_exact(plan, recipe)
        wants_fastest = self.why_inexact and not exactness.why_exact_is_impossible(plan.model, recipe)
        threads = plan.demand.each.cpus // recipe.workers_per_node
        self.device = devices.open_device(
            recipe.resources.accelerator, threads, recipe.is_deterministic, exact=not wants_fastest
        )
        self.dtype: torch.dtype = getattr(torch, recipe.model.dtype)
        master_dtype = getattr(torch, recipe.train.master_dtype)
        self.placement = Placement(
            self.device.torch, self.dtype, master_dtype, on_host="parameters" in recipe.train.offload
        )
        self.models = InferenceModels(self.device.torch)
        self._replicas: dict[str, Replica] = {}

    def join_replica(self, name: str) -> None:
        """Share a model with the neighboring ranks. The whole process group must call this together."""
        from rlctl.engine.parallel.replica_layout import join_replica  # it imports DTensor, which is slow

        engine = self.recipe.teachers.get(name, self.recipe.rollout)
        self._replicas[name] = join_replica(engine, self.device.torch, self.dtype)

    def replica(self, name: str) -> Replica:
        """Return this worker's part in the replica of a model that generates or teaches."""
        return self._replicas.get(name, ONE_RANK)

    def sampler_model(self) -> LanguageModel:
        """Build this worker's part of the policy that is sampled, on the meta device."""
        return self.replica("policy").split(self.meta_model(LanguageModel))

    def model_info(self, name: str) -> ModelInfo:
        """Any name but a teacher's or a reward model's stands for the policy or a copy of it."""
        return self.plan.scorers.get(name, self.plan.model)

    @cached_property
    def _overlays(self) -> tuple[list[Overlay], Overlay | None]:
        return split_off_adapter(self.plan, starting_overlays(self.plan, self.start))

    @cached_property
    def starting_weights(self) -> WeightSource:
        """The weights of the starting model, without `starting_adapter`."""
        return WeightSource(self.plan.model, self._overlays[0])

    @property
    def starting_adapter(self) -> Overlay | None:
        return self._overlays[1]

    @cached_property
    def quantised_weights(self) -> dict[str, QuantisedWeight]:
        """The weights that stay quantised. All of the device's copies of the policy share them."""
        quantization = self.plan.quantization
        return self.starting_weights.quantised(quantization, self.device.torch) if quantization else {}

    def meta_model(self, kind: type[M], lora: Lora | None = None) -> M:
        """Build a model of the policy's architecture on the meta device.

        An adapter cannot be merged into quantised weights, so each quantised model has an adapter of its own.
        """
        dtype, weights = self.recipe.model.dtype, self.quantised_weights
        if weights:
            lora = self.starting_adapter.lora if self.starting_adapter else self.recipe.lora
        exact = not self.why_inexact
        model = kind(self.plan.model, self.device, dtype, exact=exact, lora=lora, quantised=weights)
        for name, layer in model.quantised.items():
            layer.quantised = weights[name]
        return model

    def load_starting_weights(self, model: LanguageModel) -> None:
        self.starting_weights.fill(model.base_parameters(), model.base_buffers())
        for parameter, values in model.initial_values(self.recipe.seed):
            shards.put(parameter, values)
        if model.adapter and self.starting_adapter:
            shards.read(self.starting_adapter.folder, WEIGHTS, model.adapter.parameters())

    @torch.no_grad()
    def probe(self, model: LanguageModel, *, samples: bool = True) -> set[matmul.MatmulSize]:
        """Find the matmul sizes that need fixed tiles to be batch-invariant, and tile them in sampling.

        Sampling is batch-invariant even in a run that is not exactly on-policy, unless the recipe asked for
        the fastest GPU kernels.
        """
        if not model.is_native:
            model.probe_head(_PROBE_TOKENS)
        probed = model.projections if samples and not (model.triton and self.why_inexact) else []
        tiled = sizes_to_tile(probed, torch.empty(0, dtype=self.dtype, device=self.device.torch))
        for projection in model.projections:
            projection.tiled_in_sampling = projection.size in tiled
        return tiled

    def describe_kernels(self) -> str:
        """Say for the log whether the policy runs on the native kernels, and why."""
        info, recipe = self.plan.model, self.recipe
        if not info.is_native:
            return f"{info.architecture} uses the transformers fallback: {info.path_reason}"
        paged = recipe.generates and not recipe.rollout.is_server
        features = ["packed training", "paged sampling"] if paged else ["packed training"]
        if paged and recipe.rollout.ranks_per_replica > 1:
            features[-1] += f" on replicas of {recipe.rollout.ranks_per_replica} devices"
        if devices.runs_triton(self.device.accelerator, recipe.model.dtype, info.shape.head_dim):
            has_graphs = paged and recipe.rollout.expert_parallel == 1
            features.append("Triton kernels and CUDA graphs" if has_graphs else "Triton kernels")
        else:
            features.append("torch's kernels")
        return f"{info.architecture} uses the native kernels ({', '.join(features)}): {info.path_reason}"
