"""Puts a completion into the form in which TRL gives it to a reward function."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rlctl.engine.chat.messages import Message
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.chat.tool_calls import Call, parameter_schemas, parse_turn
from rlctl.engine.common.trajectory import AgentRecord, Messages, Trajectory
from rlctl.rewards.types import RewardInput, TrlForm


def with_trl_form(
    sample: RewardInput,
    trajectory: Trajectory,
    renderer: Renderer,
    tools: Sequence[Any],
    column_names: Sequence[str],
    state: Mapping[str, Any],
) -> RewardInput:
    """Decode a completion of a run. An episode is always messages, whatever the row's prompt is."""
    completion: str | Messages
    tokens = trajectory.response
    if trajectory.agent:
        prompt, completion, tokens = _last_conversation(trajectory, trajectory.agent)
        sample = sample._replace(messages=prompt)
    elif "episode/turns" in trajectory.counts:
        completion = _episode_messages(trajectory, renderer, tools)
    elif sample.has_text_prompt:
        completion = renderer.decode(tokens, special=False)
    else:
        completion = [renderer.parse_response(trajectory.prompt, tokens)]
    sample = sample._replace(origin=sample.origin._replace(is_text=isinstance(completion, str)))
    return sample._replace(trl=TrlForm(completion, tokens, column_names, state))


def with_response_in_trl_form(
    sample: RewardInput,
    response: str,
    tokens: list[int] | None,
    column_names: Sequence[str],
    state: Mapping[str, Any],
) -> RewardInput:
    """Like `with_trl_form`, for a completion that is given as text."""
    completion = response if sample.has_text_prompt else [{"role": "assistant", "content": response}]
    return sample._replace(trl=TrlForm(completion, tokens, column_names, state))


def _episode_messages(trajectory: Trajectory, renderer: Renderer, tools: Sequence[Any]) -> Messages:
    """Return the model's turns, each followed by its tools' results or the environment's observation."""
    messages: Messages = []
    observations = iter(trajectory.observations)
    segments = trajectory.segments
    for before, segment in zip(segments[::2], segments[1::2], strict=True):
        text = renderer.completion_text(before.tokens, segment.tokens)
        message: Message = {"role": "assistant", "content": renderer.decode(segment.tokens, special=False)}
        names = []
        if tools:
            turn = parse_turn(text, renderer.tool_template.format, parameter_schemas(tools))
            names = [call.name if isinstance(call, Call) else "" for call in turn.calls]
            calls = [_tool_call(call) for call in turn.calls if isinstance(call, Call)]
            if len(calls) == len(turn.calls):  # a turn with a malformed call stays text
                message["content"] = turn.text
                message |= {"reasoning_content": turn.reasoning} if turn.reasoning else {}
            message |= {"tool_calls": calls} if calls else {}
        messages.append(message)
        observation = next(observations, None)
        if observation and observation.role == "tool":
            results = zip([*names, *[""] * len(observation.texts)], observation.texts, strict=False)
            messages += [{"role": "tool", "name": name, "content": result} for name, result in results]
        elif observation:
            messages += [{"role": "user", "content": result} for result in observation.texts]
    return messages


def _tool_call(call: Call) -> Message:
    return {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _last_conversation(trajectory: Trajectory, agent: AgentRecord) -> tuple[Messages, Messages, list[int]]:
    """Return the prompt, the later messages and their tokens, for the sequence with the agent's last call."""
    numbers = [call.sequence for call in agent.calls if call.sequence is not None]
    if not numbers:
        return [], [{"role": "assistant", "content": ""}], []
    sequence = trajectory.sequences[numbers[-1]]
    messages = json.loads(agent.conversations[numbers[-1]])["messages"]
    turns = sum(segment.role == "model" for segment in sequence.segments)
    first = [index for index, message in enumerate(messages) if message["role"] == "assistant"][-turns:][0]
    return messages[:first], messages[first:], sequence.response
