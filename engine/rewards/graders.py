"""The reward types, each as a function from a reply to a number."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple

from rlctl.recipe import ExactReward, LengthReward, MathReward, RegexReward, Reward


class Truth(NamedTuple):
    """What a row tells a reward, under verl's names."""

    data_source: Any
    ground_truth: Any
    extra_info: Any


class Case(NamedTuple):
    response: str
    truth: Truth
    tokens: int = 0
    finished: bool = True
    starts_thinking: bool = False
    """The prompt ends inside a think block."""


class Grade(NamedTuple):
    """One reward's verdict on one reply."""

    value: float
    extras: dict[str, float]
    error: str | None = None
    timed_out: bool = False


@dataclass(frozen=True)
class Score:
    """All rewards' verdict on one reply. With an error there is no reward: it is not a wrong answer."""

    reward: float | None
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False

    def plus(self, name: str, value: float) -> "Score":
        if self.reward is None:
            return self
        return replace(self, reward=self.reward + value, parts=self.parts | {name: value})


Grader = Callable[[Case], Grade]


def needs_answer(reward: Reward) -> bool:
    return reward.match_answer if isinstance(reward, RegexReward) else reward.type in ("math", "exact")


def without_thinking(case: Case) -> str:
    """What follows the last think block. A reply that never closed one has said nothing."""
    response = "<think>" * case.starts_thinking + case.response
    return response.rpartition("</think>")[2].partition("<think>")[0]


def answer_text(answer: Any) -> str:
    """A label as text: 27.0 is "27", and a worked solution is what follows its `####`."""
    if isinstance(answer, float) and math.isfinite(answer):
        return str(int(answer)) if answer.is_integer() else format(Decimal(repr(answer)), "f")
    return str(answer).rpartition("####")[2].strip()


def build(reward: Reward, max_response_tokens: int) -> Grader:
    """Import what a reward needs, and return its function."""
    if isinstance(reward, MathReward):
        from rlctl.engine.rewards.math_answers import is_correct

        is_correct(r"\boxed{\frac{1}{2}}", "0.5")  # the parser's first use is slow, and no reply's fault
        return _verdict(lambda case: is_correct(without_thinking(case), _answer(case)))
    if isinstance(reward, ExactReward):
        fold = str.casefold if reward.ignore_case else str
        return _verdict(lambda case: fold(without_thinking(case).strip()) == fold(_answer(case)))
    if isinstance(reward, RegexReward):
        pattern = re.compile(reward.pattern, re.DOTALL)
        return _verdict(lambda case: _is_found(pattern, case, match_answer=reward.match_answer))
    if isinstance(reward, LengthReward):
        return _verdict(lambda case: -abs(case.tokens - reward.target_tokens) / max_response_tokens)
    from rlctl.engine.rewards.user_code import load

    return load(reward)


def _verdict(judge: Callable[[Case], float]) -> Grader:
    return lambda case: Grade(float(judge(case)), {})


def _answer(case: Case) -> str:
    return answer_text(case.truth.ground_truth)


def _is_found(pattern: re.Pattern[str], case: Case, *, match_answer: bool) -> bool:
    matches = list(pattern.finditer(case.response))
    if not matches or not match_answer:
        return bool(matches)
    return (matches[-1].group(min(1, pattern.groups)) or "").strip() == _answer(case)
