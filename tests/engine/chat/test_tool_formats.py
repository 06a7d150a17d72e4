"""A whole episode in each tool-call format. The sampler is scripted, and the tools run in process."""

import json

import pytest

from tests.support import dialogues, local
from tests.support.dialogues import Family, chatml, evaluate, evaluation_recipe, make_family_model
from tests.support.plays import call_functions_in_process, environment, function
from tests.support.refusals import assert_names, refused

# Each turn calls `echo(text="07", times=2)`. Text after its stop token would be the model running on.
EPISODES = {
    "hermes": (
        dialogues.HERMES,
        '<tool_call>{"name": "echo", "parameters": {"text": "07", "times": 2}}</tool_call></s>',
        "<s>tool:0707</s><s>assistant:",
        "12</s>",
    ),
    "qwen_xml": (
        dialogues.QWEN_XML,
        "Hm.</think>\n<tool_call>\n<function=echo>\n<parameter=text>\n07\n</parameter>\n"
        "<parameter=times>\n2\n</parameter>\n</function>\n</tool_call></s>",
        "<s>tool:0707</s><s>assistant:<think>",
        "So.</think>12</s>",
    ),
    "glm": (
        dialogues.GLM,
        "<tool_call>echo\n<arg_key>text</arg_key>\n<arg_value>07</arg_value>\n"
        "<arg_key>times</arg_key>\n<arg_value>2</arg_value>\n</tool_call><|observation|>runs on",
        "0707<|assistant|>",
        "12<|user|>",
    ),
    "glm, ended by another stop token": (
        dialogues.GLM,
        "<tool_call>echo<arg_key>text</arg_key><arg_value>0707</arg_value></tool_call></s>",
        "<|observation|>0707<|assistant|>",
        "12<|user|>",
    ),
    "llama": (
        dialogues.LLAMA,
        '<|python_tag|>{"name": "echo", "parameters": {"text": "07", "times": 2}}<|eom_id|>runs on',
        "<s>ipython:0707<|eot_id|><s>assistant:",
        "12<|eot_id|>",
    ),
    "mistral": (
        dialogues.MISTRAL,
        '[THINK][TOOL_CALLS]echo[ARGS]{}[/THINK][TOOL_CALLS]echo[ARGS]{"text": "07", "times": 2}</s>',
        "[TOOL_RESULTS]0707[/TOOL_RESULTS]",
        "[THINK]So.[/THINK]12</s>",
    ),
    "older mistral": (
        dialogues.OLDER_MISTRAL,
        '[TOOL_CALLS][{"name": "echo", "arguments": {"text": "07", "times": 2}, "id": "abc123XYZ"}]</s>',
        "[TOOL_RESULTS]abc123XYZ=0707[/TOOL_RESULTS]",
        "12</s>",
    ),
    "harmony, channel first": (
        dialogues.HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.echo "
        '<|constrain|>json<|message|>{"text": "07", "times": 2}<|call|>runs on',
        "<|start|>functions.echo<|message|>0707<|end|><|start|>assistant",
        "<|channel|>final<|message|>12<|return|>",
    ),
    "harmony, recipient first": (
        dialogues.HARMONY,
        ' to=functions.echo<|channel|>commentary json<|message|>{"text": "07", "times": 2}<|call|>',
        "<|start|>functions.echo<|message|>0707<|end|><|start|>assistant",
        "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>12<|return|>",
    ),
    "gemma": (
        dialogues.GEMMA,
        '<|tool_call>call:echo{text:<|"|>07<|"|>,times:2}<tool_call|><|tool_response>runs on',
        "echo=0707<tool_response|><|channel>thought\n",
        "So.<channel|>12<turn|>",
    ),
    "olmo": (
        dialogues.OLMO,
        '<function_calls>echo(text="07", times=2)</function_calls><|im_end|>',
        "<s>environment:0707<|im_end|><s>assistant:",
        "12</s>",
    ),
}


@pytest.fixture(autouse=True)
def functions_in_process(monkeypatch):
    call_functions_in_process(monkeypatch)


@pytest.mark.parametrize("name", EPISODES)
def test_an_episode_calls_its_tool_reads_the_result_and_answers(name, tmp_path, monkeypatch):
    family, call, between, answer = EPISODES[name]
    tokenizer = make_family_model(tmp_path / "model", family)
    recipe = evaluation_recipe(tmp_path, [function("echo")])
    (sample,) = evaluate(recipe, monkeypatch, tokenizer, [call, answer])
    assert [tokenizer.decode(part.tokens) for part in sample.segments[1:]] == [
        call.removesuffix("runs on"),
        between,
        answer,
    ]
    assert (sample.finish, sample.reward) == ("stop", 1)
    assert sample.prompt.startswith('[{"name": "echo"') and sample.prompt.count("echo") == 1


@pytest.mark.parametrize(
    ("family", "turn", "between", "second_names"),
    [
        (
            dialogues.LLAMA,
            '{"name": "add", "parameters": {"a": 1}}; {"name": "add", "parameters": {"a": 2}}<|eot_id|>',
            "<s>ipython:1<|eot_id|><s>ipython:{}<|eot_id|><s>assistant:",
            "2",
        ),
        (
            dialogues.OLDER_MISTRAL,
            '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}, "id": "1"}][TOOL_CALLS][]</s>',
            "[TOOL_RESULTS]c00000000=1[/TOOL_RESULTS][TOOL_RESULTS]c00000001={}[/TOOL_RESULTS]",
            "malformed",
        ),
    ],
    ids=["a template that takes one call", "a bad id and a malformed call"],
)
def test_calls_that_the_template_would_reject_are_still_answered(
    family, turn, between, second_names, tmp_path, monkeypatch
):
    tokenizer = make_family_model(tmp_path / "model", family)
    recipe = evaluation_recipe(tmp_path, [function("add")])
    (sample,) = evaluate(recipe, monkeypatch, tokenizer, [turn, "12</s>"])
    _, second = sample.observations[0].texts
    assert_names(second, second_names)
    assert tokenizer.decode(sample.segments[2].tokens) == between.format(second)


def test_a_closing_tag_inside_a_json_string_is_part_of_the_argument(tmp_path, monkeypatch):
    tokenizer, text = (
        make_family_model(tmp_path / "model", Family(chatml())),
        "a</tool_call></think><tool_call>b",
    )
    turn = f"<tool_call>{json.dumps({'name': 'echo', 'arguments': {'text': text}})}</tool_call></s>"
    recipe = evaluation_recipe(tmp_path, [function("echo")])
    (sample,) = evaluate(recipe, monkeypatch, tokenizer, [turn, "12</s>"])
    assert [observation.texts for observation in sample.observations] == [[text]]


@pytest.mark.parametrize(
    "call",
    [
        "<tool_call>{{ f.name }}({{ f.arguments }})</tool_call>",
        "<|call_list|>{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
        "{{ f.name + ' with ' + f.arguments }}",
    ],
    ids=["in Hermes's tags", "Llama's JSON after another mark", "arguments only as a string"],
)
def test_an_unknown_format_is_refused_unless_no_tool_can_be_called(call, tmp_path):
    make_family_model(tmp_path / "model", Family(chatml(call)))
    with refused("tool", "data.chat_template", "qwen_xml"):
        local.stage(evaluation_recipe(tmp_path, [function("add")]))
    assert local.plan_of(evaluation_recipe(tmp_path, [environment()])).tools == []


@pytest.mark.parametrize(
    ("call", "example"),
    [
        ("{# <tool_call> #}", '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'),
        (
            "<tool_call>{{ f | tojson }}</tool_call>",
            '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>',
        ),
        (
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
            '[TOOL_CALLS]NAME[ARGS]{"KEY": "VALUE"}',
        ),
    ],
)
def test_tools_are_described_in_the_templates_format_if_it_prints_no_schema(call, example, tmp_path):
    make_family_model(tmp_path / "model", Family(chatml(call, tools="")))
    prompt = local.plan_of(evaluation_recipe(tmp_path, [function("add")])).prompt
    assert_names(prompt, '"name": "add"', example)


def test_a_run_keeps_the_format_that_its_stored_prompts_ask_for(tmp_path, monkeypatch):
    tokenizer = make_family_model(tmp_path / "model", dialogues.MISTRAL)
    folder = local.stage(evaluation_recipe(tmp_path, [function("add")]))
    stored = json.loads(folder.plan.read_text())
    assert stored.pop("tool_format") == "mistral"  # 0.1.0 stored none, and always asked for Hermes
    folder.plan.write_text(json.dumps(stored))
    monkeypatch.setattr(local, "stage", lambda recipe: folder)
    turn = '<tool_call>{"name": "add", "arguments": {"a": 12}}</tool_call></s>'
    (sample,) = evaluate(None, monkeypatch, tokenizer, [turn, "12</s>"])
    assert sample.observations[0].texts == ["12"]


@pytest.mark.parametrize(("stop", "observed"), [("<|user|>", "heard 1"), ("</s>", "<|user|>heard 1")])
def test_an_observation_has_its_role_whichever_stop_token_ended_the_turn(
    stop, observed, tmp_path, monkeypatch
):
    """GLM's template does not close a turn. Its usual stop token is the next message's role."""
    tokenizer = make_family_model(tmp_path / "model", dialogues.GLM)
    recipe = evaluation_recipe(tmp_path, [environment(turns=2, width=0)])
    (sample,) = evaluate(recipe, monkeypatch, tokenizer, [f"a{stop}", "b</s>"])
    assert tokenizer.decode(sample.segments[2].tokens) == f"{observed}<|assistant|>"
