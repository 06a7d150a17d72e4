"""What the user's own step is given. Its three classes are public: see docs/guides/plugins.md."""

import copy
import operator
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.context import Rollout, TrainingContext
from rlctl.engine.algorithms.rollouts import require_a_score, sample_groups
from rlctl.engine.common.trajectory import Key, Messages
from rlctl.engine.data import prompts as stored


class Prompt:
    def __init__(self, own: stored.Prompt, context: TrainingContext, max_tokens: int) -> None:
        self._own, self._context, self._max_tokens = own, context, max_tokens
        self.row = own.row
        self.messages = copy.deepcopy(own.messages)
        self.data_source, self.ground_truth, self.extra_info = copy.deepcopy(own.truth)

    def with_messages(self, messages: Messages) -> "Prompt | None":
        """The same row, asked in other words. None if that is too long, or the chat template rejects it."""
        escape_special_tokens = (
            self._context.escape_special_tokens
        )  # a reply that is quoted cannot forge a turn
        messages = [
            one | {"content": escape_special_tokens(one["content"])} if one.get("content") else one
            for one in messages
        ]
        tokens = self._context.render(messages, self._own)
        if not tokens or len(tokens) > self._max_tokens:
            return None
        return Prompt(replace(self._own, tokens=tokens, messages=messages), self._context, self._max_tokens)


class Reply:
    __slots__ = ("_own", "advantage", "feedback", "finish", "length", "prompt", "reward", "rewards", "text")

    def __init__(self, prompt: Prompt, own: Rollout) -> None:
        self._own, self.prompt = own, prompt
        self.text, self.finish = own.trajectory.text, own.trajectory.finish
        self.length = own.trajectory.sampled_count
        self.reward, self.rewards, self.feedback = own.score.reward, dict(own.score.parts), own.score.feedback
        self.advantage: Any = None
        """For the user to set. A reply that has one is trained on."""


class Run:
    """For one step."""

    def __init__(
        self,
        context: TrainingContext,
        recipe: Recipe,
        step: int,
        state: dict[str, Any],
        draw: Callable[[int], list[stored.Prompt]],
    ) -> None:
        self._context, self._recipe, self._draw = context, recipe, draw
        self._rounds, self._failures = 0, list[Exception]()
        self._sampled: dict[int, list[list[Reply]]] = {}
        self._greedy: set[int] = set()
        self.step, self.state = step, state

    def prompts(self, count: int | None = None) -> list[Prompt]:
        """The next rows."""
        # It is added to the stored position in the data, which numpy's integers cannot be part of.
        count = self._recipe.rollout.prompts_per_step if count is None else operator.index(count)
        if count < 0:
            raise ValueError("prompts takes a count of 0 or more")
        return [Prompt(row, self._context, self._recipe.data.max_prompt_tokens) for row in self._draw(count)]

    def sample(
        self, prompts: Sequence[Prompt], samples: int | None = None, *, greedy: bool = False
    ) -> Awaitable[list[list[Reply]]]:
        """A group of rewarded replies for each prompt. Its randomness is keyed by the order of the calls."""
        prompts, rollout, round = list(prompts), self._recipe.rollout, self._rounds
        count = (1 if greedy else rollout.samples_per_prompt) if samples is None else samples
        if count < 1 or not all(isinstance(one, Prompt) for one in prompts):
            raise ValueError("sample takes a list of prompts, and at least 1 sample of each")
        self._rounds += 1
        if greedy:
            self._greedy.add(round)
        key = Key(self._recipe.seed, "train", self.step, round)
        rows, temperature = [one._own for one in prompts], 0.0 if greedy else rollout.temperature

        async def groups() -> list[list[Reply]]:
            try:
                sampled = await sample_groups(
                    self._context, rows, key, count, rollout.max_response_tokens, temperature
                )
            except Exception as error:
                self._failures.append(error)
                raise
            self._sampled[round] = [
                [Reply(prompt, one) for one in group] for prompt, group in zip(prompts, sampled, strict=True)
            ]
            return [[*group] for group in self._sampled[round]]

        return groups()


@contextmanager
def own_failures_first(run: Run) -> Iterator[None]:
    """A lost worker, or a reward that fails on every reply, stays so whatever the user's code made of it."""
    try:
        yield
    finally:
        if run._failures:
            raise run._failures[0]
        if rollouts := [rollout for group in sampled_in(run) for rollout, *_ in group]:
            require_a_score(rollouts, run.step)


def is_sampling(run: Run) -> bool:
    return len(run._sampled) < run._rounds


def sampled_in(run: Run) -> list[list[tuple[Rollout, Any, bool]]]:
    """Each group, in the order of the calls. A reply comes with its advantage, and whether it is greedy."""
    return [
        [(reply._own, reply.advantage, round in run._greedy) for reply in group]
        for round in sorted(run._sampled)
        for group in run._sampled[round]
    ]
