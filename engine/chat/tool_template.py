"""Detects a chat template's tool-call format by rendering probe conversations, and renders tool results."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from rlctl.engine.chat.messages import CALL_STYLES, CallStyle, Message, Tools
from rlctl.engine.chat.tool_calls import Call, CallSyntaxError, Format, MalformedCall, parameter_schemas
from rlctl.engine.chat.tool_formats import hermes
from rlctl.engine.chat.tool_formats.registry import FORMATS
from rlctl.engine.common.trajectory import Messages

Render = Callable[[Messages, Tools, bool], str]
"""Applies the template to messages and tools, with or without the generation prompt."""

_QUESTION, _ANSWER, _RESULT = "rlctl-question", "rlctl-answer", "rlctl-result"
_DESCRIPTION, _VALUE = "rlctl-description", "rlctl-value"
_USER = {"role": "user", "content": _QUESTION}
_PROBE = Call("rlctl_probe", {"text": _VALUE, "count": 2})
_PROPERTIES = {
    "text": {"type": "string", "description": "A text."},
    "count": {"type": "integer", "description": "A number."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_FUNCTION = {"name": _PROBE.name, "description": _DESCRIPTION, "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_SCHEMAS = parameter_schemas(_TOOLS)
_SAFE_NAME = re.compile(r"(?!.*rlctl-)[\w.-]{1,64}")
_SAFE_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates take no other
_THINK_TAG_OR_SPACE = re.compile(r"</?think>|\s")
_ASKS_FOR_HERMES = re.compile(r'<tool_call>\s*\{\s*"(name|arguments)"')


def _call_id(turn: int, index: int) -> str:
    return f"c{turn:04}{index:04}"


def _calling(calls: Sequence[Call], style: CallStyle) -> Message:
    """Build an assistant message that makes these calls."""
    tool_calls = []
    for index, call in enumerate(calls):
        function = {"name": call.name, "arguments": call.arguments}
        tool_calls.append({"id": call.id or _call_id(0, index), "type": "function", "function": function})
    return style.apply({"role": "assistant", "content": "", "tool_calls": tool_calls})


class ToolTemplate:
    """A chat template's handling of tools. A template that renders no calls at all is given Hermes."""

    def __init__(self, render: Render, try_render: Render, *, has_roles: bool, force_hermes: bool) -> None:
        """`try_render` gives "" where `render` raises. `has_roles` is false if there is no template.

        `force_hermes` is for a run whose stored prompts ask for Hermes, whatever the template renders.
        """
        self._render, self._try_render = render, try_render
        self._has_roles = has_roles
        self.format = hermes.FORMAT
        self._style: CallStyle | None = None
        self.unknown_call = ""
        """What the template rendered for a call, if no format can parse that."""
        for style in CALL_STYLES:
            turn = try_render([_USER, _calling([_PROBE], style)], _TOOLS, False).rpartition(_QUESTION)[2]
            if _VALUE not in turn:
                continue
            detected = next((candidate for candidate in FORMATS if self._parses_probe(candidate, turn)), None)
            if detected:
                self.unknown_call = ""
                if detected is hermes.FORMAT or not force_hermes:
                    self.format = detected
                    self._style = style
                break
            self.unknown_call = self.unknown_call or turn

    @cached_property
    def _prompt(self) -> str:
        return self._try_render([_USER], _TOOLS, True)

    def _parses_probe(self, candidate: Format, turn: str) -> bool:
        """Whether the turn is the probe call in this format, with no other mark before the call."""
        start = candidate.start.search(turn)
        if not start:
            return False
        try:
            calls, _ = candidate.read(start, _SCHEMAS)
        except CallSyntaxError:
            return False
        header = _THINK_TAG_OR_SPACE.sub("", self._prompt.rpartition(_QUESTION)[2])
        lead = _THINK_TAG_OR_SPACE.sub("", turn[: start.start()])
        return [call._replace(id="") for call in calls] == [_PROBE] and header.startswith(lead)

    @property
    def renders_tools(self) -> bool:
        """Whether the template shows the tools at all, in whatever format."""
        return _DESCRIPTION in self._prompt

    @cached_property
    def describes_tools(self) -> bool:
        """Whether the template itself tells the model the tools, for calls in `format`."""
        knows_the_format = self._style or _ASKS_FOR_HERMES.search(self._prompt)
        return self.renders_tools and bool(knows_the_format)

    @cached_property
    def example(self) -> str:
        """An example of a call in `format`, to show to the model."""
        if self.format is hermes.FORMAT or not self._style:
            return hermes.EXAMPLE
        message = _calling([Call("NAME", {"KEY": "VALUE"})], self._style)
        turn = self._render([_USER, message], _TOOLS, False).rpartition(_QUESTION)[2]
        start, end = self._call_around(turn, turn.index("VALUE"))
        return turn[start:end]

    def instructions(self, tools: list[Any]) -> str:
        """Describe the tools for the first message, for a template that does not describe them itself."""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
        return f"You can call these tools:\n<tools>\n{listed}\n</tools>\nTo call one, write {self.example}."

    def _call_around(self, text: str, position: int) -> tuple[int, int]:
        *_, start = (start for start in self.format.start.finditer(text) if start.start() < position)
        return start.start(), self.format.read(start, _SCHEMAS)[1]

    def conversation_with(self, call: Call) -> Messages:
        """Return a question, and the assistant's turn that makes this call."""
        return [_USER, _calling([call], self._style or CALL_STYLES[0])]

    def inline_tool_use(self, messages: Messages) -> Messages:
        """Write calls and results as plain text, where the template has no place for them."""
        inlined: Messages = []
        for is_result, neighbors in groupby(messages, lambda message: message["role"] == "tool"):
            run = list(neighbors)
            if is_result and not self._takes_results:
                inlined.append(_as_user_turn([message["content"] for message in run]))
            else:
                inlined += run if self._style else map(_with_hermes_calls, run)
        return inlined

    def after_turn(self, later: Sequence[Message]) -> str:
        """Render what follows a turn without calls: its end, these messages, and the generation prompt."""
        messages = [_USER, {"role": "assistant", "content": _ANSWER}, *later]
        _, sentinel, after = self._render(messages, None, True).partition(_ANSWER)
        if not sentinel:
            raise ValueError("it leaves out the assistant's earlier turns")
        return after

    def after_calls(
        self,
        calls: Sequence[Call | MalformedCall],
        results: Sequence[str],
        turn: int,
        later: Sequence[Message] = (),
    ) -> str:
        """Render what follows a turn's last call: its end, the results, `later` and the generation prompt."""
        if not self._takes_results:
            return self.after_turn([_as_user_turn(results), *later])
        return self._with_results(calls, results, turn, later)

    @cached_property
    def _takes_results(self) -> bool:
        try:
            return self._has_roles and _RESULT in self._with_results([_PROBE], [_RESULT], 0)
        except Exception:  # a template can raise anything
            return False

    @cached_property
    def _takes_several_calls(self) -> bool:
        assert self._style
        message = _calling([Call("first", {"text": ""}), _PROBE], self._style)
        return _VALUE in self._try_render([_USER, message], _TOOLS, False)

    def _with_results(
        self,
        calls: Sequence[Call | MalformedCall],
        results: Sequence[str],
        turn: int,
        later: Sequence[Message] = (),
    ) -> str:
        """Render results after stub calls, since some templates show a call's name or id there."""
        if not self._style:
            return self.after_turn([*({"role": "tool", "content": result} for result in results), *later])
        stubs = [_stub(call, _call_id(turn, index)) for index, call in enumerate(calls)]
        if len({call.id for call in stubs}) < len(stubs):
            stubs = [call._replace(id=_call_id(turn, index)) for index, call in enumerate(stubs)]
        answers = [
            {"role": "tool", "name": call.name, "tool_call_id": call.id, "content": result}
            for call, result in zip(stubs, results, strict=True)
        ]
        *earlier, last = stubs if self._takes_several_calls else stubs[:1]
        message = _calling([*earlier, last._replace(arguments=_PROBE.arguments)], self._style)
        text = self._render([_USER, message, *answers, *later], _TOOLS, True).partition(_QUESTION)[2]
        return text[self._call_around(text, text.index(_VALUE))[1] :]


def _as_user_turn(results: Sequence[str]) -> Message:
    wrapped = (f"<tool_response>\n{result}\n</tool_response>" for result in results)
    return {"role": "user", "content": "\n".join(wrapped)}


def _with_hermes_calls(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    functions = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
    parts = [message["content"], *(f"<tool_call>{function}</tool_call>" for function in functions)]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, parts))}


def _stub(call: Call | MalformedCall, default_id: str) -> Call:
    """Copy a call's name and id, unless the model wrote something there that a template may act on."""
    if isinstance(call, MalformedCall):
        return Call("unknown", {}, default_id)
    name = call.name if _SAFE_NAME.fullmatch(call.name) else "unknown"
    return Call(name, {}, call.id if _SAFE_ID.fullmatch(call.id) else default_id)
