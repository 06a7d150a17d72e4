"""What an algorithm declares about itself, for the command line, the daemon and the engine.

A declaration never imports torch, because the command line and the daemon validate recipes. The
algorithm's training step is in `engine/algorithms/`, and `implementation` names it.
"""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from rlctl.config.schema.base_recipe import BaseRecipe
from rlctl.errors import BadInput
from rlctl.fields import Table, UnusedKeys

TRAINING_KEYS = frozenset({"train", "checkpoint"})
DATASET_KEYS = frozenset({"data.train", "train.epochs"})
ROLLOUT_KEYS = frozenset({"rollout.prompts_per_step", "rollout.samples_per_prompt", "data.max_prompt_tokens"})
UPDATE_KEYS = frozenset({"train.updates_per_step", "train.epochs_per_step"})
ON_POLICY_KEYS = TRAINING_KEYS | ROLLOUT_KEYS | UPDATE_KEYS | {"rollout.true_on_policy"}
EXAMPLE_KEYS = frozenset({"train.batch_size", "data.response_key", "data.max_example_tokens"})

Template = dict[str, dict[str, Any]]
TEMPLATE_EVAL_DATA = {"eval": "builtin:reading-eval", "system": "Answer with the number only."}
REWARDED_TEMPLATE: Template = {
    "data": {"train": "builtin:reading", **TEMPLATE_EVAL_DATA},
    "rollout": {"prompts_per_step": 4, "samples_per_prompt": 8, "max_response_tokens": 32},
    "reward": {"type": "math"},
    "train": {"steps": 16, "lr": 1e-5},
}


class Models(NamedTuple):
    """The models that the train workers hold besides the policy and the recipe's teachers."""

    reference: bool = False
    """Whether the loss needs the log-probabilities of the starting model."""
    critic: bool = False
    weight_copies: tuple[str, ...] = ()
    """The names of float32 copies of the policy's weights, which are saved in checkpoints. The copies
    `average` (an EMA teacher) and `reference` can also compute log-probabilities."""


class RunLength(NamedTuple):
    """Upper bounds, from which a run's memory and disk are planned."""

    steps: int
    completions_per_step: int


class AlgorithmSettings(Table):
    """The base class of the `[algorithm]` tables. The defaults describe an on-policy algorithm."""

    type: str

    implementation: ClassVar[str]
    """The algorithm's class in the engine, as `module:Class`."""
    template: ClassVar[Template] = REWARDED_TEMPLATE
    """The tables of the small recipe that `rlctl init` writes."""
    template_note: ClassVar[str] = "It runs as it stands, on a CPU too: its model, data and sizes are small."

    reads: ClassVar[frozenset[str]] = ON_POLICY_KEYS | DATASET_KEYS
    """The keys and tables that this algorithm reads, among those that only some algorithms read. A recipe
    that sets another of those is refused."""
    alternatives: ClassVar[dict[str, str]] = {"train.batch_size": "rollout.prompts_per_step"}
    """For a key that this algorithm does not read, the key that the error suggests."""
    editable_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of this table that `rlctl set` can change while the run is going."""
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of this table that a fork cannot change, because stored prompts or checkpoints depend on
    them."""

    trains: ClassVar[bool] = True
    is_on_policy: ClassVar[bool] = True
    """Whether each step trains on completions that the policy generated for that step."""
    is_supervised: ClassVar[bool] = False
    """Whether it trains only on completions from the data."""
    makes_own_prompts: ClassVar[bool] = False
    sets_own_length: ClassVar[bool] = False
    """Whether the algorithm decides when the run ends, so that `train.steps` is only a cap."""
    length_keys: ClassVar[tuple[str, ...]] = ()
    """With `sets_own_length`, the keys of this table that set the length. A fork gets the newest values."""
    takes_teachers: ClassVar[bool] = False
    evaluates_with_teachers: ClassVar[bool] = False
    takes_tools: ClassVar[bool] = True
    takes_agent: ClassVar[bool] = False
    takes_plugins: ClassVar[bool] = False
    needs_sandbox: ClassVar[bool] = False

    @property
    def models(self) -> Models:
        return Models()

    @property
    def completions_per_row(self) -> int:
        """How many completions a training row must contain."""
        return 0

    @property
    def trains_on_pairs(self) -> bool:
        """Whether memory is planned for pairs. The step keeps a pair together with `Trajectory.tied`."""
        return False

    @property
    def uses_pass_score(self) -> bool:
        """Whether training reads `eval.pass_score`."""
        return False

    def needs_reward(self, recipe: BaseRecipe) -> bool:
        return True

    def completions_per_step(self, recipe: BaseRecipe) -> int:
        """The largest number of completions that one step generates at the same time."""
        return recipe.rollout.prompts_per_step * recipe.rollout.samples_per_prompt

    def group_size(self, recipe: BaseRecipe) -> int:
        """The number of completions that share a baseline."""
        return recipe.rollout.samples_per_prompt

    def run_length(self, recipe: BaseRecipe, rows: int, eval_rows: int) -> RunLength:
        steps = steps_for(rows * (recipe.train.epochs or 1), recipe.rollout.prompts_per_step)
        warmup_batch = recipe.priming.batch_size if recipe.sft_warmup_steps else 0
        return RunLength(
            recipe.train.steps or recipe.sft_warmup_steps + steps,
            max(self.completions_per_step(recipe), warmup_batch),
        )

    def check(self, recipe: BaseRecipe) -> None:
        """Raise `BadInput` if the algorithm could not run, or could not learn, with this recipe."""

    def unused_keys(self, recipe: BaseRecipe) -> Iterator[UnusedKeys]:
        """The keys that have no effect with this recipe. The user gets a note for those that were set."""
        yield from ()

    def notes(self, recipe: BaseRecipe) -> Iterator[str]:
        """Other warnings about the recipe."""
        yield from ()

    def require_more_steps(self, recipe: BaseRecipe, step: int, state: dict[str, Any]) -> None:
        """Raise `BadInput` if a run has nothing left to do after a checkpoint with this algorithm state."""
        if 0 < recipe.steps <= step:
            fix = f"Also set train.steps={2 * step}."
            raise BadInput("train.steps", f"no step is left after step {step}", fix)


def steps_for(rows: float, batch_size: int) -> int:
    """The number of steps that go through the rows, rounded up."""
    return max(1, math.ceil(round(rows / batch_size, 9)))
