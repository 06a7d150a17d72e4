"""Chat completions, through the real openai client."""

import openai
import pytest

from rlctl.engine.endpoint.types import ChatMessage, ChatRequest, ChatResult, Choice
from tests.support.scripted_backend import ADD, CALLING, CALLS, HELLO, calling, says


async def test_the_backend_gets_every_honoured_field(client, backend):
    await client.chat.completions.create(
        model="gpt-4o",
        messages=[
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "name": "ann", "content": [{"type": "text", "text": t} for t in ("1 ", "+ 2")]},
            {"role": "assistant", "content": None, "reasoning": "Hm."},
            {"role": "tool", "tool_call_id": "call_1", "content": "3"},
        ],
        tools=[{"type": "function", "function": ADD | {"strict": True}}],
        tool_choice={"type": "function", "function": {"name": "add"}},
        parallel_tool_calls=False,
        stop="END",
        n=2,
        max_tokens=9,
        max_completion_tokens=5,
        temperature=1,
        top_p=0.9,
        seed=-4,
    )
    assert backend.requests == [
        ChatRequest(
            messages=[
                ChatMessage("system", "Be brief."),
                ChatMessage("user", "1 + 2"),
                ChatMessage("assistant", "", "Hm."),
                ChatMessage("tool", "3", tool_call_id="call_1"),
            ],
            tools=[{"type": "function", "function": ADD}],
            tool_choice="required",
            required_tool="add",
            parallel_tool_calls=False,
            stop=("END",),
            n=2,
            max_tokens=5,
            temperature=1.0,
            top_p=0.9,
            seed=-4,
        )
    ]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_completion_that_is_sent_back_gives_the_backends_message(client, backend, stream):
    backend.script = [calling()]
    if stream:
        options = {"include_usage": True}
        async with client.chat.completions.stream(
            model="m", messages=HELLO, stream_options=options
        ) as events:
            completion = await events.get_final_completion()
    else:
        completion = await client.chat.completions.create(model="m", messages=HELLO)
    (choice,) = completion.choices
    assert (completion.id, completion.model, choice.finish_reason) == ("chatcmpl-r1", "policy", "tool_calls")
    assert choice.message.reasoning_content == choice.message.reasoning == "Two sums."
    assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (7, 10)

    await client.chat.completions.create(model="m", messages=[choice.message, choice.message.model_dump()])
    assert backend.requests[1].messages == [CALLING, CALLING]


async def test_tool_calls_without_text_have_null_content(client, backend):
    backend.script = [[says("", "", CALLS, "tool_calls")]]
    completion = await client.chat.completions.create(model="m", messages=HELLO)
    assert completion.choices[0].message.content is None


@pytest.mark.parametrize("stream", [False, True])
async def test_each_of_n_choices_has_its_own_text_and_finish_reason(client, backend, stream):
    def result(*choices):
        return ChatResult("r1", [Choice(ChatMessage("assistant", t), end, len(t)) for t, end in choices], 7)

    backend.script = [[result(("a", None), ("", None)), result(("ab", "stop"), ("xyz", "stop"))]]
    if stream:
        options = {"include_usage": True}
        async with client.chat.completions.stream(
            model="m", messages=HELLO, n=2, stream_options=options
        ) as events:
            completion = await events.get_final_completion()
    else:
        completion = await client.chat.completions.create(model="m", messages=HELLO, n=2)
    choices = [(choice.index, choice.message.content, choice.finish_reason) for choice in completion.choices]
    assert choices == [(0, "ab", "stop"), (1, "xyz", "stop")]
    assert completion.usage.completion_tokens == 5


async def test_a_stream_sends_only_text_that_extends_what_it_sent(client, backend):
    backend.script = [[says("a", finish=None), says("ab", finish=None), says("xbc", finish="length")]]
    chunks = [c async for c in await client.chat.completions.create(model="m", messages=HELLO, stream=True)]
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "a", "b", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, None, "length"]
    assert all(chunk.usage is None for chunk in chunks)


async def test_a_failure_in_the_middle_of_a_stream_is_raised_by_the_client(client, backend):
    backend.script = [[says("a", finish=None), OSError("the worker died")]]
    stream = await client.chat.completions.create(model="m", messages=HELLO, stream=True)
    with pytest.raises(openai.APIError, match="the worker died"):
        async for _ in stream:
            pass
