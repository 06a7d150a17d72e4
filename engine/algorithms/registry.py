"""Finds an algorithm's class from its declaration. The registry itself is `config/algorithms/registry.py`."""

import pkgutil

from rlctl.config.algorithms.base import AlgorithmSettings
from rlctl.engine.algorithms.base import Algorithm


def algorithm_class(settings: AlgorithmSettings) -> type[Algorithm]:
    implementation: type[Algorithm] = pkgutil.resolve_name(settings.implementation)
    return implementation
