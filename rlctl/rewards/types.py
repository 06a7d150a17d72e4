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


class Origin(NamedTuple):
    """Where a row comes from, and how its file has it."""

    sources: Sequence[str] = ()
    """The names by which a reward's `sources` can select the row."""
    logged_as: str = ""
    """The row's source in the metric `reward/sources/NAME`. If it is empty, there is no such metric."""
    fields: Mapping[str, Any] = {}
    """Every column under its own name, if the recipe has a Python reward."""
    is_text: bool = False
    """Whether the prompt's column holds a text rather than messages."""


class TrlForm(NamedTuple):
    """What a function in TRL's signature gets for a completion, beside its row."""

    completion: str | list[dict[str, Any]]
    completion_ids: list[int] | None
    column_names: Sequence[str]
    """The columns of all rows. A column that this row lacks is passed as None."""
    trainer_state: Mapping[str, Any]


class Signature(NamedTuple):
    """The names of the parameters of a user's function, which decide how the function is called."""

    parameters: Sequence[str] = ()

    @property
    def is_trl(self) -> bool:
        has_batch = "completions" in self.parameters or "completion_ids" in self.parameters
        return has_batch and "solution_str" not in self.parameters

    @property
    def takes_prompt(self) -> bool:
        return self.is_trl or "prompt" in self.parameters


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
    origin: Origin = Origin()
    trl: TrlForm | None = None

    @classmethod
    def from_json(cls, values: list[Any]) -> "RewardInput":
        sample = cls(*values)
        trl = TrlForm(*sample.trl) if sample.trl else None
        return sample._replace(truth=Truth(*sample.truth), origin=Origin(*sample.origin), trl=trl)

    @property
    def has_text_prompt(self) -> bool:
        """A text that has been given a system message or a history is a conversation."""
        return self.origin.is_text and len(self.messages) == 1

    @property
    def prompt(self) -> str | list[dict[str, Any]]:
        """The prompt in the row's own form: a text, or messages."""
        return self.messages[0]["content"] if self.has_text_prompt else list(self.messages)

    @property
    def reference(self) -> str:
        """The row's answer as text."""
        return answer_text(self.truth.ground_truth)


class RewardOutput(NamedTuple):
    """One reward's result for one completion."""

    value: float | None
    """None means that the reward does not apply to the completion."""
    extras: Mapping[str, float] = {}
    """Other numbers to log, as `reward/parts/NAME/KEY`."""
    error: str | None = None
    timed_out: bool = False
    feedback: str | None = None
    answer: str | None = None
    """The completion's vote in a majority vote. An empty answer abstains, and None votes the whole text."""
    logged: Mapping[str, str] = {}
    """Texts to store with the sample, from `log_extra`."""


RewardFunction = Callable[[RewardInput], RewardOutput]


@dataclass(frozen=True)
class Score:
    """The weighted sum of the rewards that apply to one completion.

    After an error, or if no reward applies, `reward` is None rather than 0.
    """

    reward: float | None
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False
    feedback: str | None = None
    answer: str | None = None
    """The `answer` of the reward that decides whether the completion passes."""
    logged: dict[str, str] = field(default_factory=dict)
    unscored: bool = False
    """Whether the recipe has rewards, and none of them applies."""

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
