"""The reward types, each as a function from a reply to a number."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from rlctl.engine.thinking import after_thinking, thinking_test

if TYPE_CHECKING:
    from rlctl.recipe_rewards import Reward


class Truth(NamedTuple):
    """What a row tells a reward, under verl's names."""

    data_source: Any
    ground_truth: Any
    extra_info: Any


class Case(NamedTuple):
    response: str
    """With its thinking between `<think>` tags, whatever the model's own marks are."""
    truth: Truth
    tokens: int = 0
    finished: bool = True
    messages: Sequence[dict[str, Any]] = ()
    """The prompt, for the rewards that read it."""
    last_turn: int = 0
    """Where in `response` the model's last turn begins."""
    earned: float = 0.0
    """What its environment and tools gave it."""


class Grade(NamedTuple):
    """One reward's verdict on one reply."""

    value: float
    extras: dict[str, float]
    error: str | None = None
    timed_out: bool = False
    feedback: str | None = None
    answer: str | None = None
    """What the reply votes for in a majority vote; empty for nothing. The default is its whole text."""


@dataclass(frozen=True)
class Score:
    """All rewards' verdict on one reply. An error is not a wrong answer: it leaves no reward."""

    reward: float | None
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False
    feedback: str | None = None
    answer: str | None = None
    """The first reward's."""

    def plus(self, name: str, value: float) -> "Score":
        if self.reward is None:
            return self
        return replace(self, reward=self.reward + value, parts=self.parts | {name: value})


Grader = Callable[[Case], Grade]


def needs_answer(reward: "Reward") -> bool:
    return reward.match_answer if reward.type == "regex" else reward.type in ("math", "exact")


def needs_tests(rewards: Sequence["Reward"]) -> bool:
    return any(reward.type == "code" for reward in rewards)


def without_thinking(case: Case) -> str:
    """What a reply's last turn says."""
    return after_thinking(case.response[case.last_turn :])


def answer_text(answer: Any) -> str:
    """A label as text: 27.0 is "27", and a worked solution is what follows its `####`."""
    if isinstance(answer, float) and math.isfinite(answer):
        return str(int(answer)) if answer.is_integer() else format(Decimal(repr(answer)), "f")
    return str(answer).rpartition("####")[2].strip()


def build(reward: "Reward", max_response_tokens: int) -> Grader:
    """Import what a reward needs, and return its function. A reward process passes a plain namespace."""
    if reward.type == "math":
        from rlctl.engine.probes import remembered
        from rlctl.engine.rewards.math_answers import ballot, is_correct

        # A parser that cannot be loaded is found here. One that has loaded before waits until it is needed.
        remembered("math-parser", None, lambda: is_correct(r"\boxed{\frac{1}{2}}", "0.5"))

        def judge_math(case: Case) -> tuple[bool, str]:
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
        return lambda case: Grade(case.earned, {})
    if reward.type == "judge":
        from rlctl.engine.rewards.judge import Judge

        return Judge(reward)
    from rlctl.engine.rewards.user_code import load

    assert reward.type == "python"  # the others are in `models.py` and `code.py`
    return load(reward)


def _verdict(judge: Callable[[Case], tuple[float, str | None]]) -> Grader:
    def grade(case: Case) -> Grade:
        value, answer = judge(case)
        return Grade(float(value), {}, answer=answer)

    return grade


def _answer(case: Case) -> str:
    return answer_text(case.truth.ground_truth)


def _find(pattern: re.Pattern[str], case: Case, *, match_answer: bool) -> tuple[bool, str]:
    """An answer counts only outside the thinking."""
    group, matches = min(1, pattern.groups), list(pattern.finditer(case.response))
    if match_answer:
        is_thinking = thinking_test(case.response)
        matches = [match for match in matches if not is_thinking(match.start(group))]
    if not matches:
        return False, ""
    found = (matches[-1].group(group) or "").strip()
    return not match_answer or found == _answer(case), found


def filled(template: str, **values: str) -> str:
    """In one pass, so that a value's own braces stay text, as do all others in the template."""
    return re.sub(r"\{(\w+)\}", lambda place: values.get(place[1], place[0]), template)
