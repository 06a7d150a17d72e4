"""The registry of algorithms. To add an algorithm, add its settings to `AnyAlgorithm`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from rlctl.config.algorithms.base import AlgorithmSettings
from rlctl.config.algorithms.distill import DistillSettings
from rlctl.config.algorithms.dpo import DpoSettings
from rlctl.config.algorithms.eval import EvalSettings
from rlctl.config.algorithms.grpo import GrpoSettings
from rlctl.config.algorithms.ppo import PpoSettings
from rlctl.config.algorithms.rft import RftSettings
from rlctl.config.algorithms.sdpo import SdpoSettings
from rlctl.config.algorithms.selfplay import SelfPlaySettings
from rlctl.config.algorithms.sft import SftSettings
from rlctl.fields import tables_by_type

AnyAlgorithm = Annotated[
    GrpoSettings
    | PpoSettings
    | DistillSettings
    | SdpoSettings
    | SelfPlaySettings
    | SftSettings
    | DpoSettings
    | RftSettings
    | EvalSettings,
    Field(discriminator="type"),
    BeforeValidator(lambda given: {"type": "grpo"} | given if isinstance(given, dict) else given),
]
ALGORITHM_TYPES: dict[str, type[AlgorithmSettings]] = tables_by_type(AnyAlgorithm)
