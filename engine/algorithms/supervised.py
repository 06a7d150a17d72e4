"""SFT and DPO: one update on each batch of examples. Rejection sampling trains through `learn` too."""

from collections.abc import Sequence
from dataclasses import replace

from rlctl.config.algorithms.dpo import DpoSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.context import Groups, Rollout, StepOutput, TrainingContext
from rlctl.engine.algorithms.rollouts import flat
from rlctl.engine.algorithms.updates import add_scores, summarise_updates
from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.data.prompts import Episode, Prompt, Prompts
from rlctl.engine.losses.supervised import DpoLoss, SftLoss
from rlctl.rewards.types import Score
from rlctl.run.folder import RunFolder


class Supervised(Algorithm):
    async def step(self, context: TrainingContext, recipe: Recipe, step: int) -> StepOutput:
        examples = self.draw(recipe, recipe.train.batch_size)
        lr = self.learning_rate(recipe, step)
        outcome = await learn(context, examples, _beta(recipe), lr)
        return replace(outcome, metrics=outcome.metrics | self.epoch)

    async def evaluate(
        self, context: TrainingContext, recipe: Recipe, prompts: Sequence[Prompt], step: int
    ) -> StepOutput:
        """By the loss on the rows that have replies, and by sampling if there is a reward."""
        outcome = StepOutput({}, [])
        if examples := [one for one in prompts if one.episodes]:
            found = await learn(context, examples, _beta(recipe), lr=None)
            metrics = {f"eval/{name}": value for name, value in found.metrics.items()}
            outcome = StepOutput(metrics, found.groups, score=-metrics["eval/loss"])
        if not recipe.reward:
            return outcome
        sampled = await super().evaluate(context, recipe, prompts, step)
        return replace(sampled, metrics=outcome.metrics | sampled.metrics)


async def sft_warmup_step(
    context: TrainingContext, recipe: Recipe, folder: RunFolder, step: int
) -> StepOutput:
    """One of the supervised steps that come before another algorithm's."""
    settings, size = recipe.priming, recipe.priming.batch_size
    examples = Prompts(folder.prompts("priming")).draw((step - 1) * size, size, recipe.seed)
    outcome = await learn(context, examples, None, settings.lr * (1 - (step - 1) / settings.steps))
    if step == settings.steps:
        await context.restart(None)
        await context.update_ema("reference")
    return outcome


def _beta(recipe: Recipe) -> float | None:
    return recipe.algorithm.beta if isinstance(recipe.algorithm, DpoSettings) else None


def trajectory_of(context: TrainingContext, episode: Episode, key: Key) -> Trajectory:
    """Of an episode that was not sampled here."""
    trajectory = Trajectory(key, episode, "data")
    if len(episode) > 2:
        return replace(trajectory, text=context.text(trajectory.response, special=True))
    return replace(trajectory, text=context.completion_text(trajectory.prompt, trajectory.response))


async def learn(
    context: TrainingContext, examples: Sequence[Prompt], beta: float | None, lr: float | None
) -> StepOutput:
    """DPO on pairs if there is a `beta`, and else SFT. With no `lr`, the loss is only measured."""

    def rollout(example: Prompt, episode: Episode) -> Rollout:
        trajectory = trajectory_of(context, episode, Key(0, "train", 0))
        return Rollout(replace(example, tokens=trajectory.prompt), trajectory, Score(None))

    groups: Groups = [[rollout(example, episode) for episode in example.episodes] for example in examples]
    rollouts = flat(groups)
    if beta:
        for chosen, rejected in groups:
            chosen.selection, rejected.selection = "selected", "rejected"
            rejected.trajectory = replace(rejected.trajectory, tied=True)
        await add_scores(context, "reference", "reference_logprob", rollouts, 1.0)
    else:
        groups = [[one] for one in rollouts]  # a row's episodes differ in their prompts
    loss = DpoLoss(beta, len(groups)) if beta else SftLoss()
    weight = 1 / sum(one.trajectory.sampled_count for one in rollouts)
    batch = [one.trajectory.with_arrays(weight=weight) for one in rollouts]
    update = await (context.measure(batch, loss) if lr is None else context.train(batch, loss, lr))
    for one, logprobs in zip(rollouts, update.logprobs, strict=True):
        one.trajectory = one.trajectory.with_arrays(logprob=logprobs)
    return StepOutput(
        update.sums if lr is None else summarise_updates([update]) | update.sums | {"lr": lr}, groups
    )
