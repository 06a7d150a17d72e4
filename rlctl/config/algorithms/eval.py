"""The settings of a run that only evaluates."""

from typing import Literal

from rlctl.config.algorithms.base import TEMPLATE_EVAL_DATA, AlgorithmSettings, RunLength
from rlctl.config.schema.base_recipe import BaseRecipe


class EvalSettings(AlgorithmSettings):
    """Evaluates the model on `data.eval`, and trains nothing."""

    type: Literal["eval"]

    implementation = "rlctl.engine.algorithms.eval:EvaluationOnly"
    takes_agent = True
    template = {
        "data": TEMPLATE_EVAL_DATA,
        "rollout": {"max_response_tokens": 32},
        "reward": {"type": "math"},
        "eval": {"samples_per_prompt": 4},
    }
    reads = frozenset({"data.max_prompt_tokens"})
    alternatives = {"rollout.samples_per_prompt": "eval.samples_per_prompt", "data.train": "data.eval"}
    trains = False
    is_on_policy = False

    def run_length(self, recipe: BaseRecipe, rows: int, eval_rows: int) -> RunLength:
        return RunLength(0, eval_rows * recipe.eval.samples_per_prompt)
