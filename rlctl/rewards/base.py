"""The base classes of the reward types, and what a type declares about itself."""

from typing import ClassVar, Literal

from rlctl.fields import Name, Seconds, Table, TextList
from rlctl.rewards.types import RewardFunction

Scale = Literal["pass_fail", "probability", "relative"]


class RewardSettings(Table):
    """The keys of every `[[reward]]` table.

    The class variables are not recipe keys. They tell the rest of rlctl what a reward type needs and gives. A
    type overrides one with a property if the value depends on its keys.
    """

    name: Name | None = None
    """The name in its metric, `reward/parts/NAME`. The default is the reward's type."""
    weight: float = 1.0
    """The reward's weight in the sum of rewards."""
    finished_only: bool = False
    """Give a truncated completion this reward's worst value, usually 0, whatever the completion says."""
    sources: TextList = []
    """Limits the reward to the rows with one of these values of `data_source`, or from one of these items of
    `data.train` or `data.eval`, or from one of these named evaluation sets. The default is every row."""

    needs_answer: ClassVar[bool] = False
    """Every row must have a reference answer."""
    needs_tests: ClassVar[bool] = False
    """Every row must have tests, which run in the sandbox."""
    needs_options: ClassVar[bool] = False
    """Every row must be a multiple-choice question. The reward gets its options in `extra_info`."""
    needs_gym_problem: ClassVar[bool] = False
    """Every row must be from reasoning-gym, whose scorers run in the sandbox."""
    needs_prompt: ClassVar[bool] = False
    """The reward reads `RewardInput.messages`, which may otherwise be empty."""
    needs_token_count: ClassVar[bool] = False
    """The reward reads `RewardInput.tokens`, so `rlctl grade` must load the tokenizer."""
    needs_episode: ClassVar[bool] = False
    """The value comes from playing an episode, so `rlctl grade` cannot compute it."""
    runs_user_code: ClassVar[bool] = False
    """The reward runs the user's code, so a timeout is an error rather than a wrong answer."""
    gives_feedback: ClassVar[bool] = False
    """The reward can set `RewardOutput.feedback`, which `sdpo` learns from."""
    may_check_answer: ClassVar[bool] = False
    """The reward may say whether a completion is correct, although it needs no answer and no tests."""
    accepts_equivalent_answers: ClassVar[bool] = False
    """Every spelling of the row's answer is correct, so a majority vote counts correct answers as one."""
    has_trial_value: ClassVar[bool] = True
    """The value that the reward gives to a row's own answer is meaningful, so `rlctl check` reports it."""
    scale: ClassVar[Scale] = "pass_fail"
    """Which values mean a correct completion: 1 on the `pass_fail` scale, and over 0.5 for a `probability`.
    A `relative` value can only rank the completions of one prompt."""
    max_value: ClassVar[float | None] = 1.0
    """The highest value, or None if that is not known."""

    @property
    def checks_answer(self) -> bool:
        """Whether the reward compares a completion with the row's answer or tests."""
        return self.needs_answer or self.needs_tests

    @property
    def secret_names(self) -> list[str]:
        """The environment variables that the reward needs. They are forwarded to the run, and redacted."""
        return []

    def worst_value(self, max_response_tokens: int, tokens: int) -> float:
        """Return the value that adds least to the weighted sum, or 0 if the reward's range is not known.

        `tokens` is the completion's length, which in an evaluation may exceed `max_response_tokens`.
        """
        if self.weight < 0 and self.max_value is not None:
            return self.max_value
        return 0.0

    def build(self, max_response_tokens: int) -> RewardFunction:
        """Return the function that scores a completion.

        Import heavy libraries here, because the daemon and the command line import every reward type. The
        engine builds the types that need its sandbox or its devices: `code` and the reward models.
        """
        raise NotImplementedError


class FunctionReward(RewardSettings):
    """A reward that is built and called in a reward process, under a deadline. Most types derive from it."""

    timeout_seconds: Seconds = 10.0
    """The deadline for scoring one completion. A function in TRL's signature gets this time for each
    completion of its batch, and for at least 8. The reward process is killed when the deadline passes."""
