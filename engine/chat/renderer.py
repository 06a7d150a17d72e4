"""Renders messages to token ids through the chat template, and decodes completions for rewards."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from rlctl.config.recipe import Recipe
from rlctl.config.schema.data import Data
from rlctl.engine.chat import transcripts
from rlctl.engine.chat.codec import Codec
from rlctl.engine.chat.messages import SENTINEL, Tools
from rlctl.engine.chat.tool_calls import Call, MalformedCall
from rlctl.engine.chat.tool_formats.registry import FORMATS
from rlctl.engine.chat.tool_template import ToolTemplate
from rlctl.engine.common.trajectory import Messages
from rlctl.errors import BadInput, describe
from rlctl.text import thinking, utf8
from rlctl.text.display import mark_escaper

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MAX_TOKEN_CHARS = 64  # an estimate, which only bounds the work of `shortened`
_HEADER_TOKENS = 64
"""How much of a prompt is searched first. Decoding 2,400 tokens would take 0.5 ms for each completion."""


def adopt_template(tokenizer: Any, settings: Data) -> None:
    """Replace the tokenizer's chat template with the file that `data.chat_template` names, if any."""
    path = settings.chat_template
    if path is not None and path != "none":
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise BadInput("data.chat_template", describe(error), 'Give a Jinja file, or "none".') from None
        tokenizer.chat_template = utf8.decode(data, f"data.chat_template: {path}").replace("\r\n", "\n")


def special_tokens(tokenizer: Any) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


@lru_cache(maxsize=8)
def _with_fixed_date(template: str, now: datetime) -> str:
    """Write the date into the template, since transformers passes no function of ours on to it."""
    return _CLOCK.sub(lambda call: repr(now.strftime(call[2])), template)


class Renderer:
    def __init__(
        self, tokenizer: Any, recipe: Recipe, stop_tokens: Sequence[int], now: str, tool_format: str = ""
    ) -> None:
        """`now` is the time, in ISO form, for templates that write the date. It stands still in a run.

        `tool_format` is the format that a run's stored prompts ask for. The default is the template's.
        """
        self._tokenizer = tokenizer
        self._codec = Codec(tokenizer)
        self._settings = recipe.data
        self.stop_tokens = stop_tokens
        self.eos_token = tokenizer.eos_token_id
        self.templated = bool(tokenizer.chat_template) and recipe.data.chat_template != "none"
        self._now = datetime.fromisoformat(now) if now else datetime.now()
        self._template_source = str(tokenizer.chat_template) if self.templated else ""
        self._force_hermes = tool_format == "hermes"
        self._has_tools = bool(recipe.tool)
        self._has_agent = recipe.has_agent
        self._calls_tools = any(tool.type != "environment" or tool.url for tool in recipe.tool)

    @cached_property
    def tool_template(self) -> ToolTemplate:
        return ToolTemplate(
            self._apply, self.try_apply, has_roles=self.templated, force_hermes=self._force_hermes
        )

    def prepare_episodes(self, *, calls_tools: bool = False) -> list[int]:
        """Refuse a template that episodes cannot use, and return the stop tokens.

        The tokens that end a tool call are added to them, since a model's config may not list those.
        `calls_tools` says that requests may bring tools of their own, as an agent's do.
        """
        template = self.tool_template
        if self._calls_tools and template.unknown_call:
            cause = f"the chat template has an unknown tool-call format: {template.unknown_call!r:.300}"
            names = ", ".join(known.name for known in FORMATS)
            fix = f"In data.chat_template, give a template that writes one of: {names}; or no calls at all."
            raise BadInput("tool", cause, fix)
        may_call = calls_tools or self._calls_tools or self._has_agent
        marks = template.format.stop_marks if may_call else ()
        call_stops = {self._added_tokens[mark] for mark in marks if mark in self._added_tokens}
        self.stop_tokens = sorted({*self.stop_tokens, *call_stops})
        try:
            if self._has_tools:
                self.between_turns("user", ["a"], None)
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
        if unused := [name for name in self._settings.template_kwargs if name not in self._template_source]:
            notes.append(f"data.template_kwargs: no effect, since no chat template reads {', '.join(unused)}")
        return notes

    def decode(self, tokens: list[int], *, special: bool) -> str:
        return self._codec.decode(tokens, special=special)

    def parse_response(self, prompt: list[int], tokens: list[int]) -> dict[str, Any]:
        """Decode a completion into a message as TRL does: by the tokenizer's response template, if any."""
        if getattr(self._tokenizer, "response_template", None):
            with suppress(ValueError, TypeError):  # a malformed tool call stays text
                if message := self._tokenizer.parse_response(tokens, prefix=prompt):
                    content = (message.get("content") or "").removesuffix(self._tokenizer.eos_token or "")
                    return {"role": "assistant", **message, "content": content}
        return {"role": "assistant", "content": self.decode(tokens, special=False)}

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        return dict(self._tokenizer.get_added_vocab())

    @cached_property
    def thinking_styles(self) -> list[thinking.Style]:
        """The thinking styles that this model uses. Another family's marks are plain text to it."""
        vocabulary = "".join(self._added_tokens) + self._template_source
        if listed := [style for style in thinking.STYLES if style.marks[0] in vocabulary]:
            return listed
        try:
            style = thinking.style_of_template(
                lambda messages: self._apply(list(messages), None, len(messages) == 1), self._added_tokens
            )
        except Exception:  # a template can raise anything
            return []
        return [style] if style else []

    @cached_property
    def _hidden_tokens(self) -> frozenset[int]:
        """The special tokens that rewards do not see: all but the marks of thinking and of tool calls."""
        marks = {mark for style in (thinking.TAGS, *self.thinking_styles) for mark in style.marks}
        marks |= {mark for known in FORMATS for mark in known.marks}
        shown = {self._added_tokens.get(mark) for mark in marks} - set(self.stop_tokens)
        special = {token for token, added in self._tokenizer.added_tokens_decoder.items() if added.special}
        return frozenset((special | set(self._tokenizer.all_special_ids)) - shown)

    @cached_property
    def _turn_header(self) -> str:
        """What the template writes between a user's message and the model's turn, up to any thinking."""
        header = self.try_apply([{"role": "user", "content": SENTINEL}], None, True).partition(SENTINEL)[2]
        for style in (thinking.TAGS, *self.thinking_styles):
            header = header.partition(style.opening)[0]
        return header.strip()

    def open_block(self, prompt: list[int]) -> str:
        """Return the opening mark of a think block that the prompt leaves open, or "" if there is none."""
        last_turn = self.decode(prompt[-_HEADER_TOKENS:], special=True)
        if self._turn_header not in last_turn:  # a long prefill follows it
            stops = [position for position, token in enumerate(prompt) if token in self.stop_tokens]
            last_turn = self.decode(prompt[max(stops, default=0) :], special=True)
        return thinking.open_block(last_turn, self._turn_header, self.thinking_styles)

    def completion_text(self, prompt: list[int], tokens: list[int], *, special: bool = False) -> str:
        """Decode a completion as rewards read it.

        Thinking is between `<think>` tags, whichever marks the model uses, and even if the prompt opened the
        block. Of the other special tokens, only a tool call's marks stay, unless `special` is set.
        """
        return self.continuation_text(self.open_block(prompt), tokens, special=special)

    def continuation_text(self, opened: str, tokens: list[int], *, special: bool = False) -> str:
        """Like `completion_text`, for a caller that already has the prompt's `open_block`."""
        shown = tokens if special else [token for token in tokens if token not in self._hidden_tokens]
        return thinking.with_tags(opened + self.decode(shown, special=True), self.thinking_styles)

    @cached_property
    def _takes_a_system_message(self) -> bool:
        probe = [{"role": "system", "content": SENTINEL}, {"role": "user", "content": "Go."}]
        return SENTINEL in self.try_apply(probe, None, True)

    def text(
        self, messages: Messages, tools: Tools, *, generation_prompt: bool, parses_calls: bool = False
    ) -> str:
        """Render messages. If the template does not describe the tools, the first message does."""
        if not tools:
            return self._apply(messages, tools, generation_prompt)
        template = self.tool_template
        # If the run parses no calls, the template's own description serves in any format.
        if template.describes_tools if self._has_tools or parses_calls else template.renders_tools:
            return self._apply(messages, tools, generation_prompt)
        first, *rest = messages
        instructions = template.instructions(tools)
        if first["role"] == "system":
            messages = [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
        elif self._takes_a_system_message:
            messages = [{"role": "system", "content": instructions}, *messages]
        else:
            messages = [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]
        return self._apply(messages, None, generation_prompt)

    def try_apply(self, messages: Messages, tools: Tools, generation_prompt: bool) -> str:
        """Apply the template to a probe conversation. Return "" if the template rejects it."""
        try:
            return self._apply(messages, tools, generation_prompt)
        except Exception:  # a template can raise anything
            return ""

    def _apply(self, messages: Messages, tools: Tools, generation_prompt: bool) -> str:
        if not self.templated:
            return "\n".join(message["content"] for message in messages)
        options = {"tools": tools, "add_generation_prompt": True, **self._settings.template_kwargs}
        options["add_generation_prompt"] &= generation_prompt
        options["chat_template"] = _with_fixed_date(self._tokenizer.get_chat_template(tools=tools), self._now)
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def encode(self, text: str, *, opening: bool) -> list[int]:
        return self._codec.encode(text, add_special_tokens=opening and not self.templated)

    def encode_all(self, texts: list[str], *, opening: bool = True) -> list[list[int]]:
        """Tokenize texts in parallel. `opening` says that each text starts a sequence."""
        # A template writes its own BOS; the tokenizer would add a second.
        options = {"add_special_tokens": opening and not self.templated, "return_attention_mask": False}
        return self._tokenizer(texts, verbose=False, **options)["input_ids"] if texts else []

    def __call__(self, messages: Messages, tools: Tools) -> list[int]:
        """Render and tokenize a prompt."""
        tokens = self.encode(transcripts.prompt_text(self, messages, tools), opening=True)
        if not tokens:
            raise ValueError("it gave no tokens")
        return tokens

    def between_turns(self, role: str, contents: list[str], stop_token: int | None) -> list[int]:
        """Tokenize these messages as they stand between a turn's stop token and the model's next turn.

        They are rendered after a placeholder turn, so nothing that the model wrote is encoded again.
        """
        escaped = [self.escape_special_tokens(content) for content in contents]
        messages = [{"role": role, "content": content} for content in escaped]
        return self.encode_after_answer(self.tool_template.after_turn(messages), stop_token)

    def after_calls(
        self, calls: Sequence[Call | MalformedCall], results: list[str], turn: int, stop_token: int | None
    ) -> list[int]:
        """Like `between_turns`, but for the results of the calls in a turn that ended with `stop_token`."""
        escaped = [self.escape_special_tokens(result) for result in results]
        return self.encode_after_calls(self.tool_template.after_calls(calls, escaped, turn), stop_token)

    def encode_after_calls(self, text: str, stop_token: int | None) -> list[int]:
        """Tokenize what follows a turn with calls. A turn with no stop token gets the template's end."""
        if stop_token is None:
            return self.encode_after_answer(text, None)
        return self.encode_after_stop(text, stop_token)

    def encode_after_answer(self, text: str, stop_token: int | None) -> list[int]:
        """Tokenize what follows a turn without calls. The template's end of the turn is kept if the model's
        `stop_token` cannot stand for it: GLM's is the next message's role, and a cut-off turn has none."""
        if self.templated and (
            stop_token is None or not self._closes_turns or self._opens_results(stop_token)
        ):
            tokens = self.encode(text, opening=False)
            return tokens[1:] if tokens[:1] == [stop_token] else tokens
        return self.encode_after_stop(text, stop_token)

    def _opens_results(self, token: int) -> bool:
        return token == self._added_tokens.get(self.tool_template.format.result_mark)

    @cached_property
    def _closes_turns(self) -> bool:
        probe = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": SENTINEL}]
        return not self.try_apply(probe, None, False).rstrip().endswith(SENTINEL)

    def encode_after_stop(self, text: str, stop_token: int | None) -> list[int]:
        """Tokenize a text that begins with the end of a turn, without that end, which the model wrote."""
        tool_format = self.tool_template.format
        tokens = self.encode(text if self.templated else f"{text}\n", opening=False)
        for position, token in enumerate(tokens[:2]):
            if token == self._added_tokens.get(tool_format.result_mark) and token != stop_token:
                return tokens[position:]
            if token in self.stop_tokens or token == self._added_tokens.get(tool_format.history_mark):
                return tokens[position + 1 :]
        return tokens

    @cached_property
    def escape_special_tokens(self) -> Callable[[str], str]:
        """A function that puts a space into each special token in a text, so that none can end a turn."""
        return mark_escaper(special_tokens(self._tokenizer))

    def truncate_middle(self, text: str, limit: int) -> str:
        """Cut the middle out of a text that has more than `limit` tokens."""
        reach = limit * _MAX_TOKEN_CHARS
        if len(text) > 2 * reach:
            text = text[:reach] + text[-reach:]
        elif len(text.encode()) < limit:
            return text
        tokens = self.encode(text, opening=False)
        if len(tokens) <= limit:
            return text
        head = self.decode(tokens[: (limit + 1) // 2], special=True)
        tail = self.decode(tokens[-(limit // 2) :], special=True)
        return f"{head}\n[cut]\n{tail}"
