"""Self-play, after Absolute Zero.

The policy proposes tasks, is rewarded for those at the edge of its ability, and solves them. One update
covers both roles.
"""

from pathlib import Path
from statistics import fmean

from rlctl.config.algorithms.selfplay import SelfPlaySettings
from rlctl.engine.algorithms.context import Groups
from rlctl.engine.algorithms.experience import Experience
from rlctl.engine.algorithms.policy_gradient import PolicyGradient
from rlctl.engine.algorithms.rollouts import flatten, require_a_score, rewards_vary, without_errors
from rlctl.engine.algorithms.selfplay.buffers import Buffers
from rlctl.engine.algorithms.selfplay.game import Game
from rlctl.engine.algorithms.step import Step
from rlctl.run import tasks
from rlctl.system.files import write_atomically

_CHECKPOINT_FILE = "tasks.json"


class SelfPlay(PolicyGradient[SelfPlaySettings]):
    async def collect(self, step: Step[SelfPlaySettings]) -> Experience:
        game = Game(self.runtime, step, self._buffers)
        proposals = await game.propose()
        solutions = await game.solve()
        groups = [group for type_groups in proposals + solutions for group in type_groups]
        require_a_score(flatten(groups), step.number)
        self._publish_tasks()

        # Task-relative REINFORCE++: each task type and role has its own baseline.
        trained = proposals + solutions if step.settings.train_proposer else solutions
        role_groups = [flatten(type_groups) for type_groups in trained]
        rollouts, metrics = await self.assign_advantages(step, "grpo", role_groups)
        metrics["zero_variance_fraction"] = fmean(not rewards_vary(group) for group in role_groups)
        for task_type, proposed, solved in zip(step.settings.task_types, proposals, solutions, strict=True):
            means = _mean_scores(proposed, "proposer_reward") | _mean_scores(solved, "solver_reward")
            means["buffer"] = len(self._buffers.of(task_type))
            metrics |= {f"selfplay/{task_type}/{name}": value for name, value in means.items()}
        return Experience(groups, rollouts, metrics)

    def checkpoint_files(self) -> dict[str, bytes]:
        return {_CHECKPOINT_FILE: self._packed_tasks}

    def restore(self, checkpoint: Path | None) -> None:
        path = checkpoint / _CHECKPOINT_FILE if checkpoint else self.folder.seed_tasks
        self._buffers = Buffers(tasks.unpack(path.read_bytes()))
        self._publish_tasks()

    def _publish_tasks(self) -> None:
        self._packed_tasks = tasks.pack(self._buffers.of())
        write_atomically(self.folder.tasks, self._packed_tasks)


def _mean_scores(groups: Groups, reward_name: str) -> dict[str, float]:
    """Average the reward, and each of its parts over the completions that have that part."""
    scores = [rollout.score for rollout in without_errors(flatten(groups))]
    rows = [score.parts | {reward_name: score.reward or 0} for score in scores]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}
