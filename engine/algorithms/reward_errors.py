"""Counts the completions whose reward raised an error, and fails the run if there are too many."""

from collections.abc import Iterable
from dataclasses import dataclass

from rlctl.engine.algorithms.context import Rollout
from rlctl.errors import RlctlError
from rlctl.rewards.types import Score
from rlctl.text.display import truncate_at_word

_TOLERATED_SHARE = 0.1
_WINDOW_STEPS = 3
_SHOWN_CHARACTERS = 2000


class TooManyRewardErrors(RlctlError):
    pass


def without_error_text(score: Score) -> Score:
    """Prepare a score for a cache. An error's text may hold a secret, and the reward is retried anyway."""
    return Score(None, error="failed") if score.error else score


@dataclass
class RewardErrors:
    """The error count of some completions, with the first failed completion as an example."""

    samples: int = 0
    errors: int = 0
    example: Rollout | None = None

    def add(self, rollouts: Iterable[Rollout]) -> "RewardErrors":
        for rollout in rollouts:
            self.samples += 1
            if rollout.score.error:
                self.errors += 1
                self.example = self.example or rollout
        return self

    def warning(self) -> str:
        if not self.example:
            return ""
        first = f"row {self.example.prompt.row}: {self.example.score.error}"
        return f"{self.errors} of {self.samples} completions failed to score. The first, for {first}"

    def failure(self, step: int, scope: str) -> TooManyRewardErrors:
        assert self.example
        trajectory = self.example.trajectory
        if trajectory.agent and trajectory.error:
            return TooManyRewardErrors(
                f"agent, at step {step}",
                f"{self.errors} of {self.samples} episodes {scope} failed. "
                f"For row {self.example.prompt.row}:\n{trajectory.error}",
                "Fix the agent, so that it gives a low reward for what the model gets wrong. "
                "`rlctl samples RUN` shows its calls. Then `rlctl resume RUN --reload-code`.",
            )
        completion = truncate_at_word(trajectory.final_text, _SHOWN_CHARACTERS)
        return TooManyRewardErrors(
            f"reward, at step {step}",
            f"{self.errors} of {self.samples} completions {scope} failed to score. "
            f"For row {self.example.prompt.row}:\n{self.example.score.error}\n"
            f"The completion was: {completion!r}",
            "Fix the reward, so that it scores a completion that it cannot parse, and try it with "
            "`rlctl grade --debug`. Then `rlctl resume RUN --reload-code`.",
        )

    def require_few(self, step: int, scope: str, samples_to_come: int = 0) -> None:
        if self.example and self.errors > _TOLERATED_SHARE * (self.samples + samples_to_come):
            raise self.failure(step, scope)


class RecentRewardErrors:
    """The errors of the last three training steps."""

    def __init__(self, counts: Iterable[list[int]] = ()) -> None:
        self.counts = list(counts)
        """The number of samples and of errors in each step, as a checkpoint stores them."""
        # The example is not stored, so errors from before a reward was fixed cannot fail a run on their own.
        self._example: Rollout | None = None

    def require_few(self, step: int, newest: RewardErrors, *, samples_next_step: bool) -> None:
        """Add a step. Before the third, the run fails only if further steps could not make up for it."""
        self.counts = [*self.counts, [newest.samples, newest.errors]][-_WINDOW_STEPS:]
        self._example = newest.example or self._example
        samples = sum(count for count, _ in self.counts)
        errors = sum(count for _, count in self.counts)
        steps_to_come = _WINDOW_STEPS - len(self.counts) if samples_next_step else 0
        scope = f"in the last {len(self.counts)} steps" if len(self.counts) > 1 else "in this step"
        RewardErrors(samples, errors, self._example).require_few(step, scope, steps_to_come * newest.samples)
