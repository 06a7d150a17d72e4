"""One episode: the model's turns and what answers them, as token ids that are only ever appended to."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlctl.config.recipe import Recipe
from rlctl.config.schema.metrics import EPISODE_COUNTS
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.chat.tool_calls import Call, MalformedCall, parameter_schemas, parse_turn
from rlctl.engine.common.trajectory import Completion, Key, Messages, Request, Trajectory, keyed_bits
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.rollout.tools.toolbox import Broken, Kit, Toolbox
from rlctl.errors import RlctlError, describe
from rlctl.run.events import Observation, Segment
from rlctl.text.thinking import after_thinking

Sample = Callable[[Request], Awaitable[Completion]]


def seed_of(key: Key) -> int:
    """The same for a group, so that its replies meet the same world."""
    return int(keyed_bits(1, *key._replace(sample=0))[0] % 2**31)


@dataclass
class _Episode:
    """What has been said so far."""

    segments: list[Segment]
    replies: list[Completion] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    text: str = ""

    @property
    def tokens(self) -> list[int]:
        return [token for segment in self.segments for token in segment.tokens]


class Episodes:
    def __init__(self, recipe: Recipe, box: Toolbox, renderer: Renderer) -> None:
        self._box, self._render, self._limits = box, renderer, recipe.episode
        self._longest_prompt = recipe.data.max_prompt_tokens
        self._format, self._schemas = renderer.tool_template.format, parameter_schemas(box.schemas)

    async def play(self, prompt: Prompt, request: Request, sample: Sample) -> tuple[Prompt, Trajectory]:
        """Returns the prompt too, to which an environment may have added."""
        with closing(Kit(self._box, prompt.truth)) as kit:
            prompt = await self._begin(prompt, kit, seed_of(request.key))
            episode, finish, earned, error = _Episode([Segment("prompt", prompt.tokens)]), "", 0.0, None
            try:
                while not finish:
                    finish = await self._turn(episode, kit, request, sample)
            except Broken as broken:
                finish, error = "error", str(broken)
            try:
                earned = await kit.finish()
            except Broken as broken:
                error = error or str(broken)
        replies = episode.replies
        counts = dict.fromkeys(EPISODE_COUNTS, 0) | kit.counts
        counts |= {"episode/turns": len(replies), "episode/turn_limit": int(finish == "turns")}
        counts["prefill_tokens"] = sum(reply.prefilled for reply in replies)
        arrays = {
            "sampler_logprob": np.concatenate([reply.logprobs for reply in replies]),
            "entropy": np.concatenate([reply.entropy for reply in replies]),
        }
        return prompt, Trajectory(
            *(request.key, episode.segments, finish, arrays, episode.text),
            counts=counts,
            observations=episode.observations,
            earned=earned,
            tool_rewards=kit.tool_rewards,
            error=error,
        )

    async def _turn(self, episode: _Episode, kit: Kit, first: Request, sample: Sample) -> str:
        """The model's turn, and what answers it. Returns how the episode ends, if it does."""
        turn, tokens = len(episode.replies), episode.tokens
        is_last = turn + 1 == self._limits.max_turns
        left = first.max_tokens - len(tokens) + len(episode.segments[0].tokens)
        request = replace(first, key=first.key._replace(turn=turn), prompt=tokens, max_tokens=left)
        reply = await sample(replace(request, goes_on=not is_last, alone=bool(turn or self._box.environment)))
        episode.replies.append(reply)
        before = episode.segments[-1].tokens
        episode.segments.append(Segment("model", reply.tokens, reply.version))
        episode.text += self._render.completion_text(before, reply.tokens)
        if reply.finish == "length":
            return "length"

        written = self._render.completion_text(before, reply.tokens[:-1], special=True)
        calls = parse_turn(written, self._format, self._schemas).calls if self._box.owners else []
        if calls:
            results = [] if is_last else await self._run(kit, calls)
        elif (observation := await kit.step(after_thinking(written).strip())) is not None:
            results = [observation]
        else:
            return "stop"
        if is_last:
            return "turns"

        shorter = [self._render.shortened(one, self._limits.max_tool_output_tokens) for one in results]
        kit.counts["tools/cut"] += sum(one != other for one, other in zip(results, shorter, strict=True))
        if calls:
            between = self._render.after_calls(calls[: len(shorter)], shorter, turn, reply.tokens[-1])
        else:
            between = self._render.between_turns("user", shorter)
        if len(reply.tokens) + len(between) >= left:
            return "length"
        start = len(episode.text)
        episode.segments.append(Segment("tool", between))
        # A think block that the template opens here is shown with the next turn.
        opened = self._render.open_block(between)
        episode.text += self._render.decode(between, special=False).removesuffix(opened)
        episode.observations.append(
            Observation("tool" if calls else "environment", shorter, start, len(episode.text))
        )
        return ""

    async def _begin(self, prompt: Prompt, kit: Kit, seed: int) -> Prompt:
        """Add the environment's first observation to the prompt."""
        place = f"the environment, for row {prompt.row}"
        try:
            if not (opening := await kit.reset(seed)):
                return prompt
        except Broken as error:
            raise RlctlError(place, str(error), "Mend it. Then `rlctl resume RUN --reload-code`.") from None
        escape_special_tokens = [
            message | {"content": self._render.escape_special_tokens(message["content"])}
            for message in opening
        ]
        messages = _with_observation(prompt.messages, escape_special_tokens)
        try:
            tokens = self._render(messages, prompt.tools)
        except Exception as error:  # a template can raise anything
            cause = f"the chat template rejects the messages that reset gave ({describe(error)[:200]})"
            raise RlctlError(place, cause, "Mend it. Then `rlctl resume RUN --reload-code`.") from None
        if len(tokens) > self._longest_prompt:
            cause = f"with its first observation, the prompt has {len(tokens)} tokens"
            raise RlctlError(place, cause, "Raise data.max_prompt_tokens.")
        return replace(prompt, messages=messages, tokens=tokens)

    async def _run(self, kit: Kit, calls: list[Call | MalformedCall]) -> list[str]:
        """In order, since one may depend on another."""
        most = self._limits.max_calls_per_turn
        kit.counts["tools/malformed"] += sum(isinstance(call, MalformedCall) for call in calls[:most])
        kit.counts["tools/over_limit"] += len(calls[most:])
        results = [
            await kit.call(call) if isinstance(call, Call) else self._complaint(call) for call in calls[:most]
        ]
        return results + [f"Error: only the first {most} calls of a turn are run."] * (len(calls) > most)

    def _complaint(self, call: MalformedCall) -> str:
        """An example with special tokens is left out, since a result has them broken up."""
        example = self._render.tool_template.example
        advice = f" Write {example}." if self._render.escape_special_tokens(example) == example else ""
        return f"Error: the call is malformed: {call.cause}.{advice}"


def _with_observation(prompt: Messages, observation: Messages) -> Messages:
    """A system message joins the prompt's, and a first user message joins the prompt's last message. The
    others follow, before any prefill."""
    messages = [*prompt]
    prefill = [messages.pop()] if messages[-1]["role"] == "assistant" else []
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
    """An environment may repeat the row's own message, which is then given once."""
    if message.get("content") == addition["content"]:
        return message
    return message | {"content": f"{message.get('content') or ''}\n\n{addition['content']}"}
