"""The objects that a plug-in step works with. Their public attributes are in docs/guides/plugins.md."""

import copy
import operator
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlctl.config.algorithms.base import AlgorithmSettings
from rlctl.config.schema.sampling import Sampling
from rlctl.engine.algorithms.chat_text import ChatText
from rlctl.engine.algorithms.context import Rollout, TrainingContext
from rlctl.engine.algorithms.rollouts import generate_groups
from rlctl.engine.algorithms.step import Step
from rlctl.engine.common.trajectory import Key, Messages
from rlctl.engine.data import prompts as stored


class Prompt:
    def __init__(self, prompt: stored.Prompt, chat: ChatText, max_tokens: int) -> None:
        self._prompt = prompt
        self._chat = chat
        self._max_tokens = max_tokens
        self.row = prompt.row
        self.messages = copy.deepcopy(prompt.messages)
        self.data_source, self.ground_truth, self.extra_info = copy.deepcopy(prompt.truth)

    def with_messages(self, messages: Messages) -> "Prompt | None":
        """Return this row with other messages, or None if they are too long or the template rejects them."""
        escape = self._chat.escape_special_tokens  # so that a quoted completion cannot forge a turn
        messages = [
            message | {"content": escape(message["content"])} if message.get("content") else message
            for message in messages
        ]
        tokens = self._chat.render(messages, self._prompt)
        if not tokens or len(tokens) > self._max_tokens:
            return None
        return Prompt(replace(self._prompt, tokens=tokens, messages=messages), self._chat, self._max_tokens)


class Completion:
    # With slots, a misspelled `advantage` raises an error.
    __slots__ = ("advantage", "feedback", "finish", "length", "prompt", "reward", "rewards", "text")

    def __init__(self, prompt: Prompt, rollout: Rollout) -> None:
        self.prompt = prompt
        self.text = rollout.trajectory.text
        self.finish = rollout.trajectory.finish
        self.length = rollout.trajectory.sampled_count
        self.reward = rollout.score.reward
        self.rewards = dict(rollout.score.parts)
        self.feedback = rollout.score.feedback
        self.advantage: Any = None
        """The plug-in sets this on each completion that is to be trained on."""


@dataclass
class SampleCall:
    """One call of `Run.sample`. `groups` is None until the call has finished."""

    greedy: bool
    groups: list[list[tuple[Rollout, Completion]]] | None = None


class Run:
    """The argument of a plug-in step. Each step gets a new one."""

    def __init__(
        self,
        context: TrainingContext,
        chat: ChatText,
        step: Step[AlgorithmSettings],
        state: dict[str, Any],
        next_prompts: Callable[[int], list[stored.Prompt]],
    ) -> None:
        self.step = step.number
        self.state = state
        self._context = context
        self._chat = chat
        self._recipe = step.recipe
        self._next_prompts = next_prompts
        # `run_plugin_step` reads these two. They are private only to the plug-in.
        self._calls: list[SampleCall] = []
        self._failures: list[Exception] = []

    def prompts(self, count: int | None = None) -> list[Prompt]:
        """Draw the next rows."""
        # The count is added to the stored position in the data, which cannot hold a NumPy integer.
        count = self._recipe.rollout.prompts_per_step if count is None else operator.index(count)
        if count < 0:
            raise ValueError("prompts takes a count of 0 or more")
        max_tokens = self._recipe.data.max_prompt_tokens
        return [Prompt(row, self._chat, max_tokens) for row in self._next_prompts(count)]

    def sample(
        self, prompts: Sequence[Prompt], samples: int | None = None, *, greedy: bool = False
    ) -> Awaitable[list[list[Completion]]]:
        """Generate a scored group for each prompt. The randomness is keyed by the order of the calls."""
        recipe = self._recipe
        prompts = list(prompts)
        if samples is None:
            samples = 1 if greedy else recipe.rollout.samples_per_prompt
        if samples < 1 or not all(isinstance(prompt, Prompt) for prompt in prompts):
            raise ValueError("sample takes a list of prompts, and at least 1 sample of each")
        key = Key(recipe.seed, "train", self.step, round=len(self._calls))
        call = SampleCall(greedy)
        self._calls.append(call)
        rows = [prompt._prompt for prompt in prompts]
        sampling = Sampling(0.0) if greedy else recipe.rollout.sampling

        async def generate() -> list[list[Completion]]:
            try:
                groups = await generate_groups(self._context, recipe, rows, key, samples, sampling)
            except Exception as error:
                self._failures.append(error)
                raise
            call.groups = [
                [(rollout, Completion(prompt, rollout)) for rollout in group]
                for prompt, group in zip(prompts, groups, strict=True)
            ]
            return [[completion for _, completion in group] for group in call.groups]

        return generate()
