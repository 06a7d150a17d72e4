"""What an algorithm is written in: sample, reward, score and train, and a few lesser verbs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rlctl.engine.algorithms.reward_errors import RewardErrors
from rlctl.engine.common.trajectory import Floats, Messages, Request, Trajectory
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.losses.base import Loss, Update
from rlctl.engine.sandbox.results import Result
from rlctl.errors import RlctlError
from rlctl.rewards.types import RewardInput, Score
from rlctl.run.events import Round


class TrainingContext(Protocol):
    async def sample(self, request: Request) -> Trajectory:
        """One reply, with the arrays `sampler_logprob` and `entropy`. Call it many times at once."""

    async def play(self, prompt: Prompt, request: Request) -> tuple[Prompt, Trajectory]:
        """The same, but with the recipe's tools for as many turns as it takes. An environment may add to the
        prompt."""

    async def sync_weights(self) -> None:
        """Give the samplers the newest weights now, once they have finished what they were asked."""

    async def run(self, code: str, stdin: str) -> Result:
        """A program, in the sandbox. Raises SandboxDown."""

    def show(self, rollout: "Rollout") -> None:
        """Tell those who watch of a reply that got its score without `reward`."""

    async def reward(self, prompt: Prompt, trajectory: Trajectory) -> Score:
        """What the recipe's rewards give one reply."""

    async def score(self, model: str, trajectories: Sequence[Trajectory], temperature: float) -> list[Floats]:
        """Log-probabilities of the sampled tokens under `policy`, `reference` or a teacher; or the values of
        `critic`."""

    async def train(
        self, trajectories: Sequence[Trajectory], loss: Loss, lr: float, model: str = "policy"
    ) -> Update:
        """One optimizer step of `policy` or `critic`."""

    async def measure(self, trajectories: Sequence[Trajectory], loss: Loss) -> Update:
        """The policy's loss, with no step."""

    async def update_ema(self, copy: str, share: float = 1.0) -> None:
        """Move one of `sizing.copies` this share of the way to the policy's weights."""

    async def restart(self, copy: str | None) -> None:
        """Give the policy a new optimizer, and the weights of a copy if one is named."""

    async def fingerprint(self, model: str) -> str:
        """Equal only for models that sample alike."""

    def render(self, messages: Messages, prompt: Prompt) -> list[int] | None:
        """Other messages in a prompt's place. None if the chat template rejects them."""

    def text(self, tokens: list[int], *, special: bool = False) -> str: ...

    def completion_text(self, prompt: list[int], tokens: list[int]) -> str:
        """A completion as rewards read it, with its thinking between `<think>` tags."""

    def escape_special_tokens(self, text: str) -> str:
        """For a prompt: text that a model or its program wrote, with any special token in it broken up."""

    def case(self, prompt: Prompt, trajectory: Trajectory) -> RewardInput:
        """A reply as rewards see it."""

    def announce(self, round: Round) -> None:
        """Tell the user where the run is. Saying the same again does nothing."""

    def check_in(self, replies_left: int) -> None:
        """In a long phase that has changed no state yet. It shows progress, and raises to pause the run."""


@dataclass
class Rollout:
    prompt: Prompt
    trajectory: Trajectory
    score: Score
    advantage: float | None = None
    """None if it was not trained on by one. Where tokens differ, their mean."""
    selection: str | None = None
    label: str = ""


Groups = list[list[Rollout]]


@dataclass(frozen=True)
class StepOutput:
    """What a step, or an evaluation, leaves for the record."""

    metrics: dict[str, float]
    groups: Groups
    errors: RewardErrors = field(default_factory=RewardErrors)
    score: float | None = None
    """Of an evaluation: higher is better."""


class Stuck(RlctlError):
    """A step cannot go on, for a reason that its samples show."""

    def __init__(self, place: str, cause: str, fix: str, outcome: StepOutput) -> None:
        super().__init__(place, cause, fix)
        self.outcome = outcome
