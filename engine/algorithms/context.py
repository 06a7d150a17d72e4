"""The interface through which algorithms use the run's workers. `engine/driver/context.py` implements it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.algorithms.chat_text import ChatText
from rlctl.engine.common.trajectory import Floats, Request, Trajectory
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.losses.base import Loss, Update
from rlctl.engine.sandbox.results import RunProgram
from rlctl.rewards.types import RewardInput, Score
from rlctl.run.events import Round


@dataclass
class Rollout:
    """A completion with its prompt and its score."""

    prompt: Prompt
    trajectory: Trajectory
    score: Score
    advantage: float | None = None
    """The mean advantage of the completion's tokens, if it was given one."""
    selection: str | None = None
    label: str = ""

    def add_arrays(self, **arrays: Floats | float) -> None:
        """Attach per-token arrays for a loss to read. A single number stands for every token."""
        self.trajectory = self.trajectory.with_arrays(**arrays)


Groups = list[list[Rollout]]


class TrainingContext(Protocol):
    """The operations of which a training step is made."""

    async def generate(self, request: Request) -> Trajectory:
        """Generate a completion, with arrays `sampler_logprob` and `entropy`. Concurrent calls batch."""

    async def probe(self, request: Request) -> Trajectory:
        """Generate like `generate`, for a measurement that is no part of the step's progress."""

    async def generate_episode(self, prompt: Prompt, request: Request) -> tuple[Prompt, Trajectory]:
        """Generate with the recipe's tools, if it has any. An environment may add to the prompt."""

    async def reward(self, prompt: Prompt, trajectory: Trajectory) -> Score:
        """Score one completion with the recipe's rewards."""

    @property
    def scores_groups(self) -> bool:
        """Whether a reward takes all completions of a prompt in one call, which needs `reward_group`."""

    async def reward_group(self, group: Sequence[Rollout]) -> list[Score]:
        """Score the completions of one prompt together."""

    def reward_input(self, prompt: Prompt, trajectory: Trajectory) -> RewardInput:
        """Return all that the rewards are told of a completion."""

    async def logprobs(
        self, model: str, trajectories: Sequence[Trajectory], sampling: Sampling
    ) -> list[Floats]:
        """Score the sampled tokens under `policy`, `reference` or a teacher. `critic` returns values."""

    async def train_step(
        self, trajectories: Sequence[Trajectory], loss: Loss, lr: float | None, model: str = "policy"
    ) -> Update:
        """Take one optimizer step of `policy` or `critic`. With `lr=None`, only compute the loss."""

    async def sync_weights(self) -> None:
        """Send the newest weights to the rollout workers. Completions under way go on with those weights."""


class PolicyWeights(Protocol):
    """Operations on the policy's weights, and on the copies in the algorithm's `models.weight_copies`."""

    async def update_ema(self, copy: str, rate: float = 1.0) -> None:
        """Update a copy of the policy: `copy += rate * (policy - copy)`."""

    async def reset(self, copy: str | None) -> None:
        """Reset the policy's optimizer, and load the weights of a copy if one is named."""

    async def fingerprint(self, model: str) -> str:
        """Return a hash that is equal only for models that sample alike."""


class Progress(Protocol):
    """Reports to the user during a long step."""

    def announce(self, round: Round) -> None:
        """Report the round and phase that the run is in. A repeated announcement is ignored."""

    def report_scored(self, rollout: Rollout) -> None:
        """Report a completion that was scored without `TrainingContext.reward`."""

    def allow_pause(self, completions_left: int) -> None:
        """Report the work left, and raise if a pause was requested. Call it only before changing state."""


@dataclass(frozen=True)
class Runtime:
    """Everything that the driver gives an algorithm, which passes on only the parts that a helper needs."""

    context: TrainingContext
    weights: PolicyWeights
    chat: ChatText
    progress: Progress
    run_program: RunProgram
