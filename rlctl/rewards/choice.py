"""The `choice` reward."""

from typing import Literal

from rlctl.rewards.base import FunctionReward
from rlctl.rewards.chosen_option import Options, chosen_option
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput, without_thinking

OPTIONS_KEY = "multiple_choice"
"""The key of `extra_info` that holds a row's `Options`."""


class ChoiceReward(FunctionReward):
    """1 if the completion names the right option of a multiple-choice question, and no other: by its letter,
    its number or its text."""

    type: Literal["choice"]
    answer_format: Literal["auto", "label", "text", "index from 0", "index from 1"] = "auto"
    """How the answer column names the right option. `auto` takes the reading that fits a whole file."""

    needs_answer = True
    needs_options = True

    def build(self, max_response_tokens: int) -> RewardFunction:
        def score(sample: RewardInput) -> RewardOutput:
            options = Options(**sample.truth.extra_info[OPTIONS_KEY])
            chosen = chosen_option(without_thinking(sample), options, finished=sample.finished)
            return RewardOutput(float(chosen == options.right), answer="" if chosen is None else str(chosen))

        return score
