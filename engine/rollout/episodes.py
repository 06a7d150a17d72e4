"""Plays multi-turn episodes. The model's turns and the observations form one append-only token sequence."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from rlctl.config.recipe import Recipe
from rlctl.config.schema.metrics import EPISODE_COUNTS
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.chat.tool_calls import Call, MalformedCall, parameter_schemas, parse_turn
from rlctl.engine.common.trajectory import Completion, Key, Messages, Request, Sample, Trajectory, keyed_bits
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.rollout.tools.toolbox import EpisodeError, EpisodeTools, Toolbox
from rlctl.errors import RlctlError, describe
from rlctl.run.events import Observation, Segment
from rlctl.text.thinking import after_thinking

_FIX = "Fix the environment. Then `rlctl resume RUN --reload-code`."
_FIRST_HELD_OUT_SEED = 2**30
EMPTY_OBSERVATION = (
    "its first observation is empty, and with no data file there is no other prompt",
    "Return the task from reset, or give the recipe a data file.",
)
"""The cause and the fix of an error."""


def environment_seed(prompt: Prompt, key: Key) -> int:
    """Return the environment's seed. A group shares it, so that its episodes start from the same state.

    With no data file the seed is the task. Every evaluation of every run then has the same seeds, which
    lie above those of training.
    """
    if not prompt.is_seeded:
        return int(keyed_bits(1, *key._replace(sample=0))[0] % 2**31)
    if key.purpose == "evaluate":
        return _FIRST_HELD_OUT_SEED + prompt.row - 1
    return int(keyed_bits(1, key.seed, "task", prompt.row)[0] % _FIRST_HELD_OUT_SEED)


def is_empty_observation(observation: Messages) -> bool:
    return not any(message["role"] != "system" and message["content"].strip() for message in observation)


@dataclass
class _Episode:
    """The state of an episode in progress."""

    opened: str
    """The mark of a think block that the prompt or the last observation leaves open, if any."""
    segments: list[Segment] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    text: str = ""

    def append(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.tokens = self.tokens + segment.tokens  # a new list, since a request holds the old one


class EpisodeRunner:
    def __init__(self, recipe: Recipe, toolbox: Toolbox, renderer: Renderer, sample: Sample) -> None:
        self._toolbox = toolbox
        self._sample = sample
        self._renderer = renderer
        self._limits = recipe.episode
        self._max_prompt_tokens = recipe.data.max_prompt_tokens
        self._format = renderer.tool_template.format
        self._schemas = parameter_schemas(toolbox.schemas)

    async def play(self, prompt: Prompt, request: Request) -> tuple[Prompt, Trajectory]:
        """Play an episode. The prompt is returned too, since the environment may have added to it."""
        with closing(EpisodeTools(self._toolbox, prompt.truth)) as tools:
            prompt = await self._reset(prompt, tools, environment_seed(prompt, request.key))
            episode = _Episode(self._renderer.open_block(prompt.tokens))
            episode.append(Segment("prompt", prompt.tokens))
            finish = ""
            earned = 0.0
            error = None
            try:
                while not finish:
                    finish = await self._play_turn(episode, tools, request)
            except EpisodeError as failure:
                finish, error = "error", str(failure)
            try:
                earned = await tools.finish()
            except EpisodeError as failure:
                error = error or str(failure)
        completions = episode.completions
        counts = dict.fromkeys(EPISODE_COUNTS, 0) | tools.counts
        counts |= {"episode/turns": len(completions), "episode/turn_limit": 1 if finish == "turns" else 0}
        counts["prefill_tokens"] = sum(completion.prefilled for completion in completions)
        arrays = {
            "sampler_logprob": np.concatenate([completion.logprobs for completion in completions]),
            "entropy": np.concatenate([completion.entropy for completion in completions]),
        }
        return prompt, Trajectory(
            *(request.key, episode.segments, finish, arrays, episode.text),
            counts=counts,
            observations=episode.observations,
            earned=earned,
            tool_rewards=tools.tool_rewards,
            error=error,
        )

    async def _play_turn(self, episode: _Episode, tools: EpisodeTools, first: Request) -> str:
        """Sample a turn, and append its observation. Returns the finish reason, or "" to go on."""
        turn = len(episode.completions)
        tokens = episode.tokens
        is_last = turn + 1 == self._limits.max_turns
        remaining = first.max_tokens - len(tokens) + len(episode.segments[0].tokens)
        request = replace(
            first,
            key=first.key._replace(turn=turn),
            prompt=tokens,
            max_tokens=remaining,
            may_continue=not is_last,
            alone=bool(turn or self._toolbox.environment),
        )
        completion = await self._sample(request)
        episode.completions.append(completion)
        episode.append(completion.segment)
        episode.text += self._renderer.continuation_text(episode.opened, completion.tokens)
        if completion.finish == "length":
            return "length"

        *written, last = completion.tokens
        stop_token = last if last in self._renderer.stop_tokens else None
        if stop_token is None:  # a stop string ended the turn
            written.append(last)
        turn_text = self._renderer.continuation_text(episode.opened, written, special=True)
        calls = parse_turn(turn_text, self._format, self._schemas).calls if self._toolbox.owners else []
        if calls:
            results = [] if is_last else await self._run_calls(tools, calls)
            if tools.is_over:
                return "stop"
        elif (observation := await tools.step(after_thinking(turn_text).strip())) is not None:
            results = [observation]
        else:
            return "stop"
        if is_last:
            return "turns"

        truncated = [
            self._renderer.truncate_middle(text, self._limits.max_tool_output_tokens) for text in results
        ]
        tools.counts["tools/cut"] += sum(
            1 for text, cut in zip(results, truncated, strict=True) if text != cut
        )
        if calls:
            observed = self._renderer.after_calls(calls[: len(truncated)], truncated, turn, stop_token)
        else:
            observed = self._renderer.between_turns("user", truncated, stop_token)
        if len(completion.tokens) + len(observed) >= remaining:
            return "length"
        start = len(episode.text)
        episode.append(Segment("tool", observed))
        # A think block that the template opens here is shown with the next turn.
        episode.opened = self._renderer.open_block(observed)
        episode.text += self._renderer.decode(observed, special=False).removesuffix(episode.opened)
        role: Literal["tool", "environment"] = "tool" if calls else "environment"
        episode.observations.append(Observation(role, truncated, start, len(episode.text)))
        return ""

    async def _reset(self, prompt: Prompt, tools: EpisodeTools, seed: int) -> Prompt:
        """Add the environment's first observation to the prompt."""
        place = f"the environment, for {f'seed {seed}' if prompt.is_seeded else f'row {prompt.row}'}"
        try:
            opening = await tools.reset(seed)
        except EpisodeError as error:
            raise RlctlError(place, str(error), _FIX) from None
        if prompt.is_seeded and is_empty_observation(opening):
            raise RlctlError(place, *EMPTY_OBSERVATION)
        if not opening:
            return prompt
        escape = self._renderer.escape_special_tokens
        escaped = [message | {"content": escape(message["content"])} for message in opening]
        messages = _with_observation(prompt.messages, escaped)
        try:
            tokens = self._renderer(messages, prompt.tools)
        except Exception as error:  # a template can raise anything
            cause = f"the chat template rejects the messages that reset gave ({describe(error)[:200]})"
            raise RlctlError(place, cause, _FIX) from None
        if len(tokens) > self._max_prompt_tokens:
            cause = f"with its first observation, the prompt has {len(tokens)} tokens"
            raise RlctlError(place, cause, "Raise data.max_prompt_tokens.")
        return replace(prompt, messages=messages, tokens=tokens)

    async def _run_calls(self, tools: EpisodeTools, calls: list[Call | MalformedCall]) -> list[str]:
        """Run a turn's tool calls in order, since a call may depend on an earlier one."""
        limit = self._limits.max_calls_per_turn
        tools.counts["tools/malformed"] += sum(1 for call in calls[:limit] if isinstance(call, MalformedCall))
        tools.counts["tools/over_limit"] += len(calls[limit:])
        results = []
        for call in calls[:limit]:
            results.append(
                await tools.call(call) if isinstance(call, Call) else self._describe_malformed(call)
            )
        if len(calls) > limit:
            results.append(f"Error: only the first {limit} calls of a turn are run.")
        return results

    def _describe_malformed(self, call: MalformedCall) -> str:
        """Describe a malformed call. An example with special tokens is left out: they would be escaped."""
        example = self._renderer.tool_template.example
        advice = f" Write {example}." if self._renderer.escape_special_tokens(example) == example else ""
        return f"Error: the call is malformed: {call.cause}.{advice}"


def _with_observation(prompt: Messages, observation: Messages) -> Messages:
    """Merge the environment's first observation into the prompt.

    A system message joins the prompt's system message, and a first user message joins the prompt's last
    message. The other messages follow, before any prefill.
    """
    messages = [*prompt]
    prefill = [messages.pop()] if messages and messages[-1]["role"] == "assistant" else []
    turns = [message for message in observation if message["role"] != "system"]
    if turns and messages and turns[0]["role"] == "user" and messages[-1]["role"] != "system":
        messages[-1] = _joined(messages[-1], turns.pop(0))
    for system in (message for message in observation if message["role"] == "system"):
        if messages and messages[0]["role"] == "system":
            messages[0] = _joined(messages[0], system)
        else:
            messages.insert(0, system)
    return messages + turns + prefill


def _joined(message: dict[str, Any], addition: dict[str, Any]) -> dict[str, Any]:
    """Append one message's text to another's, unless the environment only repeats the row's message."""
    if message.get("content") == addition["content"]:
        return message
    return message | {"content": f"{message.get('content') or ''}\n\n{addition['content']}"}
