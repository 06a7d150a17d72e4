"""The recipe: every key that describes a run. `config.validate` checks the rules that span its tables."""

from rlctl.config.algorithms.grpo import GrpoSettings
from rlctl.config.algorithms.registry import ALGORITHM_TYPES, AnyAlgorithm
from rlctl.config.schema.base_recipe import BaseRecipe
from rlctl.config.schema.engine import Engine
from rlctl.rewards.model import ModelReward

_ALGORITHM_LIVE_KEYS = dict.fromkeys(
    f"algorithm.{key}" for settings in ALGORITHM_TYPES.values() for key in settings.editable_keys
)
LIVE_KEYS = (
    *("train.lr", "train.min_lr", "train.steps", "train.micro_batch_tokens", "train.profile_steps"),
    *_ALGORITHM_LIVE_KEYS,
    *("rollout.temperature", "rollout.max_batch_size", "eval.every_steps"),
    *("checkpoint.every_steps", "checkpoint.every_minutes", "checkpoint.keep"),
    *("recovery.retries", "recovery.backoff_seconds", "recovery.hang_minutes"),
)
"""The keys that can be edited while a run is going."""


class Recipe(BaseRecipe):
    algorithm: AnyAlgorithm = GrpoSettings()

    @property
    def completions_per_step(self) -> int:
        return self.algorithm.completions_per_step(self)

    @property
    def needs_sandbox(self) -> bool:
        has_code = any(reward.needs_tests or reward.needs_gym_problem for reward in self.reward)
        return has_code or any(tool.type == "code" for tool in self.tool) or self.algorithm.needs_sandbox

    @property
    def has_seeded_tasks(self) -> bool:
        """Whether the run lacks its data file, so that its environment or agent makes tasks from seeds."""
        algorithm = self.algorithm
        needs_no_rows = self.makes_own_tasks and not (algorithm.is_supervised or algorithm.makes_own_prompts)
        return needs_no_rows and not (self.data.train if algorithm.trains else self.data.eval)

    @property
    def generates(self) -> bool:
        """Whether the run generates completions, for training or for evaluation."""
        return not self.algorithm.is_supervised or bool(self.reward and self.data.eval)

    @property
    def is_colocated(self) -> bool:
        """Whether each train worker also generates, from an unsharded copy of the policy."""
        return self.generates and "policy" not in self.pools

    @property
    def pools(self) -> dict[str, Engine | ModelReward]:
        """The models that have workers of their own, by name. `policy` stands for the rollout workers."""
        models: dict[str, Engine | ModelReward] = {"policy": self.rollout} if self.generates else {}
        models.update(self.scorers)
        return {
            name: model
            for name, model in models.items()
            if model.devices_per_node or (isinstance(model, Engine) and model.is_server)
        }

    def ranks_per_replica(self, model: str) -> int:
        """The number of workers that hold one copy of `policy` for sampling, or of a scorer."""
        engine = self.rollout if model == "policy" and self.generates else self.teachers.get(model)
        return engine.ranks_per_replica if engine else 1

    @property
    def workers_per_node(self) -> int:
        """The devices that the run takes on each node. On a CPU, workers share the cores equally."""
        return self.resources.devices_per_node + sum(pool.devices_per_node for pool in self.pools.values())
