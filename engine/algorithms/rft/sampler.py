"""Generates and scores a round's completions a batch at a time, reusing those that are in the cache."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.context import Groups, Rollout, Runtime
from rlctl.engine.algorithms.rft.sample_cache import SampleCache
from rlctl.engine.algorithms.rollouts import flatten, require_a_score, rollout_request, score_where
from rlctl.engine.algorithms.supervised import trajectory_from_data
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Key
from rlctl.engine.data.prompts import Prompt
from rlctl.rewards.types import Score


class CachedSampler:
    def __init__(self, runtime: Runtime, recipe: Recipe, cache: SampleCache, round: int, step: int) -> None:
        self._runtime = runtime
        self._recipe = recipe
        self._cache = cache
        self._step = step
        # The key omits the step, which an earlier round's threshold changes: a teacher's samples stay valid.
        self._key = Key(recipe.seed, "train", 0, round)
        self.cache_hits = 0

    async def batches(self, prompts: Sequence[Prompt], *, with_originals: bool) -> AsyncGenerator[Groups]:
        """Yield scored batches. The next batch is generated while the current batch is scored."""
        size, samples = self._recipe.rollout.prompts_per_step, self._recipe.rollout.samples_per_prompt
        models = list(self._recipe.teachers) or ["policy"]
        fingerprints = {model: await self._runtime.weights.fingerprint(model) for model in models}

        def start_batch(first: int) -> asyncio.Task[Groups]:
            self._runtime.progress.allow_pause(max(0, len(prompts) - first - size) * samples)
            return asyncio.create_task(self._generate(prompts[first : first + size], first, fingerprints))

        next_batch = start_batch(0)
        try:
            for first in range(0, len(prompts), size):
                groups = await next_batch
                if first + size < len(prompts):
                    next_batch = start_batch(first + size)
                if with_originals:
                    for group in groups:
                        group.append(self._original(group))
                await self._score(groups)
                yield groups
        finally:
            next_batch.cancel()

    def _original(self, group: list[Rollout]) -> Rollout:
        prompt = group[0].prompt
        key = group[0].trajectory.key._replace(sample=len(group))
        return Rollout(prompt, trajectory_from_data(self._runtime.chat, prompt.episodes[0], key), Score(None))

    async def _generate(self, prompts: Sequence[Prompt], first: int, fingerprints: dict[str, str]) -> Groups:
        """Whole batches are cached, since on the transformers fallback a completion depends on its batch."""
        settings = self._recipe.rollout
        requests = [
            replace(
                rollout_request(
                    self._recipe, self._key._replace(prompt=index, sample=sample), prompt, settings.sampling
                ),
                model=self._recipe.teacher_of(prompt.columns) or "policy",
            )
            for index, prompt in enumerate(prompts, first)
            for sample in range(settings.samples_per_prompt)
        ]
        cache_key = [replace(request, model=fingerprints[request.model]) for request in requests]
        rows = [prompt for prompt in prompts for _ in range(settings.samples_per_prompt)]
        trajectories = await asyncio.to_thread(self._cache.read_trajectories, cache_key, rows)
        self.cache_hits += len(trajectories)
        if not trajectories:
            played = await gather_or_cancel(map(self._runtime.context.generate_episode, rows, requests))
            trajectories = [trajectory for _, trajectory in played]
            await asyncio.to_thread(self._cache.write_trajectories, cache_key, rows, trajectories)
        rollouts = [
            Rollout(row.as_played(trajectory), trajectory, Score(None))
            for row, trajectory in zip(rows, trajectories, strict=True)
        ]
        size = settings.samples_per_prompt
        return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]

    async def _score(self, groups: Groups) -> None:
        context, rollouts = self._runtime.context, flatten(groups)
        inputs = [context.reward_input(rollout.prompt, rollout.trajectory) for rollout in rollouts]
        cached = await asyncio.to_thread(self._cache.read_scores, inputs)
        for rollout, score in zip(rollouts, cached, strict=False):
            rollout.score = score
        await score_where(context, groups, lambda rollout: not cached or bool(rollout.score.error))
        require_a_score(rollouts, self._step)
        scores = [rollout.score for rollout in rollouts]
        if scores != cached:
            await asyncio.to_thread(self._cache.write_scores, inputs, scores)
