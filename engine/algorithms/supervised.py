"""SFT and DPO: one optimizer step on each batch of examples. RFT and the SFT warm-up use the same step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rlctl.config.algorithms.base import AlgorithmSettings
from rlctl.config.algorithms.sft import SupervisedSettings
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.chat_text import ChatText
from rlctl.engine.algorithms.context import Rollout, Runtime
from rlctl.engine.algorithms.evaluation import by_eval_set, eval_metrics
from rlctl.engine.algorithms.rollouts import flatten
from rlctl.engine.algorithms.step import Step, StepOutput
from rlctl.engine.algorithms.updates import add_logprobs, summarize_updates
from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.data.prompts import Episode, Prompt, Prompts
from rlctl.engine.losses.supervised import DpoLoss, SftLoss
from rlctl.rewards.types import Score
from rlctl.run.folder import RunFolder


class Supervised(Algorithm[SupervisedSettings]):
    async def step(self, step: Step[SupervisedSettings]) -> StepOutput:
        examples = self.next_prompts(step.recipe, step.recipe.train.batch_size)
        output = await train_on_examples(
            self.runtime, examples, self.learning_rates(step)[0], step.settings.dpo_beta
        )
        return replace(output, metrics=output.metrics | self.epoch_metric)

    async def evaluate(self, step: Step[SupervisedSettings], prompts: Sequence[Prompt]) -> StepOutput:
        """Compute the loss on the rows that have completions, and also generate if there is a reward."""
        output = StepOutput({}, [])
        if examples := [prompt for prompt in prompts if prompt.episodes]:
            output = await _measure_loss(self.runtime, examples, step.settings.dpo_beta)
        if not step.recipe.reward:
            return output
        generated = await super().evaluate(step, prompts)
        return replace(generated, metrics=output.metrics | generated.metrics)


async def _measure_loss(runtime: Runtime, examples: Sequence[Prompt], dpo_beta: float | None) -> StepOutput:
    """Measure each evaluation set. The whole is a mean over all trained tokens, or for DPO over all pairs."""
    outputs: dict[str, StepOutput] = {}
    sizes: dict[str, int] = {}
    for name, subset in by_eval_set(examples, lambda example: example).items():
        outputs[name] = await train_on_examples(runtime, subset, None, dpo_beta)
        tokens = sum(rollout.trajectory.sampled_count for rollout in flatten(outputs[name].groups))
        sizes[name] = len(subset) if dpo_beta else tokens
    whole: defaultdict[str, float] = defaultdict(float)
    metrics: dict[str, float] = {}
    for name, output in outputs.items():
        metrics |= eval_metrics(name, output.metrics)
        for metric, value in output.metrics.items():
            whole[metric] += value * (sizes[name] / sum(sizes.values()))
    groups = [group for output in outputs.values() for group in output.groups]
    return StepOutput(metrics | eval_metrics("", whole), groups, score=-whole["loss"])


async def sft_warmup_step(runtime: Runtime, folder: RunFolder, step: Step[AlgorithmSettings]) -> StepOutput:
    """Take one step of `[priming]`. The last one resets the optimizer and sets the reference model."""
    warmup, steps_done = step.recipe.priming, step.number - 1
    prompts = Prompts(folder.prompts("priming"))
    examples = prompts.draw(steps_done * warmup.batch_size, warmup.batch_size, step.recipe.seed)
    output = await train_on_examples(runtime, examples, warmup.lr * (1 - steps_done / warmup.steps))
    if step.number == warmup.steps:
        await runtime.weights.reset(None)
        await runtime.weights.update_ema("reference")
    return output


def trajectory_from_data(chat: ChatText, episode: Episode, key: Key) -> Trajectory:
    trajectory = Trajectory(key, episode, "data")
    if len(episode) > 2:  # it has several turns
        return replace(trajectory, text=chat.decode(trajectory.response, special=True))
    return replace(trajectory, text=chat.completion_text(trajectory.prompt, trajectory.response))


async def train_on_examples(
    runtime: Runtime, examples: Sequence[Prompt], lr: float | None, dpo_beta: float | None = None
) -> StepOutput:
    """Take an SFT step, or with `dpo_beta` a DPO step on pairs. With `lr=None`, only compute the loss."""

    def as_rollout(example: Prompt, episode: Episode) -> Rollout:
        trajectory = trajectory_from_data(runtime.chat, episode, Key(0, "train", 0))
        return Rollout(replace(example, tokens=trajectory.prompt), trajectory, Score(None))

    groups = [[as_rollout(example, episode) for episode in example.episodes] for example in examples]
    rollouts = flatten(groups)
    if dpo_beta:
        for chosen, rejected in groups:
            chosen.selection, rejected.selection = "selected", "rejected"
            rejected.trajectory = replace(rejected.trajectory, tied=True)
        await add_logprobs(runtime.context, "reference", "reference_logprob", rollouts)
    else:
        groups = [[rollout] for rollout in rollouts]  # a row's episodes differ in their prompts
    loss = DpoLoss(dpo_beta, len(groups)) if dpo_beta else SftLoss()
    weight = 1 / sum(rollout.trajectory.sampled_count for rollout in rollouts)
    batch = [rollout.trajectory.with_arrays(weight=weight) for rollout in rollouts]
    update = await runtime.context.train_step(batch, loss, lr)
    for rollout, logprobs in zip(rollouts, update.logprobs, strict=True):
        rollout.add_arrays(logprob=logprobs)
    if lr is None:
        return StepOutput(update.sums, groups)
    return StepOutput(summarize_updates([update]) | update.sums | {"lr": lr}, groups)
