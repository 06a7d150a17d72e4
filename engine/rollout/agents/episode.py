"""The model behind one episode's API key. It keys each call's randomness, and finds the call that it extends.

Nothing here that changes a result depends on when a call arrives.
"""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Request
from rlctl.engine.endpoint.types import ApiError, ChatRequest, ChatResult
from rlctl.engine.rollout.agents import history
from rlctl.engine.rollout.agents.chat_model import ChatModel, Generation
from rlctl.engine.rollout.agents.sequences import Refusal, Turn


class TooManyRefusals(Exception):
    """The agent goes on sending requests that are refused, and so would never end."""


@dataclass
class _Call:
    """A request, together with its retries."""

    id: bytes
    task: asyncio.Task[list[Turn]]
    started: int
    clients: int = 0
    answered: int | None = None
    """When a client got the result. `started` and `answered` count the episode's events."""

    @property
    def is_abandoned(self) -> bool:
        return self.answered is None and not self.clients


class AgentEpisode:
    """Implements `ChatBackend`."""

    def __init__(self, model: ChatModel, template: Request, max_calls: int) -> None:
        """`template` has the episode's key, sampling settings and model."""
        self._model, self._template, self._max_calls = model, template, max_calls
        self._clock = itertools.count()
        self._completions_asked = 0
        self._by_content: defaultdict[bytes, list[_Call]] = defaultdict(list)
        self._by_history: defaultdict[bytes, list[_Call]] = defaultdict(list)
        self.refusals: list[Refusal] = []
        self.hit_limit = False
        self.failure: asyncio.Future[Exception] = asyncio.Future()
        """Is set if the episode cannot go on, as when a rollout worker is lost."""

    async def complete(self, request: ChatRequest) -> AsyncIterator[ChatResult]:
        call = self._call_for(replace(request, messages=history.in_call_order(request.messages)))
        call.clients += 1
        try:
            turns = await asyncio.shield(call.task)  # a client that times out finds the call again
        finally:
            call.clients -= 1
        call.answered = next(self._clock)
        choices = [turn.generation.choice for turn in turns]
        choices = [
            choice._replace(is_capped=choice.completion_tokens != request.max_tokens) for choice in choices
        ]
        yield ChatResult(call.id.hex(), choices, len(turns[0].generation.prompt))

    def note_refusal(self, error: ApiError) -> None:
        self.refusals.append(Refusal(error.message, next(self._clock)))
        if len(self.refusals) > self._max_calls:
            cause = (
                f"{len(self.refusals)} of the agent's requests were refused, the last with: {error.message}"
            )
            self._fail(TooManyRefusals(cause))

    def _fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_result(error)

    def _call_for(self, request: ChatRequest) -> _Call:
        """Start a call, unless the request is a retry. Equal requests differ by their repeat count."""
        histories = history.histories(request)
        content = history.digest(
            histories[-1],
            [message.reasoning for message in request.messages],
            [request.tool_choice, request.required_tool, request.parallel_tool_calls],
            [request.stop, request.n, request.max_tokens, request.seed],
        )
        repeats = self._by_content[content]
        if abandoned := next((call for call in repeats if call.is_abandoned), None):
            return abandoned
        if request.is_retry and repeats:
            return repeats[-1]
        if self._completions_asked + request.n > self._max_calls:
            self.hit_limit = True
            message = f"The episode has reached its limit of {self._max_calls} completions (agent.max_calls)."
            raise ApiError(message, code="max_calls_exceeded")
        self._completions_asked += request.n
        id = history.digest(self._template.key, content, len(repeats))
        earlier = [list(self._by_history.get(prefix, ())) for prefix in histories[:-1]]
        task = asyncio.create_task(self._answer(request, id, len(repeats), histories, earlier))
        task.add_done_callback(self._check_task)
        call = _Call(id, task, next(self._clock))
        repeats.append(call)
        self._by_history[histories[-1]].append(call)
        return call

    def _check_task(self, task: asyncio.Task[list[Turn]]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception) and not isinstance(error, ApiError):
            self._fail(error)

    async def _answer(
        self, request: ChatRequest, id: bytes, repeat: int, histories: list[bytes], earlier: list[list[_Call]]
    ) -> list[Turn]:
        """`earlier` has, for each message, the calls that were made with the history before that message."""
        parent, context = None, None
        replies = [index for index, message in enumerate(request.messages) if message.role == "assistant"]
        for position in reversed(replies):
            parent = await _author(request, position, histories[position + 1], earlier[position])
            if parent:
                context = self._model.extend(request, parent.generation, position)
                break
        if context is None:
            parent, context = None, self._model.render(request)
        key = self._template.key._replace(turn=int.from_bytes(id[:7]))
        template = replace(self._template, key=key)
        generations = await gather_or_cancel(
            self._model.generate(request, context, template, index) for index in range(request.n)
        )

        def as_turn(index: int, generation: Generation) -> Turn:
            after = history.with_message(histories[-1], generation.reply.message)
            return Turn((repeat, id, index), request, generation, parent, after)

        return list(itertools.starmap(as_turn, enumerate(generations)))

    def close(self) -> list[Turn]:
        """Cancel the calls in progress, and return the turns that the agent received."""
        turns = []
        for call in itertools.chain.from_iterable(self._by_content.values()):
            call.task.cancel()
            if call.answered is not None:
                for turn in call.task.result():
                    turn.started, turn.answered = call.started, call.answered
                    turns.append(turn)
        return turns


async def _author(
    request: ChatRequest, position: int, history_after: bytes, calls: list[_Call]
) -> Turn | None:
    """Find the turn that wrote a message of the request, among the calls that had the messages before it.

    Calls in progress are awaited, so that the choice between equal completions does not depend on timing.
    """
    if running := [call.task for call in calls if not call.task.done()]:
        await asyncio.wait(running)
    reasoning = request.messages[position].reasoning.strip()
    authors = (
        turn
        for call in calls
        if not call.task.cancelled() and not call.task.exception()
        for turn in call.task.result()
        if turn.history == history_after
        and turn.generation.reply.is_whole
        and reasoning in ("", turn.generation.reply.message.reasoning)
    )
    return min(authors, key=lambda turn: turn.order, default=None)
