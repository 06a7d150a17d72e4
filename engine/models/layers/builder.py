"""Builds what the parts of a model have in common: projections and RMSNorms.

These are not modules: they compute with the parameters of transformers' modules, so the names stay. FSDP
swaps the parameters of a module, so a part keeps the module and looks its parameters up in each call.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from rlctl.engine.kernels.matmul import Projection
from rlctl.engine.kernels.rowwise import NormSettings
from rlctl.engine.kernels.suites import Kernels


class PartBuilder:
    def __init__(self, kernels: Kernels, norms: NormSettings, projection_class: type[Projection]) -> None:
        self.kernels, self.norm_settings = kernels, norms
        self.projections: list[Projection] = []
        self._projection_class = projection_class

    def projection(self, owner: Any, *paths: str) -> Projection:
        projection = self._projection_class(*(owner.get_submodule(path) for path in paths))
        self.projections.append(projection)
        return projection

    def norm(self, owner: nn.Module, path: str) -> "RMSNorm":
        return RMSNorm(parameter(owner, f"{path}.weight"), self.kernels, self.norm_settings)


def parameter(owner: nn.Module, path: str) -> Callable[[], Tensor]:
    """Return a function that looks a parameter up."""
    module_path, _, name = path.rpartition(".")
    module = owner.get_submodule(module_path)
    return lambda: getattr(module, name)


class RMSNorm:
    def __init__(self, weight: Callable[[], Tensor], kernels: Kernels, settings: NormSettings) -> None:
        self.weight = weight
        self._kernels, self._settings = kernels, settings

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self.weight(), self._settings)

    def fused_add(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum."""
        return self._kernels.fused_add_rms_norm(x, residual, self.weight(), self._settings)
