"""What a turn is split into, in each tool-call format."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlctl.engine.chat.tool_calls import TOO_DEEP, Call, MalformedCall, Turn, parse_turn
from rlctl.engine.chat.tool_formats.registry import FORMATS

BY_NAME = {tool_format.name: tool_format for tool_format in FORMATS}
NESTED = {"s": 'a, "b"}', "o": {"l": [1.5, True, None, []]}}
JSON = r'{"s": "a, \"b\"}", "o": {"l": [1.5, true, null, []]}}'
CALLS = {
    "hermes": f'<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>',
    "qwen_xml": '<tool_call><function=f><parameter=s>\na, "b"}\n</parameter>\n'
    "<parameter=o>\n{'l': [1.5, True, None, []]}\n</parameter></function></tool_call>",
    "glm": '<tool_call>f<arg_key>s</arg_key><arg_value>a, "b"}</arg_value>'
    '<arg_key>o</arg_key><arg_value>{"l": [1.5, true, null, []]}</arg_value></tool_call>',
    "llama": f'{{"name": "f", "parameters": {JSON}}}',
    "mistral": f"[TOOL_CALLS]f[ARGS]{JSON}",
    "harmony": f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}",
    "gemma": '<|tool_call>call:f{s:<|"|>a, "b"}<|"|>,o:{l:[1.5,true,None,[]]}}<tool_call|>',
    "olmo": r"""<function_calls>f(s="a, \"b\"}", o={'l': [1.5, True, None, []]})</function_calls>""",
}


@pytest.mark.parametrize("name", BY_NAME)
def test_a_turn_gives_its_text_its_reasoning_and_its_calls(name):
    call = CALLS[name]
    turn = parse_turn(f"<think>\nMaybe {call}\n</think>\nWait.{call}{call}", BY_NAME[name], {})
    assert turn == Turn("Wait.", f"Maybe {call}", [Call("f", NESTED)] * 2)
    assert parse_turn(f"<think>{call}", BY_NAME[name], {}) == Turn("", call, [])


@pytest.mark.parametrize("name", BY_NAME)
def test_a_call_that_breaks_off_is_malformed(name):
    (call,) = parse_turn(CALLS[name].partition("1.5")[0], BY_NAME[name], {}).calls
    assert isinstance(call, MalformedCall)


@pytest.mark.parametrize("name", BY_NAME)
@given(data=st.data())
def test_a_damaged_call_never_raises(name, data):
    call = CALLS[name]
    places = st.integers(0, len(call))
    damaged = call[: data.draw(places)] + data.draw(st.text('{}[]<>":,\\ a1', max_size=3))
    damaged += call[data.draw(places) :]
    for found in parse_turn(damaged, BY_NAME[name], {}).calls:
        assert found.cause if isinstance(found, MalformedCall) else isinstance(found.arguments, dict)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "    x = '</parameter></arg_value>'\n", "    x = '</parameter></arg_value>'\n"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "number"]}, "12", 12),
        ({"$ref": "#/$defs/Level"}, "1", "1"),
        (None, "[1]", [1]),
    ],
)
def test_an_xml_value_has_the_type_of_its_parameter(schema, written, value):
    schemas = {"f": {"properties": {"k": schema}, "$defs": {"Level": {"enum": ["1", "2"]}}}}
    turns = {
        "qwen_xml": f"<tool_call><function=f><parameter=k>\n{written}\n</parameter></function></tool_call>",
        "glm": f"<tool_call>f<arg_key>k</arg_key><arg_value>{written}</arg_value></tool_call>",
    }
    for name, turn in turns.items():
        (call,) = parse_turn(turn, BY_NAME[name], schemas).calls
        assert repr(call.arguments) == repr({"k": value})


def test_arguments_under_an_unknown_key_are_not_dropped():
    turn = '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call><tool_call>{"name": "f"}</tool_call>'
    malformed, bare = parse_turn(turn, BY_NAME["hermes"], {}).calls
    assert isinstance(malformed, MalformedCall) and bare == Call("f", {})


def test_llamas_answer_in_json_is_no_call():
    answer = '{"name": "Oslo", "population": 700000}'
    assert parse_turn(answer, BY_NAME["llama"], {}) == Turn(answer, "", [])


def test_olmo_writes_a_call_on_each_line_and_any_mark_inside_a_string():
    turn = """<function_calls>
f(a=null, b='it\\'s )</function_calls>', c=(1, 2),)
web.get-page(code=\"""x = "1"
\""")
g()
</function_calls>"""
    assert parse_turn(turn, BY_NAME["olmo"], {}).calls == [
        Call("f", {"a": None, "b": "it's )</function_calls>", "c": [1, 2]}),
        Call("web.get-page", {"code": 'x = "1"\n'}),
        Call("g", {}),
    ]


@pytest.mark.parametrize(
    "call", ["f(1)", "f(a=x)", "f(a=1 + g())", "f(a={1, 2})", 'f(a="x)', "f(a=1); g", ""]
)
def test_olmos_arguments_must_be_named_literals(call):
    (found,) = parse_turn(f"<function_calls>{call}</function_calls>", BY_NAME["olmo"], {}).calls
    assert isinstance(found, MalformedCall)


def test_gemmas_arguments_may_be_nested_only_so_far():
    turn = "<|tool_call>call:f{a:" + "[" * 5000 + "]" * 5000 + "}<tool_call|>"
    (call,) = parse_turn(turn, BY_NAME["gemma"], {}).calls
    assert TOO_DEEP in call.cause
