"""Turns a supervised conversation into token sequences, marking the tokens that the loss covers."""

from typing import Any

from rlctl.engine.chat import transcripts
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import turns
from rlctl.engine.data.prompts import Episode
from rlctl.run.events import Segment


def to_episodes(
    renderer: Renderer, messages: Messages, tools: list[Any] | None, every_turn: bool
) -> list[Episode]:
    """Tokenize every trained turn, or only the last, after the prompt that the model would get for it.

    A turn joins the current episode if its prompt extends that episode's tokens. It starts a new episode if
    the template rewrites earlier turns, as the templates that drop old thinking do.
    """
    trained = [index for index, message in enumerate(messages) if turns.is_trained(message)]
    episodes: list[Episode] = []
    prefix: list[int] = []
    for turn in trained if every_turn else trained[-1:]:
        prompt = renderer(messages[:turn], tools)
        completion = _completion_tokens(renderer, messages[: turn + 1], tools, prompt)
        if not episodes or prompt[: len(prefix)] != prefix:
            episodes.append([])
            prefix = []
        episodes[-1] += [Segment("prompt", prompt[len(prefix) :]), Segment("model", completion)]
        prefix = prompt + completion
    return episodes


def flatten(episodes: list[Episode]) -> list[list[int]]:
    return [[token for segment in episode for token in segment.tokens] for episode in episodes]


def _completion_tokens(
    renderer: Renderer, messages: Messages, tools: list[Any] | None, prompt: list[int]
) -> list[int]:
    """Tokenize the last message as the model would generate it: apart from the prompt, up to a stop token."""
    tokens = renderer.encode(transcripts.turn_text(renderer, messages, tools), opening=False)
    call_stops = []
    if messages[-1].get("tool_calls"):  # some model families end such a turn with a token of its own
        encoded = renderer.encode_all(list(renderer.tool_template.format.stop_marks), opening=False)
        call_stops = [mark[0] for mark in encoded if len(mark) == 1]
    stops = [*call_stops, *renderer.stop_tokens]
    ends = [index + 1 for index, token in enumerate(tokens) if token in stops]
    if ends:
        after = tokens[ends[-1] :]
        is_next_header = prompt[-len(after) :] == after  # some templates end every conversation with one
        if is_next_header or not renderer.decode(after, special=False).strip():
            return tokens[: ends[-1]]
    if not call_stops and renderer.eos_token in stops:
        return [*tokens, renderer.eos_token]
    if not tokens and not stops:
        raise ValueError("a completion gave no tokens")
    return tokens + stops[:1]
