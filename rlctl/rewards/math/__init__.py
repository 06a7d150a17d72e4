"""The `math` reward. The modules of this package extract the final answer and compare it with the label."""

from typing import Literal

from rlctl.rewards.base import FunctionReward
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput, without_thinking


class MathReward(FunctionReward):
    """1 if the completion's final answer is mathematically equal to the row's answer."""

    type: Literal["math"]

    needs_answer = True
    accepts_equivalent_answers = True

    def build(self, max_response_tokens: int) -> RewardFunction:
        from rlctl.rewards.math.reward import is_correct, normalized_answer
        from rlctl.system.probe_cache import cached_probe

        # This finds a parser that cannot be loaded. A parser that has loaded before is loaded on first use.
        cached_probe("math-parser", None, lambda: is_correct(r"\boxed{\frac{1}{2}}", "0.5"))

        def score(sample: RewardInput) -> RewardOutput:
            text = without_thinking(sample)
            correct = is_correct(text, sample.reference, sample.finished)
            return RewardOutput(float(correct), answer=normalized_answer(text, sample.finished))

        return score
