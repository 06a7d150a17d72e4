"""The settings of SFT, and what SFT shares with DPO."""

from typing import Literal

from rlctl.config.algorithms.base import (
    DATASET_KEYS,
    EXAMPLE_KEYS,
    REWARDED_TEMPLATE,
    TRAINING_KEYS,
    AlgorithmSettings,
    RunLength,
    steps_for,
)
from rlctl.config.schema.base_recipe import BaseRecipe


class SupervisedSettings(AlgorithmSettings):
    """The base class of the algorithms that train on completions from the data."""

    reads = TRAINING_KEYS | DATASET_KEYS | EXAMPLE_KEYS
    alternatives = {
        "rollout.prompts_per_step": "train.batch_size",
        "data.max_prompt_tokens": "data.max_example_tokens",
    }
    is_on_policy = False
    is_supervised = True

    @property
    def completions_per_row(self) -> int:
        return 2 if self.trains_on_pairs else 1

    @property
    def dpo_beta(self) -> float | None:
        """DPO's beta, or None for the SFT loss."""
        return None

    def needs_reward(self, recipe: BaseRecipe) -> bool:
        return False

    def run_length(self, recipe: BaseRecipe, rows: int, eval_rows: int) -> RunLength:
        train = recipe.train
        steps = train.steps or steps_for(rows * (train.epochs or 1), train.batch_size)
        return RunLength(steps, train.batch_size * self.completions_per_row)


class SftSettings(SupervisedSettings):
    """Supervised training on the assistant's tokens in the data."""

    type: Literal["sft"]

    implementation = "rlctl.engine.algorithms.supervised:Supervised"
    template = {
        "data": REWARDED_TEMPLATE["data"] | {"response_key": "answer"},
        "train": {"batch_size": 8, "epochs": 1, "lr": 1e-5},
    }
