"""With this folder on a run's PYTHONPATH, each of the run's processes gets the benchmarks' patches to rlctl.

A module is patched when it is imported. A fork server's children import rlctl anew, so they would lose a
patch that was made at start-up.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# These are imported now, because multiprocessing later gives a spawned process its parent's `sys.path`.
import random_weights
import scripted_lengths

_HOOKS = {
    "rlctl.engine.models.files": random_weights,
    "rlctl.engine.common.trajectory": scripted_lengths,
}
"""For a module of rlctl, the module in this folder that patches it."""


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _HOOKS[self.name].patch(module)


class _PatchingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _HOOKS else None
        if spec and spec.origin:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _PatchingFinder())
