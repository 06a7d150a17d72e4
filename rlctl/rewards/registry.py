"""The recipe's `[[reward]]` tables, one for each type."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import Field

from rlctl.rewards.code import CodeReward
from rlctl.rewards.environment import EnvironmentReward
from rlctl.rewards.exact import ExactReward
from rlctl.rewards.judge import JudgeReward
from rlctl.rewards.length import LengthReward
from rlctl.rewards.math.reward import MathReward
from rlctl.rewards.model import ClassifierReward, ProcessReward
from rlctl.rewards.python import PythonReward
from rlctl.rewards.regex import RegexReward
from rlctl.rewards.types import (
    RewardFunction,
    RewardInput,
    RewardOutput,
    answer_text,
    without_thinking,
)
from rlctl.text.thinking import thinking_test

Reward = Annotated[
    MathReward
    | ExactReward
    | RegexReward
    | LengthReward
    | PythonReward
    | CodeReward
    | EnvironmentReward
    | ClassifierReward
    | ProcessReward
    | JudgeReward,
    Field(discriminator="type"),
]


def needs_answer(reward: "Reward") -> bool:
    return reward.match_answer if reward.type == "regex" else reward.type in ("math", "exact")


def needs_tests(rewards: Sequence["Reward"]) -> bool:
    return any(reward.type == "code" for reward in rewards)


def build(reward: "Reward", max_response_tokens: int) -> RewardFunction:
    """Import what a reward needs, and return its function. A reward process passes a plain namespace."""
    if reward.type == "math":
        from rlctl.rewards.math.reward import ballot, is_correct
        from rlctl.system.probe_cache import cached_probe

        # A parser that cannot be loaded is found here. One that has loaded before waits until it is needed.
        cached_probe("math-parser", None, lambda: is_correct(r"\boxed{\frac{1}{2}}", "0.5"))

        def judge_math(case: RewardInput) -> tuple[bool, str]:
            said = without_thinking(case)
            return is_correct(said, _answer(case), case.finished), ballot(said, case.finished)

        return _verdict(judge_math)
    if reward.type == "exact":
        fold = str.casefold if reward.ignore_case else str
        return _verdict(
            lambda case: ((said := fold(without_thinking(case).strip())) == fold(_answer(case)), said)
        )
    if reward.type == "regex":
        pattern = re.compile(reward.pattern, re.DOTALL)
        return _verdict(lambda case: _find(pattern, case, match_answer=reward.match_answer))
    if reward.type == "length":
        return _verdict(lambda case: (-abs(case.tokens - reward.target_tokens) / max_response_tokens, None))
    if reward.type == "environment":
        return lambda case: RewardOutput(case.earned, {})
    if reward.type == "judge":
        from rlctl.rewards.judge import Judge

        return Judge(reward)
    from rlctl.rewards.python import load

    assert reward.type == "python"  # the others are in `models.py` and `code.py`
    return load(reward)


def _verdict(judge: Callable[[RewardInput], tuple[float, str | None]]) -> RewardFunction:
    def grade(case: RewardInput) -> RewardOutput:
        value, answer = judge(case)
        return RewardOutput(float(value), {}, answer=answer)

    return grade


def _answer(case: RewardInput) -> str:
    return answer_text(case.truth.ground_truth)


def _find(pattern: re.Pattern[str], case: RewardInput, *, match_answer: bool) -> tuple[bool, str]:
    """An answer counts only outside the thinking."""
    group, matches = min(1, pattern.groups), list(pattern.finditer(case.response))
    if match_answer:
        is_thinking = thinking_test(case.response)
        matches = [match for match in matches if not is_thinking(match.start(group))]
    if not matches:
        return False, ""
    found = (matches[-1].group(group) or "").strip()
    return not match_answer or found == _answer(case), found
