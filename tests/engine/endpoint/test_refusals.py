"""Fields that are refused by name, fields that pass, and bodies that cannot be read."""

import gzip
import io
import json

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from rlctl.engine.endpoint.types import ChatMessage, ChatRequest
from tests.support.scripted_backend import ADD, HELLO

CHAT, RESPONSES = "chat/completions", "responses"
BASE = {CHAT: {"messages": HELLO}, RESPONSES: {"input": "Hello"}}
LIMIT = 16 * 2**20
DEEP = json.loads('{"a":' * 65 + "1" + "}" * 65)


def user(part):
    return [{"role": "user", "content": [part]}]


def calling(function):
    return [{"role": "assistant", "tool_calls": [{"id": "call_1", "function": function}]}]


REFUSED = {
    CHAT: [
        ("top_k", {"top_k": 5}),
        ("top_p", {"top_p": 1.5}),
        ("frequency_penalty", {"frequency_penalty": 0.1}),
        ("presence_penalty", {"presence_penalty": -1}),
        ("logit_bias", {"logit_bias": {"5": 1}}),
        ("logprobs", {"logprobs": True}),
        ("response_format", {"response_format": {"type": "json_object"}}),
        ("modalities", {"modalities": ["text", "audio"]}),
        ("functions", {"functions": [ADD]}),
        ("reasoning_effort", {"reasoning_effort": "high"}),
        ("web_search_options", {"web_search_options": {}}),
        ("n", {"n": 129}),
        ("n", {"n": "2"}),
        ("max_tokens", {"max_tokens": 0}),
        ("seed", {"seed": 2**70}),
        ("temperature", {"temperature": -1}),
        ("stop[1]", {"stop": ["a", ""]}),
        ("stream_options.x", {"stream_options": {"x": 1}}),
        ("messages", {"messages": None}),
        ("messages", {"messages": []}),
        ("messages", {"messages": HELLO * 32_769}),
        ("messages[0]", {"messages": ["Hello"]}),
        ("messages[0].role", {"messages": [{"role": "function", "content": "3"}]}),
        ("messages[0].role", {"messages": [{"role": "user", "reasoning": "Hm."}]}),
        ("messages[0].contnet", {"messages": [{"role": "user", "contnet": "Hello"}]}),
        ("messages[0].tool_call_id", {"messages": [{"role": "tool", "content": "3"}]}),
        ("messages[0].audio", {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}),
        ("messages[0].content[0].type", {"messages": user({"type": "image_url", "image_url": {"url": "x"}})}),
        ("messages[0].content[0].text", {"messages": user({"type": "text"})}),
        (
            "messages[0].tool_calls[0].function.arguments",
            {"messages": calling({"name": "f", "arguments": {}})},
        ),
        ("messages[0].tool_calls[0].function", {"messages": calling([])}),
        ("tools[0].type", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}),
        ("tools[0].function.name", {"tools": [{"type": "function", "function": {}}]}),
        ("tool_choice", {"tool_choice": "any"}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice.type", {"tool_choice": {"type": "allowed_tools", "allowed_tools": {}}}),
    ],
    RESPONSES: [
        ("messages", {"messages": HELLO}),
        ("top_p", {"top_p": 1.5}),
        ("background", {"background": True}),
        ("conversation", {"conversation": "conv_1"}),
        ("truncation", {"truncation": "auto"}),
        ("include", {"include": ["message.output_text.logprobs"]}),
        ("reasoning.effort", {"reasoning": {"effort": "high"}}),
        ("text.format", {"text": {"format": {"type": "json_schema", "name": "x", "schema": {}}}}),
        ("input", {"input": []}),
        ("input[0].type", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("input[0].content[0].type", {"input": user({"type": "input_file", "file_id": "f"})}),
        ("tools[0].type", {"tools": [{"type": "web_search"}]}),
        ("tools[0].defer_loading", {"tools": [{"type": "function", **ADD, "defer_loading": True}]}),
        ("tools[0].parameters", {"tools": [{"type": "function", "name": "f", "parameters": DEEP}]}),
        (
            "tool_choice",
            {"tools": [{"type": "function", **ADD}], "tool_choice": {"type": "function", "name": "f"}},
        ),
    ],
}


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
async def test_a_field_that_cannot_be_honoured_gets_a_400_that_names_it(http, backend, path):
    for param, fields in REFUSED[path]:
        response = await http.post(path, json=BASE[path] | fields)
        error = (await response.json())["error"]
        assert (response.status, error["type"], error["param"]) == (400, "invalid_request_error", param)
        assert param in error["message"]
    assert [error.param for error in backend.refusals] == [param for param, _ in REFUSED[path]]
    assert backend.requests == []


@pytest.mark.parametrize(
    ("path", "params", "neutral"),
    [
        (CHAT, CompletionCreateParamsBase, {"logit_bias": {}, "response_format": {"type": "text"}}),
        (
            RESPONSES,
            ResponseCreateParamsBase,
            {"truncation": "disabled", "text": {"format": {"type": "text"}}},
        ),
    ],
)
async def test_nulls_neutral_values_and_fields_without_effect_pass(http, backend, path, params, neutral):
    nulls = dict.fromkeys(params.__annotations__)
    harmless = {"presence_penalty": 0, "user": "ann", "metadata": {"a": "b"}, "store": False}
    await http.post(path, json=nulls | harmless | neutral | BASE[path])
    assert backend.requests == [ChatRequest([ChatMessage("user", "Hello")])]


@pytest.mark.parametrize(
    ("path", "params"), [(CHAT, CompletionCreateParamsBase), (RESPONSES, ResponseCreateParamsBase)]
)
async def test_no_field_of_the_openai_client_is_unknown(http, backend, path, params):
    for name in params.__annotations__:
        await http.post(path, json=BASE[path] | {name: [[1]]})
    assert backend.refusals
    assert [error.param for error in backend.refusals if error.code == "unknown_parameter"] == []


async def test_a_body_that_is_not_a_json_object_of_unicode_text_gets_a_400(http, backend):
    def saying(text):
        return b'{"messages": [{"role": "user", "content": "%b"}]}' % text

    bodies = [b"", b"{", b"[]", b'{"n": 1e999}', b'{"n": %b}' % (b"9" * 5000), b"[" * 100_000]
    bodies += [saying(text) for text in (rb"\ud800", rb"\udc00 ", rb"\ud800A", b"\xff", b"\xed\xa0\x80")]
    for body in bodies:
        response = await http.post(CHAT, data=body)
        assert (response.status, (await response.json())["error"]["type"]) == (400, "invalid_request_error")
    assert (len(backend.refusals), backend.requests) == (len(bodies), [])


async def test_a_body_past_the_limit_gets_a_413_however_it_is_sent(http, backend):
    body = json.dumps(BASE[CHAT]).encode().ljust(LIMIT + 1)
    gzipped = {"Content-Encoding": "gzip"}

    async def chunks():
        yield body

    for data, headers in ((io.BytesIO(body), {}), (chunks(), {}), (gzip.compress(body, 1), gzipped)):
        response = await http.post(CHAT, data=data, headers=headers)
        assert (response.status, (await response.json())["error"]["code"]) == (413, "request_too_large")
    assert (await http.post(CHAT, data=gzip.compress(body[:LIMIT], 1), headers=gzipped)).status == 200


async def test_a_body_that_cannot_be_decompressed_is_refused(http):
    for encoding, status in (("gzip", 400), ("br", 415)):
        response = await http.post(CHAT, data=b"{}", headers={"Content-Encoding": encoding})
        assert response.status == status
        assert encoding in (await response.json())["error"]["message"]
