"""Scores a completion with each of a recipe's rewards, and sums the results."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from rlctl.config.recipe import Recipe
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.rewards.code import score_code
from rlctl.engine.rewards.gym import open_gym_sandbox, score_gym
from rlctl.engine.rewards.process_pool import ProcessPool
from rlctl.engine.sandbox.service import SandboxService
from rlctl.errors import BadInput
from rlctl.rewards.base import FunctionReward, RewardSettings
from rlctl.rewards.code import CodeReward
from rlctl.rewards.gym import GymReward
from rlctl.rewards.judge import JudgeClient, JudgeReward
from rlctl.rewards.model import ModelReward
from rlctl.rewards.sources import covers, first_reward
from rlctl.rewards.types import Origin, RewardInput, RewardOutput, Score, Signature
from rlctl.text.redaction import Redactor, redactor_of, undeclared_secrets

RewardModels = Callable[[str, RewardInput], Awaitable[RewardOutput]]
"""Scores a completion with the reward model at this place in the recipe, such as `reward.0`."""


class RewardPool:
    """Computes each reward where it belongs: in reward processes, in a judge's threads, in the sandbox, or
    wherever `models` has the reward models."""

    def __init__(
        self,
        recipe: Recipe,
        code: Path | None = None,
        output: Path | None = None,
        models: RewardModels | None = None,
    ) -> None:
        """`code` is the run's copy of the user's files, and `output` is the file for what they print."""
        self._recipe = recipe
        self._models = models
        self._redact = redactor_for(recipe)
        self._rewards = {f"reward.{index}": reward for index, reward in enumerate(recipe.reward)}
        count = recipe.resources.reward_processes
        self._process_slots = asyncio.Semaphore(2 if count == "auto" else count)
        self._processes: dict[str, ProcessPool] = {}
        self._judges: dict[str, tuple[ThreadPoolExecutor, JudgeClient]] = {}
        for place, reward in self._rewards.items():
            if isinstance(reward, FunctionReward):
                self._processes[place] = ProcessPool(recipe, place, reward, code, output)
            elif isinstance(reward, JudgeReward):
                self._judges[place] = ThreadPoolExecutor(reward.concurrency, "judge"), JudgeClient(reward)
        self.signatures = dict.fromkeys(self._rewards, Signature())
        """The parameters of each of the user's functions, once the pool has been entered."""
        self.sandbox = SandboxService(recipe.sandbox)
        """The run's sandbox, which tools and self-play use too."""
        has_gym = any(isinstance(reward, GymReward) for reward in recipe.reward)
        self._gym_sandbox = open_gym_sandbox(recipe) if has_gym else None

    async def __aenter__(self) -> Self:
        """Load every reward once, so that a reward that cannot be loaded is refused now."""
        try:
            if self._recipe.needs_sandbox:
                await asyncio.to_thread(self.sandbox.require)
            await gather_or_cancel(processes.start() for processes in self._processes.values())
        except BaseException:
            await self.__aexit__()
            raise
        self.signatures |= {place: processes.signature for place, processes in self._processes.items()}
        return self

    async def __aexit__(self, *_: object) -> None:
        for processes in self._processes.values():
            await processes.close()
        self.sandbox.close()
        if self._gym_sandbox:
            self._gym_sandbox.close()
        for threads, judge in self._judges.values():
            judge.closed.set()
            threads.shutdown(wait=False, cancel_futures=True)

    @property
    def scores_groups(self) -> bool:
        """Whether a reward is in TRL's signature, and so needs `score_group` and `RewardInput.trl`."""
        return any(signature.is_trl for signature in self.signatures.values())

    async def score(self, sample: RewardInput) -> Score:
        outputs = [await self._compute(place, sample) for place in self._rewards]
        return weighted_sum(self._recipe, sample, outputs, self._redact)

    async def score_group(self, samples: Sequence[RewardInput]) -> list[Score]:
        """Score the completions of one prompt. A function in TRL's signature gets them all in one call."""
        by_reward = await gather_or_cancel(self._compute_group(place, samples) for place in self._rewards)
        return weighted_sums(self._recipe, samples, by_reward, self._redact)

    async def try_on(self, sample: RewardInput, group_size: int = 1, row: str = "the first row") -> Score:
        """Score a row for `rlctl check`, and refuse a reward that fails on it.

        A function in TRL's signature may compare a group's completions, so it gets `group_size` copies.
        """
        outputs = []
        for place in self._rewards:
            group = [sample] * (group_size if self.signatures[place].is_trl else 1)
            results = await self._compute_group(place, group)
            if error := next((output.error for output in results if output.error), None):
                cause = f"it failed on {row}, given {sample.response!r:.80}: {error}"
                if place in self._processes:
                    raise self._processes[place].refusal(cause)
                raise BadInput(place, cause, "Fix its settings.")
            outputs.append(results[0])
        return weighted_sum(self._recipe, sample, outputs, self._redact)

    async def _compute_group(self, place: str, samples: Sequence[RewardInput]) -> list[RewardOutput]:
        reward = self._rewards[place]
        if not (self.signatures[place].is_trl and covers(reward, samples[0].origin.sources)):
            return await gather_or_cancel(self._compute(place, sample) for sample in samples)
        async with self._process_slots:
            outputs = await self._processes[place].score(samples)
        return [
            fixed_output(self._recipe, reward, sample) or output
            for sample, output in zip(samples, outputs, strict=True)
        ]

    async def _compute(self, place: str, sample: RewardInput) -> RewardOutput:
        reward = self._rewards[place]
        if output := fixed_output(self._recipe, reward, sample):
            return output
        if place in self._processes:
            async with self._process_slots:
                return (await self._processes[place].score([sample]))[0]
        if place in self._judges:
            threads, judge = self._judges[place]
            return await asyncio.get_running_loop().run_in_executor(threads, judge, sample)
        if isinstance(reward, ModelReward):
            assert self._models
            return await self._models(place, sample._replace(origin=Origin(), trl=None))
        if isinstance(reward, CodeReward):
            return await self.sandbox.call(score_code, reward, sample)
        if isinstance(reward, GymReward):
            assert self._gym_sandbox
            return await self._gym_sandbox.call(score_gym, reward, sample)
        return reward.build(self._recipe.rollout.max_response_tokens)(sample)


def fixed_output(recipe: Recipe, reward: RewardSettings, sample: RewardInput) -> RewardOutput | None:
    """Return the output that `sources` or `finished_only` gives a completion, whatever it says, if any."""
    if not covers(reward, sample.origin.sources):
        return RewardOutput(None)
    if reward.finished_only and not sample.finished:
        return RewardOutput(reward.worst_value(recipe.rollout.max_response_tokens, sample.tokens))
    return None


def weighted_sums(
    recipe: Recipe, samples: Sequence[RewardInput], by_reward: Sequence[list[RewardOutput]], redact: Redactor
) -> list[Score]:
    """Combine the outputs that each reward gave for a group."""
    return [
        weighted_sum(recipe, sample, [outputs[index] for outputs in by_reward], redact)
        for index, sample in enumerate(samples)
    ]


def weighted_sum(
    recipe: Recipe, sample: RewardInput, outputs: Sequence[RewardOutput], redact: Redactor
) -> Score:
    """Combine the rewards' outputs for one completion.

    The run's secrets are redacted here, because a score also goes into teacher prompts and the sample cache.
    """
    if not outputs:
        return Score(None)
    parts: dict[str, float] = {}
    logged: dict[str, str] = {}
    terms = []
    timed_out = any(output.timed_out for output in outputs)
    for name, reward, output in zip(recipe.reward_names, recipe.reward, outputs, strict=True):
        if output.error:
            return Score(None, {}, f"reward {name!r}: {redact(output.error)}", timed_out)
        if output.value is not None:
            parts[name] = output.value
            terms.append(reward.weight * output.value)
        parts |= {f"{name}/{redact(key)}": value for key, value in output.extras.items()}
        logged |= {f"{name}/{redact(key)}": redact(text) for key, text in output.logged.items()}
    if not terms:
        return Score(None, parts, logged=logged, unscored=True)
    total = sum(terms)
    if not math.isfinite(total):
        return Score(None, {}, f"the weighted sum of the rewards is {total}, and not finite", timed_out)
    feedback = "\n\n".join(redact(output.feedback) for output in outputs if output.feedback)
    answer = outputs[first_reward(recipe.reward, sample.origin.sources)].answer
    return Score(total, parts, None, timed_out, feedback or None, answer and redact(answer), logged)


def redactor_for(recipe: Recipe) -> Redactor:
    secrets = {name: os.environ.get(name, "") for name in recipe.secret_names}
    return redactor_of(undeclared_secrets(recipe.env.set) | secrets)
