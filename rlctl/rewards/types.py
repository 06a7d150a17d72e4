"""The reward types, each as a function from a reply to a number."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from rlctl.text.thinking import after_thinking

if TYPE_CHECKING:
    pass


class Truth(NamedTuple):
    """What a row tells a reward, under verl's names."""

    data_source: Any
    ground_truth: Any
    extra_info: Any


class RewardInput(NamedTuple):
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


class RewardOutput(NamedTuple):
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


RewardFunction = Callable[[RewardInput], RewardOutput]


def without_thinking(case: RewardInput) -> str:
    """What a reply's last turn says."""
    return after_thinking(case.response[case.last_turn :])


def answer_text(answer: Any) -> str:
    """A label as text: 27.0 is "27", and a worked solution is what follows its `####`."""
    if isinstance(answer, float) and math.isfinite(answer):
        return str(int(answer)) if answer.is_integer() else format(Decimal(repr(answer)), "f")
    return str(answer).rpartition("####")[2].strip()


def fill_template(template: str, **values: str) -> str:
    """In one pass, so that a value's own braces stay text, as do all others in the template."""
    return re.sub(r"\{(\w+)\}", lambda place: values.get(place[1], place[0]), template)
