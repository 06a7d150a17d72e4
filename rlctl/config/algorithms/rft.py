"""The settings and rules of rejection-sampling fine-tuning."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlctl.config.algorithms.base import (
    EXAMPLE_KEYS,
    REWARDED_TEMPLATE,
    ROLLOUT_KEYS,
    TRAINING_KEYS,
    AlgorithmSettings,
    Models,
    RunLength,
    steps_for,
)
from rlctl.config.schema.base_recipe import BaseRecipe
from rlctl.errors import BadInput
from rlctl.fields import Count, Name, OutputPath, Positive, UnusedKeys

Thresholds = Annotated[
    list[float],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, int | float) else value),
]


class RftSettings(AlgorithmSettings):
    """Rejection-sampling fine-tuning: rounds of sampling, selecting the best completions, and training on
    them. With a `[[teacher]]`, the teacher samples."""

    type: Literal["rft"]
    rounds: Count = 3
    """The number of rounds."""
    prompts_per_round: Count | None = None
    """The number of prompts that a round samples for. The default is every row of `data.train`."""
    process_reward: Name | None = None
    """The name of the reward that is the process score. The default is the one of type `process`. The
    weighted sum of the others is the outcome score."""
    outcome_threshold: Thresholds | None = None
    """A completion is right if its outcome score is above this. A list has a value for each round, and its
    last value repeats. By default a completion must pass the reward that checks the answer, whatever the
    other rewards add."""
    process_threshold: Thresholds = [0.0]
    """A right completion is eligible if its process score is above this. A list is read in the same way."""
    keep_per_prompt: Count = 5
    """How many of a prompt's eligible completions are selected, the best first."""
    keep_truncated: bool = False
    """Judge a completion that was cut at `rollout.max_response_tokens` like a finished one."""
    max_solve_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    """A prompt with a larger share of right completions is left out, as too easy."""
    original_replies: Literal["ignore", "compete", "mix"] = "ignore"
    """Whether a row's own completion is ranked with the samples, or is always trained on."""
    method: Literal["sft", "dpo"] = "sft"
    """`dpo` pairs each selected completion with the lowest-ranked wrong one."""
    beta: Positive = 0.3
    """For `dpo`, the scale of the log-probability ratios."""
    epochs_per_round: Annotated[float, Field(gt=0, le=1e6)] = 1.0
    """The number of passes over a round's selection, rounded up to whole steps."""
    continue_from: Literal["last", "best", "first"] = "last"
    """The weights that a round starts training from. `best` ranks by `eval/reward`, and also samples from
    those weights. With `first`, the latest weights still sample."""
    cache: OutputPath | None = None
    """A folder for samples and scores that several runs share. The default is in the run's folder."""

    implementation = "rlctl.engine.algorithms.rft.algorithm:Rft"
    template = {
        "algorithm": {"rounds": 2, "prompts_per_round": 48, "keep_per_prompt": 2},
        **REWARDED_TEMPLATE,
        "train": {"batch_size": 8, "lr": 1e-5},
    }
    reads = TRAINING_KEYS | ROLLOUT_KEYS | EXAMPLE_KEYS | {"data.train", "data.teacher_key"}
    alternatives = {"train.epochs": "algorithm.epochs_per_round"}
    editable_keys = ("rounds", "outcome_threshold", "process_threshold", "max_solve_rate")
    fixed_keys = ("method", "original_replies", "continue_from")
    is_on_policy = False
    sets_own_length = True
    length_keys = ("rounds",)
    takes_teachers = True
    takes_tools = False
    takes_agent = True

    @property
    def models(self) -> Models:
        copies = [] if self.continue_from == "last" else [str(self.continue_from)]
        if self.method == "dpo":
            copies.append("reference")
        return Models(weight_copies=tuple(copies))

    @property
    def completions_per_row(self) -> int:
        return 0 if self.original_replies == "ignore" else 1

    @property
    def trains_on_pairs(self) -> bool:
        return self.method == "dpo"

    @property
    def uses_pass_score(self) -> bool:
        return self.outcome_threshold is None

    def process_reward_name(self, recipe: BaseRecipe) -> str | None:
        """The name of the reward that gives the process score, if there is such a reward."""
        names = [reward.name or reward.type for reward in recipe.reward if reward.type == "process"]
        return self.process_reward or next(iter(names), None)

    def run_length(self, recipe: BaseRecipe, rows: int, eval_rows: int) -> RunLength:
        train = recipe.train
        per_prompt = min(self.keep_per_prompt, recipe.rollout.samples_per_prompt) + self.completions_per_row
        examples = self.epochs_per_round * (self.prompts_per_round or rows) * per_prompt
        steps = min(self.rounds * steps_for(examples, train.batch_size), train.steps or 2**31)
        return RunLength(steps, max(self.completions_per_step(recipe), 2 * train.batch_size))

    def is_over(self, state: dict[str, Any]) -> bool:
        """Whether the last round has ended, given the algorithm's state from a checkpoint."""
        return bool(state["round"] >= self.rounds and state["examples_drawn"] == state["examples_due"])

    def require_more_steps(self, recipe: BaseRecipe, step: int, state: dict[str, Any]) -> None:
        if self.is_over(state):
            fix = f"Also set algorithm.rounds={state['round'] + 1}."
            raise BadInput("algorithm.rounds", f"no round is left after step {step}", fix)
        super().require_more_steps(recipe, step, state)

    def check(self, recipe: BaseRecipe) -> None:
        fix = f"Name one of: {', '.join(recipe.reward_names)}."
        if self.process_reward and self.process_reward not in recipe.reward_names:
            raise BadInput("algorithm.process_reward", "there is no reward of this name", fix)
        if not self.process_reward and sum(reward.type == "process" for reward in recipe.reward) > 1:
            raise BadInput("algorithm.process_reward", "several rewards could be meant", fix)
        if self.method == "dpo":
            self._check_pairs(recipe)
        if self.continue_from == "best" and not recipe.evaluates:
            cause = "without held-out prompts no model is the best"
            raise BadInput("algorithm.continue_from", cause, "Set data.eval.")

    def _check_pairs(self, recipe: BaseRecipe) -> None:
        if recipe.has_agent:
            cause = "dpo compares two completions of one prompt, and an agent's episodes share no prompt"
            raise BadInput("algorithm.method", cause, 'Use "sft".')
        if recipe.rollout.samples_per_prompt == 1 and self.original_replies != "compete":
            cause = "a single completion makes no pair for dpo"
            raise BadInput("rollout.samples_per_prompt", cause, "Sample 2 or more.")
        if recipe.reward_names == [self.process_reward_name(recipe)]:
            raise BadInput(
                "reward",
                "with no outcome reward no completion is wrong, so dpo would have none to reject",
                'Add an outcome reward, for example with type = "math".',
            )
        if self.original_replies == "mix":
            cause = "a row's own completion makes no pair for dpo"
            raise BadInput("algorithm.original_replies", cause, 'Use "compete".')

    def unused_keys(self, recipe: BaseRecipe) -> Iterator[UnusedKeys]:
        process_reward = self.process_reward_name(recipe)
        if self.method != "dpo":
            yield UnusedKeys("algorithm", "beta", 'algorithm.method is not "dpo"')
        if not process_reward:
            yield UnusedKeys("algorithm", "process_threshold", "there is no process reward")
        if recipe.reward_names == [process_reward]:
            yield UnusedKeys("algorithm", "outcome_threshold", "there is no outcome reward")
        if self.original_replies == "ignore":
            yield UnusedKeys("data", "response_key max_example_tokens", "the rows' completions are ignored")
