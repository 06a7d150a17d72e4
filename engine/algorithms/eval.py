"""A run that only evaluates. It stores each scored group, so that a restart does not repeat finished work."""

import asyncio
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from rlctl.config.algorithms.eval import EvalSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.context import Groups, Rollout, Runtime
from rlctl.engine.algorithms.evaluation import generate_eval_groups, summarize_evaluation
from rlctl.engine.algorithms.reward_errors import without_error_text
from rlctl.engine.algorithms.rollouts import flatten, score_where
from rlctl.engine.algorithms.step import Step, StepOutput
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import pack, unpack
from rlctl.engine.data.prompts import Prompt
from rlctl.rewards.types import Truth
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.files import write_atomically


class _StoredBatch(msgspec.Struct):
    code_version: str
    groups: list[list[Rollout]]


class EvaluationOnly(Algorithm[EvalSettings]):
    def __init__(self, folder: RunFolder, recipe: Recipe, runtime: Runtime) -> None:
        super().__init__(folder, recipe, runtime)
        self._store = folder.root / "evaluation"
        self._code_version = folder.code.name
        self._is_batch_invariant = Plan.read(folder.plan).model.is_native

    async def evaluate(self, step: Step[EvalSettings], prompts: Sequence[Prompt]) -> StepOutput:
        recipe = step.recipe
        self._store.mkdir(exist_ok=True)
        samples = recipe.eval.samples_per_prompt

        async def batch_at(first: int, count: int, prompts_left: int) -> Groups:
            groups = await self._batch(recipe, prompts, first, count)
            self.runtime.progress.allow_pause(prompts_left * samples)
            return groups

        if self._is_batch_invariant or recipe.rollout.is_server:
            batches = await gather_or_cancel(batch_at(first, 1, 0) for first in range(len(prompts)))
        else:  # on the transformers fallback a completion depends on its batch, so batches are stored
            workers = recipe.resources.nodes * recipe.workers_per_node
            count = workers * max(1, recipe.rollout.max_batch_size // samples)
            batches = []
            first = 0
            while first < len(prompts):
                batches.append(await batch_at(first, count, max(0, len(prompts) - first - 2 * count)))
                first += len(batches[-1])
        return summarize_evaluation([group for batch in batches for group in batch], recipe)

    def clean_up(self) -> None:
        shutil.rmtree(self._store, ignore_errors=True)

    async def _batch(self, recipe: Recipe, prompts: Sequence[Prompt], first: int, count: int) -> Groups:
        """Load or generate the batch at `first`. A stored batch keeps its size if an OOM lowers `count`."""
        path = self._store / f"{first}.msgpack"
        stored = _read(path)  # not in a thread, so that requests reach the sampler in the order of the rows
        groups = stored.groups

        def is_outdated(rollout: Rollout) -> bool:
            return bool(rollout.score.error) or stored.code_version != self._code_version

        outdated = any(map(is_outdated, flatten(groups)))
        for prompt, group in zip(prompts[first : first + len(groups)], groups, strict=True):
            for rollout in group:
                rollout.prompt = replace(prompt, tokens=rollout.prompt.tokens)
        if not groups or (outdated and recipe.plays_episodes):  # an episode depends on the user's code too
            batch = prompts[first : first + (len(groups) or count)]
            groups = await generate_eval_groups(self.context, recipe, batch, 0, first)
        elif outdated:
            await score_where(self.context, groups, is_outdated)
        else:
            return groups
        await asyncio.to_thread(_write, path, self._code_version, groups)
        return groups


def _read(path: Path) -> _StoredBatch:
    """Read a stored batch. A missing or damaged file has no groups."""
    try:
        return unpack(path.read_bytes(), _StoredBatch)
    except (FileNotFoundError, ValueError):
        return _StoredBatch("", [])


def _write(path: Path, code_version: str, groups: Groups) -> None:
    storable = [list(map(_storable, group)) for group in groups]
    write_atomically(path, pack(_StoredBatch(code_version, storable)))


def _storable(rollout: Rollout) -> Rollout:
    """Leave out the row, which the run has anyway, and whose integers may be too large for MessagePack."""
    prompt = Prompt(rollout.prompt.row, rollout.prompt.tokens, Truth(None, None, None))
    return replace(rollout, prompt=prompt, score=without_error_text(rollout.score))
