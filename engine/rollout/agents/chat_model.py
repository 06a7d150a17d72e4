"""Answers chat requests from a sampler: messages become token ids, and sampled tokens become a message."""

import asyncio
import sys
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from rlctl.engine.chat.conversation import ConversationRenderer
from rlctl.engine.chat.messages import NotRenderedError
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common.chunks import sample_in_chunks
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Completion, Request, Sample
from rlctl.engine.endpoint.types import ApiError, ChatMessage, ChatRequest, ChatResult, Choice
from rlctl.engine.rollout.agents import history, replies
from rlctl.engine.rollout.agents.replies import Reply
from rlctl.errors import describe

_MAX_TOKEN_CHARS = 64  # an estimate, which only bounds the text that is tokenized before it is refused
_STREAM_CHUNK_TOKENS = 8
_STOP_CHUNK_TOKENS = 32


@dataclass(frozen=True)
class Generation:
    """One choice of a request, with its token ids."""

    prompt: list[int]
    completion: Completion
    text: str
    """The completion, with its thinking in `<think>` tags."""
    reply: Reply

    @property
    def visible_text(self) -> str:
        """The text without the stop string that ended it, as rewards read it."""
        return self.text[: len(self.text) - self.reply.cut_characters]

    @property
    def choice(self) -> Choice:
        message, finish = self.reply.message, self.completion.finish
        assert finish != "interrupted"
        is_call = bool(message.tool_calls) and finish == "stop"
        return Choice(message, "tool_calls" if is_call else finish, len(self.completion.tokens))


class ChatModel:
    def __init__(
        self,
        renderer: Renderer,
        sample: Sample,
        context_tokens: int,
        max_completion_tokens: int,
        redact: Callable[[str], str] = str,
    ) -> None:
        """`redact` removes secrets from a request before it is tokenized, since a run records the tokens."""
        self._redact = redact
        self._renderer, self._sample = renderer, sample
        self._context_tokens, self._max_completion_tokens = context_tokens, max_completion_tokens
        self._conversations = ConversationRenderer(renderer)
        self._format = renderer.tool_template.format

    async def complete(self, request: ChatRequest, template: Request) -> AsyncIterator[ChatResult]:
        """Answer a request by itself, as `ChatBackend.complete` does. `template` gives the key."""
        request = replace(request, messages=history.in_call_order(request.messages))
        context, id = self.render(request), history.digest(template.key).hex()
        partial_choices = [Choice(ChatMessage("assistant", ""), None, 0)] * request.n
        changed = asyncio.Event()

        def show(index: int, choice: Choice) -> None:
            partial_choices[index] = choice
            changed.set()

        choices = (
            self.generate(request, context, template, index, partial(show, index) if request.stream else None)
            for index in range(request.n)
        )
        task = asyncio.create_task(gather_or_cancel(choices))
        task.add_done_callback(lambda _: changed.set())
        try:
            while await changed.wait() and not task.done():
                changed.clear()
                yield ChatResult(id, list(partial_choices), len(context))
            yield ChatResult(id, [generation.choice for generation in task.result()], len(context))
        finally:
            task.cancel()

    def render(self, request: ChatRequest) -> list[int]:
        """Tokenize a request's whole conversation."""
        with self._rendering(request):
            messages = history.template_messages(request.messages, self._sanitize)
            return self._conversations.prompt(
                messages, history.escaped(history.shown_tools(request), self._sanitize) or None
            )

    def extend(self, request: ChatRequest, earlier: Generation, position: int) -> list[int] | None:
        """Return an earlier generation's ids, followed by the request's messages after `position`.

        The message at `position` is that generation's. Returns None if the rest cannot be rendered alone.
        """
        sampled = earlier.completion.tokens
        stop_token = sampled[-1] if earlier.completion.finish == "stop" else None
        with self._rendering(request):
            later = request.messages[position:]
            messages = history.template_messages(later, self._sanitize)[1:]
            added = self._conversations.continuation(earlier.reply.calls, messages, stop_token, position)
        return None if added is None else earlier.prompt + sampled + added

    def _sanitize(self, text: str) -> str:
        return self._renderer.escape_special_tokens(self._redact(text))

    @contextmanager
    def _rendering(self, request: ChatRequest) -> Iterator[None]:
        """Refuse a request that is far too long, or that the chat template cannot render in the block."""
        characters = sum(len(message.content) for message in request.messages)
        if characters > _MAX_TOKEN_CHARS * self._context_tokens:
            raise self._overflow(f"{characters} characters")
        if history.shown_tools(request) and self._renderer.tool_template.unknown_call:
            raise ApiError("The model's chat template has an unknown format for `tools`.", param="tools")
        try:
            yield
        except Exception as error:  # a template can raise anything
            cause = error.cause if isinstance(error, NotRenderedError) else describe(error)[:200]
            message = f"The model's chat template cannot render these `messages`: {cause}"
            raise ApiError(message, param="messages") from None

    def _overflow(self, length: str) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self._context_tokens} tokens, completion included. "
            f"The messages have {length}.",
            param="messages",
            code="context_length_exceeded",
        )

    async def generate(
        self,
        request: ChatRequest,
        context: list[int],
        template: Request,
        index: int,
        show: Callable[[Choice], None] | None = None,
    ) -> Generation:
        """Sample choice `index` after a rendered conversation. `show` is given the text as it grows."""
        open_block = self._renderer.open_block(context)
        opening: list[int] = []
        if names := replies.required_tools(request):
            with self._rendering(request):
                opening = self._conversations.call_opening(list(map(self._sanitize, names)), open_block)
        prompt = context + opening
        room = self._context_tokens - len(prompt)
        if room < 1:
            raise self._overflow(f"{len(prompt)} tokens")
        limit = min(room, self._max_completion_tokens, request.max_tokens or room)

        def text_of(tokens: list[int]) -> str:
            ends_turn = bool(tokens) and tokens[-1] in self._renderer.stop_tokens
            return self._renderer.continuation_text(
                open_block, opening + (tokens[:-1] if ends_turn else tokens)
            )

        opening_text = replies.split_thinking(text_of([]))[1] if opening else ""

        def has_stop(tokens: list[int]) -> bool:
            answer = replies.split_thinking(text_of(tokens))[1]
            return replies.find_stop(answer, request.stop, len(opening_text)) is not None

        key = template.key._replace(turn=template.key.turn + index)
        whole = replace(template, key=key, prompt=prompt, max_tokens=limit, may_continue=True, alone=True)
        chunk_tokens = partial(_chunk_tokens, streams=bool(show), stops=bool(request.stop))
        async for completion in sample_in_chunks(self._sample, whole, chunk_tokens):
            if request.stop and has_stop(completion.tokens):
                completion = _cut_at_stop(completion, has_stop)
                break
            if show:
                message = replies.partial_message(text_of(completion.tokens), request, self._format)
                show(Choice(message, None, len(completion.tokens)))
        text, id = text_of(completion.tokens), history.digest(key).hex()[:20]
        reply = replies.parse_reply(text, opening_text, request, self._format, id)
        return Generation(prompt, completion, text, reply)


def _chunk_tokens(done: int, *, streams: bool, stops: bool) -> int:
    """Chunks get longer, so that a sampler with no prefix cache does not take quadratic time."""
    if streams:
        return max(_STREAM_CHUNK_TOKENS, done // 32)
    return max(_STOP_CHUNK_TOKENS, done // 2) if stops else sys.maxsize


def _cut_at_stop(completion: Completion, has_stop: Callable[[list[int]], bool]) -> Completion:
    """End a completion with the token that completes its first stop string."""
    tokens = completion.tokens
    end = bisect_left(range(len(tokens)), True, key=lambda count: has_stop(tokens[:count]))
    return completion.stopped_at(end)
