"""The Responses API, through the real openai client."""

import openai
import pytest

from rlctl.engine.endpoint import responses_store
from rlctl.engine.endpoint.types import ApiError, ChatMessage, ChatRequest
from tests.support.scripted_backend import ADD, CALLING, CALLS, HELLO, ScriptedBackend, calling, says


async def respond(client, stream, **fields):
    if not stream:
        return await client.responses.create(model="m", **fields)
    async with client.responses.stream(model="m", **fields) as events:
        return await events.get_final_response()


async def test_the_backend_gets_every_honoured_field(client, backend):
    await client.responses.create(
        model="gpt-4o",
        instructions="Be brief.",
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": "1 + 2"}]},
            {"type": "function_call", "call_id": "call_1", "name": "add", "arguments": '{"a": 1, "b": 2}'},
            {"type": "function_call_output", "call_id": "call_1", "output": "3"},
            {"role": "assistant", "content": "3"},
            {"role": "assistant", "content": "Three."},
            {"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": "Hm."}]},
        ],
        tools=[{"type": "function", **ADD, "strict": True}],
        tool_choice={"type": "function", "name": "add"},
        parallel_tool_calls=False,
        max_output_tokens=5,
        temperature=0.5,
        top_p=0.9,
    )
    assert backend.requests == [
        ChatRequest(
            messages=[
                ChatMessage("system", "Be brief."),
                ChatMessage("user", "1 + 2"),
                ChatMessage("assistant", "", tool_calls=CALLS[:1]),
                ChatMessage("tool", "3", tool_call_id="call_1"),
                ChatMessage("assistant", "3"),
                ChatMessage("assistant", "Three."),
                ChatMessage("assistant", "", "Hm."),
            ],
            tools=[{"type": "function", "function": ADD}],
            tool_choice="required",
            required_tool="add",
            parallel_tool_calls=False,
            max_tokens=5,
            temperature=0.5,
            top_p=0.9,
        )
    ]


async def test_a_tool_with_only_a_name_is_the_same_through_both_apis(client, backend):
    await client.responses.create(
        input="Hello", tools=[{"parameters": None, "name": "f", "type": "function"}]
    )
    tool = {"type": "function", "function": {"name": "f", "description": ""}}
    await client.chat.completions.create(model="m", messages=HELLO, tools=[tool])
    assert backend.requests[0] == backend.requests[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "snapshots",
    [
        calling(),
        calling()[-1:],
        [says("", "", CALLS, "tool_calls")],
        [says("")],
        [says("", "Hm.")],
        [says("<think>Hm", finish=None), says("Hi", "Hm.")],
        [says("<tool", finish=None), says("", "", CALLS, "tool_calls")],
    ],
    ids=["growing", "whole", "only-calls", "empty", "only-reasoning", "late-reasoning", "withdrawn-text"],
)
async def test_output_that_is_sent_back_gives_the_backends_message(client, backend, snapshots, stream):
    backend.script = [snapshots]
    response = await respond(client, stream, input="Hello")
    assert (response.id, response.status, response.usage.total_tokens) == ("resp_r1", "completed", 10)
    await client.responses.create(
        input=[*response.output, *HELLO, *(i.model_dump() for i in response.output)]
    )
    message = snapshots[-1].choices[0].message
    assert backend.requests[1].messages == [message, ChatMessage("user", "Hello"), message]


async def test_a_stream_opens_fills_and_closes_one_item_at_a_time(client, backend):
    backend.script = [calling()]
    events = [event async for event in await client.responses.create(input="Hello", stream=True)]

    def text(kind):
        return ["content_part.added", f"{kind}.delta", f"{kind}.delta", f"{kind}.done", "content_part.done"]

    call = ["function_call_arguments.delta", "function_call_arguments.done"]
    expected = ["created", "in_progress"]
    for inner in (text("reasoning_text"), text("output_text"), call, call):
        expected += ["output_item.added", *inner, "output_item.done"]
    assert [event.type.removeprefix("response.") for event in events] == [*expected, "completed"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [(event.output_index, event.delta) for event in events if event.type.endswith(".delta")] == [
        (0, "Two"),
        (0, " sums."),
        (1, "I will"),
        (1, " add."),
        (2, CALLS[0].arguments),
        (3, CALLS[1].arguments),
    ]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    assert [item.id for item in done] == ["rs_r1", "msg_r1", "fc_r1_0", "fc_r1_1"]


async def test_a_response_that_reaches_its_token_limit_is_incomplete(client, backend):
    backend.script = [[says("Once upon", finish="length")]] * 2
    whole = await client.responses.create(input="Hello")
    *_, last = [event async for event in await client.responses.create(input="Hello", stream=True)]
    assert last.type == "response.incomplete"
    for response in (whole, last.response):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert response.output_text == "Once upon"


async def test_a_failure_in_the_middle_of_a_stream_is_raised_by_the_client(client, backend):
    backend.script = [[says("a", finish=None), OSError("the worker died")]]
    with pytest.raises(openai.APIError, match="the worker died"):
        await respond(client, True, input="Hello")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_previous_response_gives_its_conversation_but_not_its_instructions(client, backend, stream):
    backend.script = [calling(), [says("3", id="r2")]]
    first = await respond(client, stream, instructions="Old.", input="Hello")
    second = await client.responses.create(previous_response_id=first.id, input="Go on")
    await client.responses.create(previous_response_id=second.id, instructions="New.", input="Thanks")
    assert backend.requests[2].messages == [
        ChatMessage("system", "New."),
        ChatMessage("user", "Hello"),
        CALLING,
        ChatMessage("user", "Go on"),
        ChatMessage("assistant", "3"),
        ChatMessage("user", "Thanks"),
    ]


async def test_another_key_cannot_continue_a_response(endpoint, client):
    response = await client.responses.create(input="Hello")
    with endpoint.open_key(ScriptedBackend()) as other, pytest.raises(openai.BadRequestError) as refused:
        await client.with_options(api_key=other).responses.create(
            previous_response_id=response.id, input="Hi"
        )
    assert (refused.value.param, refused.value.code) == (
        "previous_response_id",
        "previous_response_not_found",
    )


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESPONSES", 2), ("MAX_CHARS", 25_000)])
def test_a_full_store_drops_the_least_recently_used_response(monkeypatch, limit, value):
    monkeypatch.setattr(responses_store, limit, value)
    store = responses_store.ResponseStore()
    conversation = [ChatMessage("user", "x" * 10_000)]
    for response_id in ("a", "b", "b"):
        store.put(response_id, conversation)
    store.get("a")
    store.put("c", conversation)
    assert store.get("a") == store.get("c") == conversation
    with pytest.raises(ApiError):
        store.get("b")
