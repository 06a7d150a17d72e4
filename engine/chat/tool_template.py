"""What a chat template does with tools, found by rendering made-up conversations with it."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from rlctl.engine.chat.tool_calls import Call, CallSyntaxError, Format, MalformedCall, parameter_schemas
from rlctl.engine.chat.tool_formats import hermes
from rlctl.engine.chat.tool_formats.registry import FORMATS
from rlctl.engine.common.trajectory import Messages

Render = Callable[[Messages, list[Any] | None, bool], str]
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
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _PROBE.name, "description": _DESCRIPTION, "parameters": _PARAMETERS},
    }
]
_SCHEMAS = parameter_schemas(_TOOLS)
_SAFE_NAME = re.compile(r"(?!.*rlctl-)[\w.-]{1,64}")
_SAFE_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates take no other
_THINK_TAG_OR_SPACE = re.compile(r"</?think>|\s")
_ASKS_FOR_HERMES = re.compile(r'<tool_call>\s*\{\s*"(name|arguments)"')


class _Spelling(NamedTuple):
    """How a template wants an assistant message with calls. Templates differ in what they take."""

    content: str | None
    arguments: Callable[[dict[str, Any]], Any]

    def message(self, calls: Sequence[Call]) -> dict[str, Any]:
        listed = [
            {
                "id": call.id or _call_id(0, index),
                "type": "function",
                "function": {"name": call.name, "arguments": self.arguments(call.arguments)},
            }
            for index, call in enumerate(calls)
        ]
        return {"role": "assistant", "content": self.content, "tool_calls": listed}


_SPELLINGS = [_Spelling(content, arguments) for arguments in (dict, json.dumps) for content in ("", None)]


def _call_id(turn: int, index: int) -> str:
    return f"c{turn:04}{index:04}"


class ToolTemplate:
    """A template that prints no call at all is taken to know nothing of tools, and is given Hermes."""

    def __init__(self, render: Render, *, has_roles: bool, force_hermes: bool) -> None:
        """`has_roles` is false if there is no template, and messages are only joined.

        `force_hermes` is for a run whose stored prompts ask for Hermes, whatever the template prints.
        """
        self._render, self._has_roles, self.format = render, has_roles, hermes.FORMAT
        self._spelling: _Spelling | None = None
        self.unknown_call = ""
        """What the template printed for a call, if no format reads it."""
        for spelling, turn in self._printed_calls():
            syntax = next((syntax for syntax in FORMATS if self._reads(syntax, turn)), None)
            if syntax:
                self.unknown_call = ""
                if syntax is hermes.FORMAT or not force_hermes:
                    self.format, self._spelling = syntax, spelling
                break
            self.unknown_call = self.unknown_call or turn

    def _try(self, messages: Messages, tools: list[Any] | None, waiting: bool) -> str:
        try:
            return self._render(messages, tools, waiting)
        except Exception:  # a template can raise anything
            return ""

    def _printed_calls(self) -> Iterator[tuple[_Spelling, str]]:
        """What follows the user's message, for each spelling of a call that the template prints."""
        for spelling in _SPELLINGS:
            turn = self._try([_USER, spelling.message([_PROBE])], _TOOLS, False).rpartition(_QUESTION)[2]
            if _VALUE in turn:
                yield spelling, turn

    @cached_property
    def _prompt(self) -> str:
        return self._try([_USER], _TOOLS, True)

    def _reads(self, syntax: Format, turn: str) -> bool:
        """Whether the turn is the probe call in this format, with no other mark before the call."""
        start = syntax.start.search(turn)
        if not start:
            return False
        try:
            calls, _ = syntax.read(start, _SCHEMAS)
        except CallSyntaxError:
            return False
        header = _THINK_TAG_OR_SPACE.sub("", self._prompt.rpartition(_QUESTION)[2])
        lead = _THINK_TAG_OR_SPACE.sub("", turn[: start.start()])
        return [call._replace(id="") for call in calls] == [_PROBE] and header.startswith(lead)

    @property
    def prints_tools(self) -> bool:
        """Whether the template shows the tools at all, in whatever format."""
        return _DESCRIPTION in self._prompt

    @cached_property
    def describes_tools(self) -> bool:
        """Whether the template itself tells the model the tools, for calls in `format`."""
        knows_the_format = self._spelling or _ASKS_FOR_HERMES.search(self._prompt)
        return self.prints_tools and bool(knows_the_format)

    @cached_property
    def example(self) -> str:
        """A call in `format`, to show to the model."""
        if self.format is hermes.FORMAT or not self._spelling:
            return hermes.EXAMPLE
        message = self._spelling.message([Call("NAME", {"KEY": "VALUE"})])
        turn = self._render([_USER, message], _TOOLS, False).rpartition(_QUESTION)[2]
        start, end = self._call_around(turn, turn.index("VALUE"))
        return turn[start:end]

    def instructions(self, tools: list[Any]) -> str:
        """For the first message, if the template does not describe the tools."""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
        return f"You can call these tools:\n<tools>\n{listed}\n</tools>\nTo call one, write {self.example}."

    def _call_around(self, text: str, position: int) -> tuple[int, int]:
        *_, start = (start for start in self.format.start.finditer(text) if start.start() < position)
        return start.start(), self.format.read(start, _SCHEMAS)[1]

    def after_answer(self, role: str, contents: Sequence[str]) -> str:
        """What follows a turn without calls: its end, these messages, and the generation prompt."""
        messages = [_USER, {"role": "assistant", "content": _ANSWER}]
        messages += [{"role": role, "content": content} for content in contents]
        _, found, after = self._render(messages, None, True).partition(_ANSWER)
        if not found:
            raise ValueError("it leaves out the assistant's earlier turns")
        return after

    def after_calls(self, calls: Sequence[Call | MalformedCall], results: Sequence[str], turn: int) -> str:
        """What follows a turn's last call: the turn's end, each call's result, and the generation prompt."""
        if not self._takes_results:
            wrapped = (f"<tool_response>\n{result}\n</tool_response>" for result in results)
            return self.after_answer("user", ["\n".join(wrapped)])
        return self._with_results(calls, results, turn)

    @cached_property
    def _takes_results(self) -> bool:
        try:
            return self._has_roles and _RESULT in self._with_results([_PROBE], [_RESULT], 0)
        except Exception:  # a template can raise anything
            return False

    @cached_property
    def _takes_several_calls(self) -> bool:
        assert self._spelling
        message = self._spelling.message([Call("first", {"text": ""}), _PROBE])
        return _VALUE in self._try([_USER, message], _TOOLS, False)

    def _with_results(self, calls: Sequence[Call | MalformedCall], results: Sequence[str], turn: int) -> str:
        """Some templates print a result under its call's name or id, so stand-in calls come first."""
        if not self._spelling:
            return self.after_answer("tool", results)
        stand_ins = [_stand_in(call, _call_id(turn, index)) for index, call in enumerate(calls)]
        if len({call.id for call in stand_ins}) < len(stand_ins):
            stand_ins = [call._replace(id=_call_id(turn, index)) for index, call in enumerate(stand_ins)]
        answers = [
            {"role": "tool", "name": call.name, "tool_call_id": call.id, "content": result}
            for call, result in zip(stand_ins, results, strict=True)
        ]
        *earlier, last = stand_ins if self._takes_several_calls else stand_ins[:1]
        message = self._spelling.message([*earlier, last._replace(arguments=_PROBE.arguments)])
        text = self._render([_USER, message, *answers], _TOOLS, True).partition(_QUESTION)[2]
        return text[self._call_around(text, text.index(_VALUE))[1] :]


def _stand_in(call: Call | MalformedCall, default_id: str) -> Call:
    """With the call's name and id, unless the model wrote something there that a template may act on."""
    if isinstance(call, MalformedCall):
        return Call("unknown", {}, default_id)
    name = call.name if _SAFE_NAME.fullmatch(call.name) else "unknown"
    return Call(name, {}, call.id if _SAFE_ID.fullmatch(call.id) else default_id)
