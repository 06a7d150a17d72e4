"""What an inference worker needs of the policy, and the policy of a worker that does not train."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.workers.interface import LoadReport
from rlctl.engine.workers.parts.loader import ModelLoader


class Policy(Protocol):
    def load(self, settings: MemorySettings) -> LoadReport:
        """Load the policy. If this worker samples, add the sampler's model to `ModelLoader.models`."""

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each parameter, unsharded and in the compute dtype, as transformers' modules hold it. All
        ranks must iterate together."""

    def configure(self, settings: MemorySettings) -> None:
        """Apply new memory settings to training."""

    def set_sampling(self, sampling: bool) -> None:
        """Merge a LoRA adapter for sampling, or undo that for anything else."""


class FrozenPolicy(Policy):
    """The policy of an evaluation or of a rollout worker, which only weight sync changes."""

    def __init__(self, loader: ModelLoader, *, samples: bool) -> None:
        """If other workers sample, no model is loaded, and `parameters` reads the model's files."""
        self._loader, self._samples = loader, samples

    def load(self, settings: MemorySettings) -> LoadReport:
        loader = self._loader
        if self._samples:
            model = loader.placement.frozen(loader.sampler_model())
            loader.models.loaded["policy"] = model
            loader.load_starting_weights(model)
            loader.probe(model)
        lines = [loader.describe_kernels(), f"{loader.recipe.resources.ranks} x {loader.device.name()}"]
        return LoadReport([] if loader.recipe.rollout.is_server else lines, exact=False)

    def configure(self, settings: MemorySettings) -> None:
        """A frozen policy has no training to configure."""

    def set_sampling(self, sampling: bool) -> None:
        """A frozen policy has no adapter to merge."""

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        loader = self._loader
        if not self._samples or loader.replica("policy").is_split:
            return ((name, weight.to(loader.dtype)) for name, weight in loader.starting_weights.parameters())
        model = loader.models.loaded["policy"]
        return ((name, weight.detach()) for name, weight in model.hf.named_parameters())
