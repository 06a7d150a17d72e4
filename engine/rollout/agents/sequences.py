"""Arranges the turns of an agent's episode as sequences to train on, and as a list of calls to show.

The turns form a tree, in which a turn's parent is the turn that it extends. Each turn is trained on in one
sequence. In any other sequence that passes through that turn, the turn is part of the prompt.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlctl.engine.chat.messages import REASONING_KEYS
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common.trajectory import AgentRecord, Key, Messages, Trajectory
from rlctl.engine.endpoint.types import ChatRequest
from rlctl.engine.rollout.agents import history
from rlctl.engine.rollout.agents.chat_model import Generation
from rlctl.run.events import AgentCall, Segment


@dataclass(eq=False)
class Turn:
    """One completion of an episode."""

    order: tuple[int, bytes, int]
    """Its call's repeat count and id, and the index of its choice. None of these depends on timing."""
    request: ChatRequest
    generation: Generation
    parent: "Turn | None"
    history: bytes
    """The hash of the request's conversation, followed by this completion."""
    started: int = 0
    answered: int = 0

    def tokens_after(self, parent: "Turn | None") -> list[int]:
        """Return the part of the prompt that follows a parent's completion."""
        start = len(parent.generation.prompt) + len(parent.generation.completion.tokens) if parent else 0
        return self.generation.prompt[start:]


class Refusal(NamedTuple):
    message: str
    time: int


def as_sequences(turns: Sequence[Turn]) -> list[list[Turn]]:
    """A turn's first child continues its sequence. Shorter prompts go first, so a parent precedes a child."""
    sequences: list[list[Turn]] = []
    ending_with: dict[Turn | None, list[Turn]] = {}
    for turn in sorted(turns, key=lambda turn: (len(turn.generation.prompt), turn.order)):
        sequence = ending_with.pop(turn.parent, [])
        if not sequence:
            sequences.append(sequence)
        sequence.append(turn)
        ending_with[turn] = sequence
    return sequences


def in_order_made(turns: Sequence[Turn]) -> list[Turn]:
    """Order turns by time. Calls that overlapped, directly or through others, are ordered by content."""
    waves: dict[Turn, int] = {}
    wave = wave_end = -1
    for turn in sorted(turns, key=lambda turn: turn.started):
        if turn.started > wave_end:
            wave += 1
        waves[turn] = wave
        wave_end = max(wave_end, turn.answered)
    return sorted(turns, key=lambda turn: (waves[turn], len(turn.request.messages), turn.order))


def as_trajectory(
    key: Key,
    turns: Sequence[Turn],
    refusals: Sequence[Refusal],
    renderer: Renderer,
    redact: Callable[[str], str],
) -> Trajectory:
    sequences, made = as_sequences(turns), in_order_made(turns)
    added = {turn: renderer.decode(turn.tokens_after(turn.parent), special=True) for turn in turns}
    segments: list[Segment] = []
    transcript: list[str] = []
    for sequence in sequences:
        for turn in sequence:
            generation, completion = turn.generation, turn.generation.completion
            if turn is sequence[0]:
                transcript += [f"\n\n{added[turn]}"] if segments else []
                segments.append(Segment("prompt", generation.prompt))
            else:
                transcript.append(added[turn])
                segments.append(Segment("tool", turn.tokens_after(turn.parent)))
            transcript.append(generation.text)
            segments.append(completion.segment)
    completions = [turn.generation.completion for sequence in sequences for turn in sequence]
    empty = np.zeros(0, np.float32)
    arrays = {
        "sampler_logprob": np.concatenate([empty, *(completion.logprobs for completion in completions)]),
        "entropy": np.concatenate([empty, *(completion.entropy for completion in completions)]),
    }
    counts = {
        "episode/turns": len(turns),
        "episode/sequences": len(sequences),
        "episode/refused_calls": len(refusals),
        "prefill_tokens": sum(completion.prefilled for completion in completions),
        "tools/calls": sum(len(turn.generation.reply.calls) for turn in turns),
        "tools/malformed": sum(turn.generation.reply.malformed_calls for turn in turns),
    }
    refusals = [refusal._replace(message=redact(refusal.message)) for refusal in refusals]
    last = made[-1].generation if made else None
    record = AgentRecord(
        _calls(made, refusals, sequences, added),
        last.visible_text if last else "",
        len(last.completion.tokens) if last else 0,
        _texts(made[0].request, redact) if made else [],
        [_conversation(sequence[-1], redact) for sequence in sequences],
    )
    finish = last.completion.finish if last else "stop"
    return Trajectory(key, segments, finish, arrays, "".join(transcript), counts=counts, agent=record)


def _calls(
    made: list[Turn], refusals: Sequence[Refusal], sequences: list[list[Turn]], added: dict[Turn, str]
) -> list[AgentCall]:
    entries: list[Turn | Refusal] = [*made]
    for count, refusal in enumerate(refusals):
        entries.insert(count + sum(turn.started < refusal.time for turn in made), refusal)
    positions: dict[Turn | None, int] = {
        entry: index for index, entry in enumerate(entries) if isinstance(entry, Turn)
    }
    sequence_numbers = {turn: number for number, sequence in enumerate(sequences) for turn in sequence}
    return [
        AgentCall(error=entry.message)
        if isinstance(entry, Refusal)
        else AgentCall(
            sequence=sequence_numbers[entry],
            prompt=added[entry],
            extends=positions.get(entry.parent),
            completion=entry.generation.text,
            finish=entry.generation.choice.finish or "",
            prompt_tokens=len(entry.generation.prompt),
            completion_tokens=len(entry.generation.completion.tokens),
        )
        for entry in entries
    ]


def _texts(request: ChatRequest, redact: Callable[[str], str]) -> Messages:
    spoken = (message for message in request.messages if message.role != "tool" and not message.tool_calls)
    return [{"role": message.role, "content": redact(message.content)} for message in spoken]


def _conversation(turn: Turn, redact: Callable[[str], str]) -> str:
    messages = history.template_messages([*turn.request.messages, turn.generation.reply.message], redact)
    for message in messages:
        for name in REASONING_KEYS[1:]:
            message.pop(name, None)
    tools = history.escaped(history.shown_tools(turn.request), redact)
    return json.dumps({"messages": messages, "tools": tools} if tools else {"messages": messages})
