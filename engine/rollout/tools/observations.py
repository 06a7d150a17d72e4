"""Converts what the user's tools and environments return into text or messages for the model."""

import dataclasses
import json
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from rlctl.system.user_code import finite

_TEXT_PARTS = ("text", "input_text", "output_text")
_TEXT_PART_KEYS = {"type", "text", "annotations", "meta", "_meta", "cache_control"}
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url")
_MEDIA_KEYS = {*_MEDIA_PARTS, "data"}
_LINKED_MEDIA_KEYS = {"type", "source", "url", "detail", "mime_type", "mimeType", "cache_control"}
_MCP_KEYS = {"content", "isError", "is_error", "structuredContent", "structured_content"}
_MCP_KEYS |= {"meta", "_meta", "resultType", "result_type"}
_ROLES = ("system", "user", "assistant", "tool")


class NotText(TypeError):
    """A result holds something that a text model cannot be shown."""

    def __init__(self, what: str) -> None:
        super().__init__(f"it returned {what}, and the model reads only text. Return a description in text")


class Step(NamedTuple):
    text: str
    done: bool
    reward: float | None
    """The step's reward, which only Gymnasium's tuples have."""


def as_text(result: Any) -> str:
    """Convert a result to text. Content parts and `tool` messages give their text, and other values JSON."""
    value = _to_json(result)
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and isinstance(value.get("content"), list) and _is_mcp_result(value):
        return as_text(value["content"])
    items = value if isinstance(value, list) else [value]
    if items and all(_is_message(item) and item["role"] == "tool" for item in items):
        return "\n\n".join(_content(message) for message in items)
    if items and all(map(_is_text_part, items)):
        return "\n".join(part["text"] for part in items)
    return json.dumps(value, ensure_ascii=False)


def first_messages(result: Any) -> list[dict[str, str]]:
    """Return the messages from an environment's `reset`. Gymnasium's `info` is not shown to the model."""
    messages = _messages(_without_info(result))
    if any(message["role"] == "tool" for message in messages):
        raise TypeError("reset returned a tool message, which answers no call. Give it the role 'user'")
    if messages and messages[-1]["role"] == "assistant":
        raise TypeError("reset returned messages that end with the assistant's. End them with the user's")
    return messages


def require_text(result: Any) -> None:
    """Refuse a `reset` whose observation is a bare number or array, as in Gymnasium's control tasks."""
    observation = value = _to_json(_without_info(result))
    while isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, int | float):
        raise NotText(f"the numeric observation {observation!r:.60}")


def _without_info(result: Any) -> Any:
    is_pair = isinstance(result, tuple) and len(result) == 2
    if is_pair and isinstance(result[1], Mapping | None) and not _is_message(result[1]):
        return result[0]
    return result


def step_of(result: Any) -> Step:
    """Read what `step` returned: `(observation, done)`, or the tuple of Gymnasium or of the older Gym."""
    if not isinstance(result, tuple | list) or len(result) not in (2, 4, 5):
        raise _bad_step(result)
    reward = None
    flags = result[1:] if len(result) == 2 else result[2:-1]
    if any(map(_is_reward_or_info, flags)):
        raise _bad_step(result)
    if len(result) > 2:
        reward = finite(result[1])
        if reward is None:
            raise TypeError(f"step returned the reward {result[1]!r:.80}, and not a finite number")
    if any(flags):
        return Step("", True, reward)
    messages = _messages(result[0])
    if roles := {message["role"] for message in messages} - {"user", "tool"}:
        raise TypeError(f"step returned a message with the role {min(roles)!r}. Return only the user's")
    return Step("\n\n".join(message["content"] for message in messages), False, reward)


def _is_reward_or_info(flag: Any) -> bool:
    """Detect a reward or an info dict in the place of `done`, where it would be truthy by accident."""
    return isinstance(flag, Mapping) or (isinstance(flag, Real) and not isinstance(flag, Integral))


def _bad_step(result: Any) -> TypeError:
    return TypeError(
        f"step returned {result!r:.200}, and not (observation, done) "
        "or (observation, reward, terminated, truncated, info)"
    )


def _messages(observation: Any) -> list[dict[str, str]]:
    """Convert an observation to messages. Anything that is not messages becomes one user message."""
    value = _to_json(observation)
    if isinstance(value, dict) and value.keys() == {"messages"}:
        value = value["messages"]
    if value is None or value == "":
        return []
    items = value if isinstance(value, list) else [value]
    if not (items and all(map(_is_message, items))):
        return [{"role": "user", "content": as_text(value)}]
    for message in items:
        if message["role"] not in _ROLES:
            raise TypeError(f"it returned the role {message['role']!r:.40}. Use one of: {', '.join(_ROLES)}")
        if message.get("tool_calls"):
            raise TypeError("it returned a message with tool_calls. Only the model's own turns have calls")
    return [{"role": message["role"], "content": _content(message)} for message in items]


def _content(message: dict[str, Any]) -> str:
    return "" if message["content"] is None else as_text(message["content"])


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str) and "content" in value


def _is_text_part(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("text"), str):
        return False
    return value.get("type") in _TEXT_PARTS and value.keys() <= _TEXT_PART_KEYS


def _is_mcp_result(value: dict[str, Any]) -> bool:
    return value.keys() <= _MCP_KEYS and bool(value["content"]) and all(map(_is_text_part, value["content"]))


def _is_media_part(value: Mapping[Any, Any]) -> bool:
    """Detect a media content part. A record about a video, such as a search result, is only data."""
    kind = value.get("type")
    if not isinstance(kind, str) or kind not in _MEDIA_PARTS:
        return False
    return bool(value.keys() & _MEDIA_KEYS) or value.keys() <= _LINKED_MEDIA_KEYS


def _to_json(value: Any) -> Any:
    """Convert a value to JSON's types. Raises NotText for an image or other media anywhere in it."""
    if value is None or isinstance(value, str | int | float):
        return value
    pydantic = sys.modules.get("pydantic.main")  # no model exists before this module is imported
    if pydantic and isinstance(value, pydantic.BaseModel):
        return _to_json(value.model_dump())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _to_json({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        if _is_media_part(value):
            raise NotText(f"a content part of type {value['type']!r}")
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return [_to_json(item) for item in sorted(value, key=str)]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise NotText("bytes that are not UTF-8") from None
    is_pixels = getattr(value, "ndim", 0) == 3 and str(getattr(value, "dtype", "")).endswith("uint8")
    if is_pixels or any(kind.__module__.startswith("PIL.") for kind in type(value).__mro__):
        raise NotText("an image")
    return _to_json(value.tolist()) if hasattr(value, "tolist") else str(value)
