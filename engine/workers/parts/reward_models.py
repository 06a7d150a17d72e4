"""The reward models on a worker's device."""

from rlctl.engine.profiling.phases import phase
from rlctl.engine.rewards import models
from rlctl.engine.workers.parts.loader import ModelLoader
from rlctl.engine.workers.rpc import Rpc
from rlctl.rewards.model import ModelReward
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput


class RewardModels:
    def __init__(self, loader: ModelLoader) -> None:
        self._loader = loader
        self._functions: dict[str, RewardFunction] = {}

    def load(self, name: str, settings: ModelReward) -> None:
        loader = self._loader
        self._functions[name] = models.load(
            settings, loader.model_info(name), loader.device.torch, loader.dtype
        )

    @Rpc("rewarding", stateless=True)
    @phase("rewarding")
    def reward(self, model: str, reward_input: RewardInput) -> RewardOutput:
        return self._functions[model](reward_input)
