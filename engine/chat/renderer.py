"""From messages to token ids, through the chat template."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from rlctl.config.recipe import Recipe
from rlctl.config.schema.data import Data
from rlctl.engine.chat import transcripts
from rlctl.engine.chat.tool_calls import Call, MalformedCall
from rlctl.engine.chat.tool_formats.registry import FORMATS
from rlctl.engine.chat.tool_template import ToolTemplate
from rlctl.engine.common.trajectory import Messages
from rlctl.errors import BadInput, describe
from rlctl.text import thinking, utf8
from rlctl.text.display import broken_up

_MARK = "rlctl-mark"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_LONGEST_TOKEN = 64  # in characters, or nearly; it only bounds the work of shortening
_HEADER_TOKENS = 64
"""How much of a prompt is searched first. Decoding 2,400 tokens would take 0.5 ms for each completion."""


def adopt_template(tokenizer: Any, settings: Data) -> None:
    if settings.chat_template not in (None, "none"):
        path = settings.chat_template or ""
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise BadInput("data.chat_template", describe(error), 'Give a Jinja file, or "none".') from None
        tokenizer.chat_template = utf8.decode(data, f"data.chat_template: {path}").replace("\r\n", "\n")


def special_tokens(tokenizer: Any) -> list[str]:
    return [one.content for one in tokenizer.added_tokens_decoder.values() if one.special]


@lru_cache(maxsize=8)
def _dated(template: str, now: datetime) -> str:
    """transformers passes no function on to a template, so the date is written into it."""
    return _CLOCK.sub(lambda call: repr(now.strftime(call[2])), template)


class Renderer:
    def __init__(
        self, tokenizer: Any, recipe: Recipe, stop_tokens: Sequence[int], now: str, tool_format: str = ""
    ) -> None:
        """`now` is the time, in ISO form, for templates that write the date. It stands still in a run.

        `tool_format` is the format that a run's stored prompts ask for. The default is the template's.
        """
        self._tokenizer, self._settings, self.stop_tokens = tokenizer, recipe.data, stop_tokens
        self.eos_token = tokenizer.eos_token_id
        self.templated = bool(tokenizer.chat_template) and recipe.data.chat_template != "none"
        self._now = datetime.fromisoformat(now) if now else datetime.now()
        self._has_tools, self._stored_format = bool(recipe.tool), tool_format
        self._calls_tools = any(tool.type != "environment" for tool in recipe.tool)

    @cached_property
    def tool_template(self) -> ToolTemplate:
        return ToolTemplate(
            self._apply, has_roles=self.templated, force_hermes=self._stored_format == "hermes"
        )

    def prepare_episodes(self) -> list[int]:
        """Refuse a template that episodes cannot use. Add the tokens that end a call to the stop tokens, and
        return them all: a model's configuration may not list them."""
        template = self.tool_template
        if self._calls_tools and template.unknown_call:
            cause = (
                f"the chat template writes tool calls in an unknown format: {template.unknown_call!r:.300}"
            )
            names = ", ".join(syntax.name for syntax in FORMATS)
            fix = f"In data.chat_template, give a template that writes one of: {names}; or no calls at all."
            raise BadInput("tool", cause, fix)
        marks = template.format.stop_marks if self._calls_tools else ()
        more = {self._added_tokens[mark] for mark in marks if mark in self._added_tokens}
        self.stop_tokens = sorted({*self.stop_tokens, *more})
        try:
            self.between_turns("user", ["a"])
            if self._calls_tools:
                self.after_calls([Call("first", {}), Call("second", {})], ["a", "b"], 0, None)
        except Exception as error:  # a template can raise anything
            cause = f"the chat template cannot write a second turn ({describe(error)[:200]})"
            raise BadInput("tool", cause, "Give another in data.chat_template.") from None
        return self.stop_tokens

    def notes(self) -> list[str]:
        notes = []
        if not self.templated and self._settings.chat_template != "none":
            notes.append("the model has no chat template, so a prompt is its messages joined by line breaks")
        template = str(self._tokenizer.chat_template) if self.templated else ""
        if unread := [name for name in self._settings.template_kwargs if name not in template]:
            notes.append(f"data.template_kwargs: no effect, since no chat template reads {', '.join(unread)}")
        return notes

    def decode(self, tokens: list[int], *, special: bool) -> str:
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        return dict(self._tokenizer.get_added_vocab())

    @cached_property
    def thinking_styles(self) -> list[thinking.Style]:
        """Another family's marks are plain text to this model."""
        template = str(self._tokenizer.chat_template) if self.templated else ""
        vocabulary = "".join(self._added_tokens) + template
        if listed := [style for style in thinking.STYLES if style.marks[0] in vocabulary]:
            return listed
        try:
            style = thinking.style_of_template(
                lambda messages: self._apply([*messages], None, len(messages) == 1), self._added_tokens
            )
        except Exception:  # a template can raise anything
            return []
        return [style] if style else []

    @cached_property
    def _hidden_tokens(self) -> frozenset[int]:
        """The special tokens, less the marks of thinking and of tool calls."""
        marks = {mark for style in (thinking.TAGS, *self.thinking_styles) for mark in style.marks}
        marks |= {mark for syntax in FORMATS for mark in syntax.marks}
        shown = {self._added_tokens.get(mark) for mark in marks} - set(self.stop_tokens)
        special = {token for token, added in self._tokenizer.added_tokens_decoder.items() if added.special}
        return frozenset((special | set(self._tokenizer.all_special_ids)) - shown)

    @cached_property
    def _turn_header(self) -> str:
        """What the template writes between a user's message and the model's turn, up to any thinking."""
        try:
            header = self._apply([{"role": "user", "content": _MARK}], None, True).partition(_MARK)[2]
        except Exception:  # a template can raise anything
            return ""
        for style in (thinking.TAGS, *self.thinking_styles):
            header = header.partition(style.opening)[0]
        return header.strip()

    def open_block(self, prompt: list[int]) -> str:
        """The mark with which these tokens have opened a think block and left it open, if they have."""
        last_turn = self.decode(prompt[-_HEADER_TOKENS:], special=True)
        if self._turn_header not in last_turn:  # a long prefill follows it
            stops = [place for place, token in enumerate(prompt) if token in self.stop_tokens]
            last_turn = self.decode(prompt[max(stops, default=0) :], special=True)
        return thinking.open_block(last_turn, self._turn_header, self.thinking_styles)

    def completion_text(self, prompt: list[int], tokens: list[int], *, special: bool = False) -> str:
        """A completion as rewards read it. Its thinking is between `<think>` tags, whichever marks the model
        uses and also if the prompt wrote the first. Of the other special tokens, only a call's marks stay,
        unless `special` is set."""
        shown = tokens if special else [token for token in tokens if token not in self._hidden_tokens]
        text = self.open_block(prompt) + self.decode(shown, special=True)
        return thinking.with_tags(text, self.thinking_styles)

    @cached_property
    def _takes_a_system_message(self) -> bool:
        try:
            said = [{"role": "system", "content": _MARK}, {"role": "user", "content": "Go."}]
            return _MARK in self.text(said, None, waiting=True)
        except Exception:  # a template can raise anything
            return False

    @property
    def _must_describe_tools(self) -> bool:
        """If no call is parsed, the template's own description serves in any format."""
        template = self.tool_template
        return not (template.describes_tools if self._has_tools else template.prints_tools)

    def text(self, messages: Messages, tools: list[Any] | None, *, waiting: bool) -> str:
        if tools and self._must_describe_tools:
            first, *rest = messages
            words, tools = self.tool_template.instructions(tools), None
            if first["role"] == "system":
                messages = [first | {"content": f"{first['content']}\n\n{words}"}, *rest]
            elif self._takes_a_system_message:
                messages = [{"role": "system", "content": words}, *messages]
            else:
                messages = [first | {"content": f"{words}\n\n{first['content']}"}, *rest]
        return self._apply(messages, tools, waiting)

    def _apply(self, messages: Messages, tools: list[Any] | None, waiting: bool) -> str:
        if not self.templated:
            return "\n".join(message["content"] for message in messages)
        options = {"tools": tools, "add_generation_prompt": True, **self._settings.template_kwargs}
        options["add_generation_prompt"] &= waiting
        options["chat_template"] = _dated(self._tokenizer.get_chat_template(tools=tools), self._now)
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def encode(self, text: str, *, opening: bool) -> list[int]:
        return self.encode_all([text], opening=opening)[0]

    def encode_all(self, texts: list[str], *, opening: bool = True) -> list[list[int]]:
        """The tokenizer spreads them over the cores."""
        # A template writes its own BOS; the tokenizer would add a second.
        options = {"add_special_tokens": opening and not self.templated, "return_attention_mask": False}
        return self._tokenizer(texts, verbose=False, **options)["input_ids"] if texts else []

    def prompt_text(self, messages: Messages, tools: list[Any] | None) -> str:
        """It waits for the model's turn, or ends inside that turn after a prefill."""
        return transcripts.prompt_text(self, messages, tools)

    def __call__(self, messages: Messages, tools: list[Any] | None) -> list[int]:
        """A prompt's tokens."""
        if not (tokens := self.encode(self.prompt_text(messages, tools), opening=True)):
            raise ValueError("it gave no tokens")
        return tokens

    def between_turns(self, role: str, contents: list[str]) -> list[int]:
        """What follows a turn's stop token up to the model's next: these messages, in the template's marks.

        They are rendered after a made-up turn, so nothing that the model wrote is encoded again.
        """
        if role == "tool":
            return self.after_calls([Call("tool", {})] * len(contents), contents, 0, None)
        return self._past_the_stop(
            self.tool_template.after_answer(role, [*map(self.escape_special_tokens, contents)]), None
        )

    def after_calls(
        self, calls: Sequence[Call | MalformedCall], results: list[str], turn: int, stop_token: int | None
    ) -> list[int]:
        """As `between_turns`, for a result to each call of a turn that ended with `stop_token`."""
        text = self.tool_template.after_calls(calls, [*map(self.escape_special_tokens, results)], turn)
        return self._past_the_stop(text, stop_token)

    def _past_the_stop(self, text: str, stop_token: int | None) -> list[int]:
        """The tokens of a text that begins with the end of a turn, less that end, which the model wrote."""
        syntax = self.tool_template.format
        tokens = self.encode(text + "\n" * (not self.templated), opening=False)
        for place, token in enumerate(tokens[:2]):
            if token == self._added_tokens.get(syntax.result_mark) and token != stop_token:
                return tokens[place:]
            if token in self.stop_tokens or token == self._added_tokens.get(syntax.history_mark):
                return tokens[place + 1 :]
        return tokens

    @cached_property
    def _break_up(self) -> Callable[[str], str]:
        return broken_up(special_tokens(self._tokenizer))

    def escape_special_tokens(self, text: str) -> str:
        """With a space after the first character of each special token, so that it cannot end a turn."""
        return self._break_up(text)

    def shortened(self, text: str, most: int) -> str:
        """If it has more tokens than that, its first and last."""
        if len(text) > 2 * (reach := most * _LONGEST_TOKEN):
            text = text[:reach] + text[-reach:]
        elif len(text.encode()) < most:
            return text
        if len(tokens := self.encode(text, opening=False)) <= most:
            return text
        head, tail = (
            self.decode(part, special=True) for part in (tokens[: -(-most // 2)], tokens[-(most // 2) :])
        )
        return f"{head}\n[cut]\n{tail}"
