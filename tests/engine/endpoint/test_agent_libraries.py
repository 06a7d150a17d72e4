"""The Agents SDK and LangChain, with their default settings. Each test imports its library, which is slow."""

import pytest

from rlctl.engine.endpoint.types import ApiError, ChatMessage
from tests.support.scripted_backend import CALLING, calling, says

RESULTS = [ChatMessage("tool", "3", tool_call_id="call_1"), ChatMessage("tool", "7", tool_call_id="call_2")]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "true")
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
def chat_openai(endpoint, key, client):
    from langchain_openai import ChatOpenAI

    def make(**fields):
        return ChatOpenAI(base_url=endpoint.base_url, api_key=key, http_async_client=client._client, **fields)

    return make


async def run_agent(client, stream, use_responses=True, **options):
    import agents

    agent = agents.Agent(name="adder", instructions="Be brief.", tools=[agents.function_tool(add)])
    provider = agents.OpenAIProvider(openai_client=client, use_responses=use_responses)
    config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
    if not stream:
        return await agents.Runner.run(agent, "Hello", run_config=config, **options)
    result = agents.Runner.run_streamed(agent, "Hello", run_config=config, **options)
    async for _ in result.stream_events():
        pass
    return result


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chained", [False, True])
async def test_the_agents_sdk_runs_tools_and_keeps_the_models_message(client, backend, stream, chained):
    backend.script = [calling(), [says("3 and 7", id="r2")]]
    result = await run_agent(client, stream, auto_previous_response_id=chained)
    assert result.final_output == "3 and 7"
    prompt = [ChatMessage("system", "Be brief."), ChatMessage("user", "Hello")]
    assert backend.requests[1].messages == [*prompt, CALLING, *RESULTS]


@pytest.mark.parametrize("stream", [False, True])
async def test_the_agents_sdk_offers_the_same_tools_through_chat_completions(client, backend, stream):
    backend.script = [[says("Hi")], calling(), [says("3 and 7", id="r2")]]
    await run_agent(client, stream)
    result = await run_agent(client, stream, use_responses=False)
    assert result.final_output == "3 and 7"
    assert backend.requests[1] == backend.requests[0]
    *_, echo, first, second = backend.requests[2].messages
    assert (echo.content, echo.tool_calls, [first, second]) == (CALLING.content, CALLING.tool_calls, RESULTS)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("use_responses_api", [False, True])
async def test_langchain_reads_tool_calls_and_sends_them_back(
    chat_openai, backend, use_responses_api, streaming
):
    backend.script = [calling()]
    model = chat_openai(use_responses_api=use_responses_api, streaming=streaming).bind_tools([add])
    message = await model.ainvoke("Hello")
    assert [call["args"] for call in message.tool_calls] == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    await model.ainvoke(["Hello", message, {"role": "tool", "tool_call_id": "call_1", "content": "3"}])
    _, echo, result = backend.requests[1].messages
    assert result == RESULTS[0]
    if use_responses_api:
        assert echo == CALLING
    else:  # LangChain drops the reasoning, and serializes the arguments again.
        assert (echo.content, [call.id for call in echo.tool_calls]) == (
            CALLING.content,
            ["call_1", "call_2"],
        )


@pytest.mark.parametrize("use_responses_api", [False, True])
async def test_langchain_recognizes_a_context_overflow(chat_openai, backend, use_responses_api):
    from langchain_core.exceptions import ContextOverflowError

    backend.script = [[ApiError("Too long.", code="context_length_exceeded")]]
    with pytest.raises(ContextOverflowError):
        await chat_openai(use_responses_api=use_responses_api).ainvoke("Hello")
