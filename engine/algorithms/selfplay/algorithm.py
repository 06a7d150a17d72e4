"""Self-play, after Absolute Zero: the model proposes tasks, is rewarded for those at the edge of what it can
do, and solves them. One update covers both roles."""

from pathlib import Path
from statistics import fmean

from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.advantages import assign_group_advantages
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.context import Groups, StepOutput, TrainingContext
from rlctl.engine.algorithms.rollouts import flat, require_a_score, step_output, varies
from rlctl.engine.algorithms.selfplay.buffers import Buffers
from rlctl.engine.algorithms.selfplay.game import Game
from rlctl.engine.algorithms.updates import update_policy
from rlctl.engine.losses.policy import PolicyLoss
from rlctl.run import tasks
from rlctl.system.files import write_atomically

_FILE = "tasks.json"


class SelfPlay(Algorithm):
    def files(self) -> dict[str, bytes]:
        return {_FILE: self._packed}

    def restore(self, checkpoint: Path | None) -> None:
        stored = checkpoint / _FILE if checkpoint else self.folder.seed_tasks
        self._buffers = Buffers(tasks.unpack(stored.read_bytes()))
        self._publish()

    def _publish(self) -> None:
        self._packed = tasks.pack(self._buffers.of())
        write_atomically(self.folder.tasks, self._packed)

    async def step(self, context: TrainingContext, recipe: Recipe, step: int) -> StepOutput:
        game = Game(context, recipe, step, self._buffers)
        settings, types = game.settings, game.settings.task_types
        proposed = await game.propose()
        solved = await game.solve()
        groups = [group for part in proposed + solved for group in part]
        require_a_score(flat(groups), step)
        self._publish()

        roles = [flat(part) for part in proposed * settings.train_proposer + solved]
        rollouts, metrics = await assign_group_advantages(context, recipe, "grpo", roles)
        loss = PolicyLoss(settings, recipe.rollout.temperature)
        metrics |= await update_policy(
            context, recipe, step, rollouts, loss, lr=self.learning_rate(recipe, step)
        )
        metrics["zero_variance_fraction"] = fmean(not varies(role) for role in roles)
        for type, proposals, answers in zip(types, proposed, solved, strict=True):
            figures = _means(proposals, "proposer_reward") | _means(answers, "solver_reward")
            figures["buffer"] = len(self._buffers.of(type))
            metrics |= {f"selfplay/{type}/{name}": value for name, value in figures.items()}
        return step_output(groups, metrics)


def _means(groups: Groups, reward_name: str) -> dict[str, float]:
    """Each part over the replies that have it."""
    rows = [
        one.score.parts | {reward_name: one.score.reward or 0} for one in flat(groups) if not one.score.error
    ]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}
