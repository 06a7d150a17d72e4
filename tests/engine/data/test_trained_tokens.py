"""A row for SFT or DPO teaches what it says, in the shapes that other trainers read, or it is refused."""

import json

import msgspec
import pytest

from rlctl.cli import submit
from rlctl.client import submission
from rlctl.config.recipe import Recipe
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.jobs.inputs import open_splits
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.algorithms import NO_ROLLOUT
from tests.support.models import EOS, make_model, make_tokenizer
from tests.support.recipes import write_recipe, write_rows
from tests.support.refusals import assert_names, refused


def template(turn="{{ m.content }}", opening="", condition="true"):
    turns = f"{{% for m in messages if {condition} %}}[{{{{ m.role }}}}]{turn}</s>{{% endfor %}}"
    return turns + f"{{% if add_generation_prompt %}}[assistant]{opening}{{% endif %}}"


def calls(arguments):
    call = f"<call>{{{{ c.function.name }}}} {{{{ {arguments} }}}}</call>"
    return f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}"


PLAIN = template()
JSON_CALLS = calls("c.function.arguments | tojson")
TOOLS = "{{ tools | tojson if tools }}" + template("{{ m.content }}" + JSON_CALLS)
OPENS_THINK = template("{{ m.content.split('</think>')[-1] }}" + JSON_CALLS, "<think>\n")
CLOSES_THINK = template("{{ m.content }}" + JSON_CALLS, "<think></think>")
PRINTS_THINKING = template("{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}")
ASKED = {"role": "user", "content": "Q"}
WEATHER = {"name": "weather", "arguments": '{"city": "Oslo"}'}
CALLED = '<call>weather {"city": "Oslo"}</call>'


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture
def taught(tmp_path):
    """The sequences of a row as text, with what is trained on in «»; for `grpo`, its prompt."""

    def sequences(row, chat_template=PLAIN, algorithm="sft", special=()):
        path = write_rows(tmp_path / "rows.jsonl", [{"messages": row} if isinstance(row, list) else row])
        tables = {"model": {"path": "/none"}, "algorithm": {"type": algorithm}, "data": {"train": str(path)}}
        recipe = Recipe.model_validate(tables | {"reward": [{"type": "exact"}] * (algorithm == "grpo")})
        tokenizer = make_tokenizer(chat_template)
        tokenizer.add_tokens(list(special), special_tokens=True)
        (prompt,) = open_splits(recipe)["train"].prompts(Renderer(tokenizer, recipe, [EOS], ""), [], None)
        marks = {"model": "«{}»", "prompt": "{}"}
        return [
            "".join(marks[part.role].format(tokenizer.decode(part.tokens)) for part in episode)
            for episode in prompt.episodes
        ] or tokenizer.decode(prompt.tokens)

    return sequences


@pytest.mark.parametrize(
    "turn",
    [
        assistant(None, tool_calls=[{"type": "function", "function": WEATHER}]),
        assistant("", tool_calls=json.dumps([WEATHER]), function_call=None),
        {"role": "assistant", "function_call": WEATHER},
        {"role": "tool_call", "content": json.dumps(WEATHER)},
        {"from": "function_call", "value": json.dumps(WEATHER)},
        assistant([{"type": "tool_call", "value": json.dumps(WEATHER)}]),
    ],
)
def test_a_call_is_learnt_with_its_arguments_as_an_object(turn, taught):
    assert taught([ASKED, turn], TOOLS) == [f"[user]Q</s>[assistant]«{CALLED}</s>»"]


@pytest.mark.parametrize("arguments", ["c.function.arguments", "'' + c.function.arguments"])
def test_a_template_that_takes_arguments_as_text_is_given_json(arguments, taught):
    turn = assistant(None, tool_calls=[{"name": "weather", "arguments": {"city": "Oslo"}}])
    assert taught([ASKED, turn], template("{{ m.content }}" + calls(arguments))) == [
        f"[user]Q</s>[assistant]«{CALLED}</s>»"
    ]


def test_calls_in_messages_of_their_own_are_one_turn_and_their_results_are_not_learnt(taught):
    call = {"role": "tool_call", "content": json.dumps(WEATHER)}
    results = [{"role": "tool_response", "content": {"c": 3}}, {"from": "observation", "value": "4"}]
    assert taught([ASKED, assistant("Wait."), call, call, *results, assistant("Cold.")], TOOLS) == [
        f'[user]Q</s>[assistant]«Wait.{CALLED * 2}</s>»[tool]{{"c": 3}}</s>[tool]4</s>[assistant]«Cold.</s>»'
    ]


def test_a_turn_of_calls_ends_with_the_token_that_hands_over_to_the_tool(taught):
    pair = "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>"
    call = "{{ c.function.name }}{% for key, value in c.function.arguments.items() %}" + pair + "{% endfor %}"
    turn = "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>" + call + "</tool_call>{% endfor %}"
    row = [ASKED, assistant("", tool_calls=[WEATHER])]
    (text,) = taught(row, template(turn).replace("</s>", ""), special=["<|observation|>"])
    assert text.endswith("Oslo</arg_value></tool_call><|observation|>»")


def test_a_rows_tools_are_described_if_the_template_prints_none(taught):
    row = {"messages": [ASKED, assistant("A")], "tools": [{"name": "weather"}]}
    (text,) = taught(row)
    assert '{"name": "weather"}' in text.partition("[user]")[0]


def test_a_stored_prompt_with_a_prefill_renders_to_the_same_tokens_again(tmp_path):
    model = make_model(tmp_path / "model", template=OPENS_THINK)
    run = local.stage(write_recipe(tmp_path, model, rows=[{"prompt": PREFILLED}]))
    (prompt,) = Prompts(run.prompts("train"))
    recipe = Recipe.model_validate(Plan.read(run.plan).recipe)
    assert Renderer(make_tokenizer(OPENS_THINK), recipe, [EOS], "")(prompt.messages, None) == prompt.tokens


def test_functions_are_tools(taught):
    (text,) = taught({"messages": [ASKED, assistant("A")], "functions": [{"name": "weather"}]}, TOOLS)
    assert text.startswith('[{"type": "function", "function": {"name": "weather"}}][user]')


@pytest.mark.parametrize(
    "wrong",
    [
        *(assistant("5", **{mark: 0}) for mark in ("step_loss_mask", "weight", "loss_weight", "loss_scale")),
        *(assistant("5", **{mark: False}) for mark in ("loss", "train", "training")),
        {"from": "gpt", "value": "5", "weight": 0.0},
    ],
)
def test_a_turn_that_is_marked_to_be_skipped_is_only_context(wrong, taught):
    row = [ASKED | {"weight": 0}, wrong, ASKED, assistant("4", weight=1, loss=None)]
    assert taught(row) == ["[user]Q</s>[assistant]5</s>[user]Q</s>[assistant]«4</s>»"]


def test_a_skipped_last_turn_is_not_learnt(taught):
    assert taught([ASKED, assistant("4"), ASKED, assistant("5", weight=0)]) == [
        "[user]Q</s>[assistant]«4</s>»"
    ]


def test_the_examples_in_a_prompt_are_not_learnt_with_its_completion(taught):
    row = {"prompt": [ASKED, assistant("5"), ASKED], "completion": [assistant("4")]}
    assert taught(row) == ["[user]Q</s>[assistant]5</s>[user]Q</s>[assistant]«4</s>»"]


PREFILLED = [ASKED, assistant("The colour is")]


@pytest.mark.parametrize("completion", [" red.", [assistant(" red.")]])
def test_a_completion_continues_a_prefill(completion, taught):
    row = {"prompt": PREFILLED, "completion": completion}
    assert taught(row) == ["[user]Q</s>[assistant]The colour is« red.</s>»"]
    assert taught(row, OPENS_THINK) == [
        "[user]Q</s>[assistant]<think>\n\n</think>\n\nThe colour is« red.</s>»"
    ]


def test_both_completions_of_a_pair_continue_a_prefill(taught):
    row = {"prompt": PREFILLED, "chosen": " red.", "rejected": " blue."}
    assert taught(row, algorithm="dpo") == [
        f"[user]Q</s>[assistant]The colour is« {colour}.</s>»" for colour in ("red", "blue")
    ]


def test_a_completion_that_repeats_the_end_of_the_prompt_is_learnt_once(taught):
    assert taught({"prompt": [ASKED, assistant("A")], "completion": "A"}) == ["[user]Q</s>[assistant]«A</s>»"]


def test_a_prompt_for_sampling_may_end_with_a_prefill(taught):
    assert (
        taught({"prompt": PREFILLED, "answer": "red"}, PLAIN, "grpo") == "[user]Q</s>[assistant]The colour is"
    )
    row = {"messages": [ASKED, assistant("<think>\nFirst,", prefix=True)], "answer": "red"}
    for chat_template in (PLAIN, OPENS_THINK):
        assert taught(row, chat_template, "grpo") == "[user]Q</s>[assistant]<think>\nFirst,"


FRENCH = {"role": "system", "content": "In French."}


@pytest.mark.parametrize(
    ("prompt", "repeated"),
    [
        ([FRENCH, ASKED], [ASKED]),
        ([FRENCH, ASKED], [FRENCH, ASKED]),
        ([FRENCH], [ASKED]),
        ("Q", [FRENCH, ASKED]),
    ],
)
def test_a_pair_that_repeats_a_part_of_the_prompt_keeps_the_rest(prompt, repeated, taught):
    row = {
        "prompt": prompt,
        "chosen": [*repeated, assistant("Oui")],
        "rejected": [*repeated, assistant("Yes")],
    }
    assert taught(row, algorithm="dpo") == [
        f"[system]In French.</s>[user]Q</s>[assistant]«{word}</s>»" for word in ("Oui", "Yes")
    ]


def test_a_pair_beside_a_copy_of_the_chosen_conversation_has_one_prompt(taught):
    chosen, rejected = [ASKED, assistant("A")], [ASKED, assistant("B")]
    row = {"prompt": "Q", "messages": chosen, "chosen": chosen, "rejected": rejected}
    assert taught(row, algorithm="dpo") == [f"[user]Q</s>[assistant]«{word}</s>»" for word in "AB"]


@pytest.mark.parametrize(
    "turn",
    [
        *(assistant("12", **{key: "Three fours."}) for key in ("reasoning_content", "reasoning", "thinking")),
        assistant([{"type": "reasoning", "value": "Three fours."}, {"type": "text", "value": "12"}]),
        assistant("<think>\nThree fours.\n</think>\n\n12"),
    ],
)
def test_reasoning_is_learnt_before_the_answer_whoever_opens_the_block(turn, taught):
    start, rest = "[user]Q</s>[assistant]", "Three fours.\n</think>\n\n12</s>»"
    assert taught([ASKED, turn], OPENS_THINK) == [f"{start}<think>\n«{rest}"]
    assert taught([ASKED, turn], PLAIN) == [f"{start}«<think>\n{rest}"]
    assert taught([ASKED, turn], template("{{ m.content.split('</think>')[-1] }}")) == [
        f"{start}«<think>\n{rest}"
    ]


@pytest.mark.parametrize(
    "turn",
    [
        assistant("12", reasoning="Three fours."),
        assistant("<think>Three fours.</think>12"),
        assistant("Three fours.\n</think>\n\n12"),
    ],
)
def test_reasoning_reaches_a_template_under_the_key_that_it_reads(turn, taught):
    assert taught([ASKED, turn], PRINTS_THINKING) == ["[user]Q</s>[assistant]«(Three fours.)12</s>»"]


def test_a_turn_with_no_reasoning_closes_the_open_block_first(taught):
    start, call = "[user]Q</s>[assistant]", assistant("", tool_calls=[WEATHER])
    assert taught([ASKED, assistant("12")], OPENS_THINK) == [f"{start}<think>\n«\n</think>\n\n12</s>»"]
    assert taught([ASKED, call], OPENS_THINK) == [f"{start}<think>\n«\n</think>\n\n{CALLED}</s>»"]
    assert taught([ASKED, call], CLOSES_THINK) == [f"{start}<think></think>«{CALLED}</s>»"]


ANSWERED = [ASKED, assistant("A")]
WITH_A_CALL = [ASKED, assistant("", tool_calls=[WEATHER]), {"role": "tool", "content": "3"}]
NO_TOOL_ROLE = template("{{ m.content }}" + JSON_CALLS, condition="m.role != 'tool'")
NO_SYSTEM_ROLE = template(condition="m.role != 'system'")
ONLY_CALLS = template("{{ m.content if not m.tool_calls }}" + JSON_CALLS)


@pytest.mark.parametrize(
    ("row", "chat_template", "algorithm", "named"),
    [
        ([*WITH_A_CALL, assistant("A")], PLAIN, "sft", ["template", "'weather'", 2]),
        ([*WITH_A_CALL, assistant("A")], NO_TOOL_ROLE, "sft", ["template", "'tool'", 3]),
        (
            [ASKED, assistant("Wait.", tool_calls=[WEATHER])],
            ONLY_CALLS,
            "sft",
            ["template", "'assistant'", 2],
        ),
        ({"prompt": WITH_A_CALL, "answer": "A"}, PLAIN, "grpo", ["template", "'weather'", 2]),
        ({"prompt": [FRENCH, ASKED], "answer": "A"}, NO_SYSTEM_ROLE, "grpo", ["template", "'system'", 1]),
        ([ASKED, assistant("A", reasoning="R")], CLOSES_THINK, "sft", ["reasoning", "data.template_kwargs"]),
        (
            [ASKED, assistant("", tool_calls=[WEATHER | {"arguments": "{"}])],
            TOOLS,
            "sft",
            ["'weather'", "JSON"],
        ),
        ([ASKED, assistant("A", weight=0.5)], PLAIN, "sft", ["'weight'", 0.5]),
        ([ASKED, assistant("A", train_detail=[{"train": False}])], PLAIN, "sft", ["'train_detail'"]),
        ([ASKED | {"train": True}, assistant("A")], PLAIN, "sft", ["'user'", "'train'"]),
        (
            {"prompt": "Q", "chosen": assistant("A", weight=0), "rejected": "B"},
            PLAIN,
            "dpo",
            ["'chosen'", "skip"],
        ),
        ({"prompt": "R", "chosen": ANSWERED, "rejected": "B"}, PLAIN, "dpo", ["'chosen'", "'prompt'"]),
        ({"prompt": "Q", "completion": "A", "label": False}, PLAIN, "sft", ["'label'"]),
        ({"messages": ANSWERED, "chat_template_kwargs": {"think": False}}, PLAIN, "sft", ["'think'"]),
        ({"messages": PREFILLED, "answer": "red"}, PLAIN, "grpo", ["'messages'", '"prefix": true']),
        (
            {"prompt": [ASKED, assistant(r"So \boxed{7}.")], "answer": 7},
            PLAIN,
            "grpo",
            ["'prompt'", "answer"],
        ),
    ],
)
def test_a_row_that_would_teach_something_else_is_refused(row, chat_template, algorithm, named, taught):
    with refused("rows.jsonl, line 1") as caught:
        taught(row, chat_template, algorithm)
    assert caught.value.fix
    assert_names(f"{caught.value.cause}\n{caught.value.fix}", *named)


def test_a_turn_keeps_its_leading_space_if_the_template_moves_the_system_message(taught):
    """Mistral v0.3 puts the system message into the user's turn, but only while that turn is the last."""
    moving = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    row = [{"role": "system", "content": "S"}, ASKED, assistant("A")]
    assert taught(row, moving) == ["[INST] S Q[/INST]« A</s>»"]


def test_a_header_after_the_last_turn_is_not_learnt(taught):
    always = PLAIN.replace("add_generation_prompt", "true")
    assert taught(ANSWERED, always) == ["[user]Q</s>[assistant]«A</s>»"]


def test_a_row_with_every_turn_skipped_is_dropped(taught):
    with refused("data.train", 1, "skip"):
        taught([ASKED, assistant("A", weight=0)])


def test_check_shows_every_token_that_is_trained_on(tmp_path, capsys, monkeypatch):
    messages = [ASKED, assistant("It is 4."), ASKED, assistant("No.", weight=0), ASKED, assistant("It is 5.")]
    model = make_model(tmp_path / "model", template=PLAIN, stops=0)
    tables = {"algorithm": {"type": "sft"}, "rollout": NO_ROLLOUT, "reward": None}
    recipe = write_recipe(tmp_path, model, rows=[{"messages": messages}], **tables)
    plan = local.plan_of(recipe)
    shown = msgspec.to_builtins(plan)
    assert shown["replies"] == ["It is 4.</s>", "It is 5.</s>"]
    assert [(span["text"], span["trained"]) for (sequence,) in [shown["sequences"]] for span in sequence] == [
        ("[user]Q</s>[assistant]", False),
        ("It is 4.</s>", True),
        ("[user]Q</s>[assistant]No.</s>[user]Q</s>[assistant]", False),
        ("It is 5.</s>", True),
    ]
    monkeypatch.setattr(submission, "check", lambda *_: plan)
    submit.check(str(recipe))
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert [text for name, text in lines if name == "learns"] == shown["replies"]
