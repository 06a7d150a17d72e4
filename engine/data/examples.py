"""From a supervised row's messages to the tokens that are trained on."""

from typing import Any

from rlctl.engine.chat import transcripts
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import turns
from rlctl.engine.data.prompts import Episode
from rlctl.run.events import Segment


def episodes(
    renderer: Renderer, messages: Messages, tools: list[Any] | None, every_turn: bool
) -> list[Episode]:
    """Each turn that is not marked to be skipped, or the last, after the prompt that the model would get.

    A turn whose prompt goes on from the tokens so far joins their episode. One does not if the template
    rewrites earlier turns, as those do that drop old thinking.
    """
    trained = [index for index, message in enumerate(messages) if turns.is_trained(message)]
    episodes: list[Episode] = []
    so_far: list[int] = []
    for turn in trained if every_turn else trained[-1:]:
        prompt = renderer(messages[:turn], tools)
        reply = _reply(renderer, messages[: turn + 1], tools, prompt)
        if not episodes or prompt[: len(so_far)] != so_far:
            episodes, so_far = [*episodes, []], []
        episodes[-1] += [Segment("prompt", prompt[len(so_far) :]), Segment("model", reply)]
        so_far = prompt + reply
    return episodes


def _reply(renderer: Renderer, messages: Messages, tools: list[Any] | None, prompt: list[int]) -> list[int]:
    """The last message as the model would have to write it: on its own, and up to a stop token."""
    text = transcripts.turn_text(renderer, messages, tools)
    tokens, eos = renderer.encode(text, opening=False), renderer.eos_token
    call_stops = _call_stops(renderer) if messages[-1].get("tool_calls") else []
    stops = {*renderer.stop_tokens, *call_stops}
    ends = [index + 1 for index, token in enumerate(tokens) if token in stops]
    if ends:
        after = tokens[ends[-1] :]
        is_next_header = prompt[-len(after) :] == after  # some templates end every conversation with one
        if is_next_header or not renderer.decode(after, special=False).strip():
            return tokens[: ends[-1]]
    ending = call_stops[:1] or ([eos] if eos in renderer.stop_tokens else list(renderer.stop_tokens[:1]))
    if not tokens + ending:
        raise ValueError("a reply gave no tokens")
    return tokens + ending


def _call_stops(renderer: Renderer) -> list[int]:
    """The tokens with which some model families end a turn of tool calls."""
    encoded = (renderer.encode(mark, opening=False) for mark in renderer.tool_template.format.stop_marks)
    return [tokens[0] for tokens in encoded if len(tokens) == 1]
