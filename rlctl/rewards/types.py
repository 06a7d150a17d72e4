"""The input and output of a reward function, and helpers for reading a completion."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple

from rlctl.text.thinking import after_thinking


class Truth(NamedTuple):
    """The columns of a row that a reward receives, under verl's names."""

    data_source: Any
    ground_truth: Any
    extra_info: Any


class RewardInput(NamedTuple):
    """One completion to score, with its row."""

    response: str
    """The completion, with its thinking between `<think>` tags whatever the model's own markers are."""
    truth: Truth
    tokens: int = 0
    finished: bool = True
    messages: Sequence[dict[str, Any]] = ()
    """The prompt, for a reward that declares `needs_prompt`."""
    last_turn: int = 0
    """The offset in `response` at which the model's last turn begins."""
    earned: float = 0.0
    """The reward that the episode's environment and tools gave."""

    @property
    def reference(self) -> str:
        """The row's answer as text."""
        return answer_text(self.truth.ground_truth)


class RewardOutput(NamedTuple):
    """One reward's result for one completion."""

    value: float
    extras: Mapping[str, float] = {}
    """Other numbers to log, as `reward/parts/NAME/KEY`."""
    error: str | None = None
    timed_out: bool = False
    feedback: str | None = None
    answer: str | None = None
    """The completion's vote in a majority vote. An empty answer abstains, and None votes the whole text."""


RewardFunction = Callable[[RewardInput], RewardOutput]


@dataclass(frozen=True)
class Score:
    """The weighted sum of all rewards for one completion. After an error, `reward` is None rather than 0."""

    reward: float | None
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False
    feedback: str | None = None
    answer: str | None = None
    """The first reward's `answer`."""

    def plus(self, name: str, value: float) -> "Score":
        if self.reward is None:
            return self
        return replace(self, reward=self.reward + value, parts=self.parts | {name: value})


def failure(cause: str) -> RewardOutput:
    """Return the output of a reward that could not score a completion."""
    return RewardOutput(0.0, error=cause)


def without_thinking(sample: RewardInput) -> str:
    """Return the completion's last turn, without its thinking."""
    return after_thinking(sample.response[sample.last_turn :])


def answer_text(answer: Any) -> str:
    """Convert a label to text: 27.0 becomes "27", and a worked solution becomes what follows its `####`."""
    if isinstance(answer, float) and math.isfinite(answer):
        return str(int(answer)) if answer.is_integer() else format(Decimal(repr(answer)), "f")
    return str(answer).rpartition("####")[2].strip()


def fill_template(template: str, **values: str) -> str:
    """Replace each `{name}` in one pass, so that braces in a value stay text. So do unknown placeholders."""
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), template)
