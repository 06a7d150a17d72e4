"""Finds an algorithm's class from its declaration. The registry itself is `config/algorithms/registry.py`."""

import pkgutil
from typing import Any

from rlctl.config.algorithms.base import AlgorithmSettings
from rlctl.engine.algorithms.base import Algorithm


def algorithm_class(settings: type[AlgorithmSettings]) -> type[Algorithm[Any]]:
    implementation: type[Algorithm[Any]] = pkgutil.resolve_name(settings.implementation)
    return implementation
