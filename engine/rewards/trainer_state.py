"""The fields of transformers' `TrainerState` that a reward function in TRL's signature can read."""

import math
from typing import Any

from rlctl.config.recipe import Recipe


def trainer_state(
    recipe: Recipe, steps_done: int = 0, steps: int = 0, epochs_done: float = 0.0, epochs: float = 1.0
) -> dict[str, Any]:
    """Describe a run's progress. Like TRL, it counts optimizer steps. The defaults are for outside a run."""
    updates = recipe.train.total_updates_per_step

    def updates_in(count: int) -> int:
        warmup = min(count, recipe.sft_warmup_steps)  # each of these steps is one update
        return warmup + (count - warmup) * updates

    return {
        "global_step": updates_in(steps_done),
        "max_steps": updates_in(steps or recipe.steps or 1),
        "epoch": epochs_done,
        "num_train_epochs": max(1, math.ceil(epochs)),
        "logging_steps": updates,
        "eval_steps": recipe.eval.every_steps * updates,
        "is_local_process_zero": True,
        "is_world_process_zero": True,
    }
