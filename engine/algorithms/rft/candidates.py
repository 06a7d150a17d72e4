"""A round's rewarded replies, a batch of prompts at a time. What is in the cache is not made again."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.chat_text import reward_input
from rlctl.engine.algorithms.context import Groups, Rollout, Runtime
from rlctl.engine.algorithms.rft.sample_cache import SampleCache
from rlctl.engine.algorithms.rollouts import flatten, require_a_score
from rlctl.engine.algorithms.supervised import trajectory_from_data
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Key, Request, Trajectory
from rlctl.engine.data.prompts import Prompt
from rlctl.rewards.types import Score

Batch = list[tuple[Prompt, list[Trajectory]]]


class Candidates:
    def __init__(self, runtime: Runtime, recipe: Recipe, cache: SampleCache, round: int, step: int) -> None:
        self._runtime, self._recipe, self._cache, self._step = runtime, recipe, cache, step
        # Without the step, which an earlier round's threshold would change: a teacher's samples stay good.
        self._key = Key(recipe.seed, "train", 0, round)
        self.cached = 0
        """Replies that were not sampled again."""

    async def batches(self, prompts: Sequence[Prompt], *, with_originals: bool) -> AsyncGenerator[Groups]:
        """One batch is sampled while the one before it is rewarded."""
        rollout = self._recipe.rollout
        names = [f"teacher.{index}" for index in range(len(self._recipe.teacher))]
        models = {name: await self._runtime.weights.fingerprint(name) for name in names or ["policy"]}

        def begin(first: int) -> asyncio.Task[Batch]:
            self._runtime.progress.allow_pause(
                max(0, len(prompts) - first - rollout.prompts_per_step) * rollout.samples_per_prompt
            )
            return asyncio.create_task(
                self._sample(prompts[first : first + rollout.prompts_per_step], first, models)
            )

        coming = begin(0)
        try:
            for first in range(0, len(prompts), rollout.prompts_per_step):
                batch = await coming
                if (following := first + rollout.prompts_per_step) < len(prompts):
                    coming = begin(following)
                for prompt, replies in batch if with_originals else ():
                    key = replies[0].key._replace(sample=len(replies))
                    replies.append(trajectory_from_data(self._runtime.chat, prompt.episodes[0], key))
                yield await self._reward(batch)
        finally:
            coming.cancel()

    async def _sample(self, prompts: Sequence[Prompt], first: int, models: dict[str, str]) -> Batch:
        """Whole batches are cached, since on the padded path a reply depends on its batch."""
        rollout, count = self._recipe.rollout, self._recipe.rollout.samples_per_prompt
        requests = [
            Request(
                self._key._replace(prompt=place, sample=sample),
                prompt.tokens,
                rollout.max_response_tokens,
                rollout.temperature,
                self._recipe.teacher_of(prompt.columns) or "policy",
            )
            for place, prompt in enumerate(prompts, first)
            for sample in range(count)
        ]
        asked = [replace(request, model=models[request.model]) for request in requests]
        if replies := await asyncio.to_thread(self._cache.replies, asked):
            self.cached += len(replies)
        else:
            replies = await gather_or_cancel(map(self._runtime.context.generate, requests))
            await asyncio.to_thread(self._cache.keep_replies, asked, replies)
        return [(prompt, replies[place * count :][:count]) for place, prompt in enumerate(prompts)]

    async def _reward(self, batch: Batch) -> Groups:
        groups = [[Rollout(prompt, one, Score(None)) for one in replies] for prompt, replies in batch]
        cases = [reward_input(one.prompt, one.trajectory) for one in flatten(groups)]
        known = await asyncio.to_thread(self._cache.scores, cases)

        async def reward(index: int, one: Rollout) -> None:
            is_known = known and not known[index].error
            one.score = (
                known[index] if is_known else await self._runtime.context.reward(one.prompt, one.trajectory)
            )

        await gather_or_cancel(reward(*pair) for pair in enumerate(flatten(groups)))
        require_a_score(flatten(groups), self._step)
        if (scores := [one.score for one in flatten(groups)]) != known:
            await asyncio.to_thread(self._cache.keep_scores, cases, scores)
        return groups
