"""A run that only evaluates. It stores each rewarded group, so a restart goes on where the last one ended."""

import asyncio
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from rlctl.config.algorithms.eval import EvalSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.context import Groups, Rollout, Runtime
from rlctl.engine.algorithms.evaluation import generate_eval_groups, summarize_evaluation
from rlctl.engine.algorithms.rollouts import flatten
from rlctl.engine.algorithms.step import Step, StepOutput
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.data.prompts import Prompt
from rlctl.rewards.types import Score
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.files import write_atomically


class _Stored(msgspec.Struct):
    code_version: str
    groups: list[list[Rollout]]


class EvaluationOnly(Algorithm[EvalSettings]):
    def __init__(self, folder: RunFolder, recipe: Recipe, runtime: Runtime) -> None:
        super().__init__(folder, recipe, runtime)
        self._stored = folder.root / "evaluation"
        self._code_version = folder.code.name
        self._is_batch_invariant = Plan.read(folder.plan).model.is_native

    async def evaluate(self, step: Step[EvalSettings], prompts: Sequence[Prompt]) -> StepOutput:
        recipe = step.recipe
        self._stored.mkdir(exist_ok=True)
        samples = recipe.eval.samples_per_prompt

        async def groups_from(first: int, count: int, prompts_left: int) -> Groups:
            groups = await self._groups(recipe, prompts, first, count)
            self.runtime.progress.allow_pause(prompts_left * samples)
            return groups

        if self._is_batch_invariant or recipe.rollout.is_server:
            parts = await gather_or_cancel(groups_from(first, 1, 0) for first in range(len(prompts)))
        else:  # a padded completion depends on its batch, so whole batches are stored
            samplers = recipe.resources.nodes * recipe.workers_per_node
            count = samplers * max(1, recipe.rollout.max_batch_size // samples)
            parts, first = [], 0
            while first < len(prompts):
                parts.append(await groups_from(first, count, max(0, len(prompts) - first - 2 * count)))
                first += len(parts[-1])
        return summarize_evaluation([group for part in parts for group in part], recipe)

    def clean_up(self) -> None:
        shutil.rmtree(self._stored, ignore_errors=True)

    async def _groups(self, recipe: Recipe, prompts: Sequence[Prompt], first: int, count: int) -> Groups:
        """The batch that starts at `first`. A stored batch keeps its size, though an OOM lowers `count`."""
        path = self._stored / f"{first}.msgpack"
        stored = _read(path)  # not in a thread, so that requests reach the sampler in the order of the rows
        outdated = [
            rollout
            for rollout in flatten(stored.groups)
            if rollout.score.error or stored.code_version != self._code_version
        ]
        groups = stored.groups
        if not groups or (outdated and recipe.tool):  # an episode depends on the user's code too
            batch = prompts[first : first + (len(groups) or count)]
            groups = await generate_eval_groups(self.context, recipe, batch, 0, first)
        elif outdated:
            scores = await gather_or_cancel(
                self.context.reward(rollout.prompt, rollout.trajectory) for rollout in outdated
            )
            for rollout, score in zip(outdated, scores, strict=True):
                rollout.score = score
        else:
            return groups
        await asyncio.to_thread(_write, path, self._code_version, groups)
        return groups


def _read(path: Path) -> _Stored:
    """A file that is absent or damaged has no groups."""
    try:
        return msgspec.msgpack.decode(
            path.read_bytes(), type=_Stored, dec_hook=lambda _, data: np.frombuffer(data, "<f4")
        )
    except (FileNotFoundError, ValueError):
        return _Stored("", [])


def _write(path: Path, code_version: str, groups: Groups) -> None:
    def storable(rollout: Rollout) -> Rollout:
        """An error's text is left out: it may hold a secret, and the reward is tried again anyway."""
        score = Score(None, error="failed") if rollout.score.error else rollout.score
        return Rollout(rollout.prompt, rollout.trajectory, score)

    stored = _Stored(code_version, [[storable(rollout) for rollout in group] for group in groups])
    write_atomically(
        path, msgspec.msgpack.encode(stored, enc_hook=lambda array: array.astype("<f4").tobytes())
    )
