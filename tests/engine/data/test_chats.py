"""Conversations as messages, as ShareGPT and Alpaca have them, and written out in a cell."""

import json

import pytest

from tests.support.recipes import write_rows
from tests.support.rows import assert_refused, checked, csv_text, jsonl_text, parquet_bytes, write

SAID = [("system", "Be brief."), ("user", "Hi"), ("assistant", "It's me"), ("user", "Add:\n2 3")]
MESSAGES = [{"role": role, "content": content} for role, content in SAID]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[role], "value": content} for role, content in SAID]
PROMPT = "<s>[system]Be brief.[user]Hi[assistant]It's me[user]Add:\n2 3[assistant]"
ALPACA = {"system": "Be brief.", "history": [["Hi", "It's me"]], "instruction": "Add:", "input": "2 3"}
FORMS = {
    "messages": {"messages": MESSAGES, "answer": "5"},
    "capitals": {"messages": [turn | {"role": turn["role"].title()} for turn in MESSAGES], "answer": "5"},
    "sharegpt": {"conversations": SHAREGPT, "answer": "5"},
    "sharegpt with a system column": {"conversations": SHAREGPT[1:], "system": "Be brief.", "answer": "5"},
    "alpaca": ALPACA | {"output": "5"},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_chat_gives_the_same_prompt(form, tmp_path):
    row = FORMS[form]
    as_json = {name: json.dumps(value) if isinstance(value, list) else value for name, value in row.items()}
    files = {
        "a.jsonl": jsonl_text([row]),
        "a.parquet": parquet_bytes([row]),
        "strings.jsonl": jsonl_text([as_json]),
        "json.csv": csv_text([as_json]),
        "pandas.csv": csv_text([row]),  # Python's repr
    }
    for name, content in files.items():
        assert checked(write(tmp_path / name, content)).read == [(PROMPT, "5")], name


def test_sft_learns_the_last_turn_of_sharegpt_and_alpacas_output(tmp_path):
    ended = {"conversations": [*SHAREGPT, {"from": "gpt", "value": "5"}]}
    for row in (ended, FORMS["alpaca"]):
        result = checked(write(tmp_path / "a.jsonl", jsonl_text([row])), algorithm="sft")
        assert (result.read[0][0], result.completions[-1]) == (PROMPT, "5</s>")


def test_an_alpaca_row_with_no_input_is_its_instruction(tmp_path):
    path = write(tmp_path / "a.csv", "Instruction,Input,Output\nName a prime.,,7\n")
    assert checked(path).read == [("<s>[user]Name a prime.[assistant]", "7")]


def test_a_pair_of_whole_conversations_in_cells_needs_no_prompt(tmp_path):
    pair = {
        name: json.dumps([*MESSAGES, {"role": "assistant", "content": name}])
        for name in ("chosen", "rejected")
    }
    result = checked(write(tmp_path / "a.csv", csv_text([pair])), algorithm="dpo")
    assert (result.read[0][0], result.completions) == (PROMPT, ["chosen</s>", "rejected</s>"])


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2, 3]",
        "[]",
        '{"a": 1} is this JSON?',
        '[{"role": "admin", "content": "x"}]',
        '{"role": "user", "content": "x"}',
        '{"role": "user", "content": "x"} lacks what?',
        '[{"from": "Paris", "value": 3}]',
        '{"log": [{"role": "user", "content": "x"}]}',
        'Fix this: [{"role": "user", "content": "x"}',
    ],
)
def test_a_prompt_that_only_looks_like_json_stays_text(text, tmp_path):
    path = write(tmp_path / "a.csv", csv_text([{"prompt": text, "answer": "[1, 2]"}]))
    assert checked(path).read == [(f"<s>[user]{text}[assistant]", "[1, 2]")]


@pytest.mark.parametrize(
    "row",
    [
        {"reward_model": '{"ground_truth": "007"}', "extra_info": '{"index": 3, "hard": true}'},
        {
            "Reward Model": "{'style': 'rule', 'ground_truth': '007'}",
            "Extra Info": "{'index': 3, 'hard': True}",
        },
    ],
)
def test_verls_nested_columns_are_read_from_cells(row, tmp_path):
    numpy = "[{'content': 'a} {b', 'role': 'system'} {'content': 'Hi', 'role': 'user'}\n {'content': '?', 'role': 'user'}]"  # noqa: E501
    result = checked(write(tmp_path / "a.csv", csv_text([{"data_source": "sums", "prompt": numpy} | row])))
    assert result.read[0][0] == "<s>[system]a} {b[user]Hi[user]?[assistant]"
    assert result.prompts[0].truth == ("sums", "007", {"index": 3, "hard": True})


def test_verls_nested_columns_are_read_when_flattened(tmp_path):
    path = write(tmp_path / "a.csv", "prompt,reward_model.ground_truth,extra_info.index\nq,007,3\n")
    assert checked(path).prompts[0].truth == (None, "007", {"index": "3"})


def test_a_list_of_tests_that_numpy_printed_is_not_joined_into_one(tmp_path):
    row = {"prompt": "q", "test_list": "['assert f(1) == 1' \"assert f('a') == 'a'\"]"}
    (prompt,) = checked(write(tmp_path / "a.csv", csv_text([row])), reward="code").prompts
    assert prompt.truth.ground_truth == ["assert f(1) == 1", "assert f('a') == 'a'"]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": json.dumps(MESSAGES)[:-9]}, ["'prompt'", "JSON"]),
        ({"prompt": [{"role": "user", "content": " "}]}, ["'prompt'", "empty"]),
        ({"conversations": [{"from": "narrator", "value": "x"}]}, ["'conversations'", "'narrator'"]),
        ({"conversations": [{"from": "function_call", "value": "x"}]}, ["'conversations'", '"name"']),
        ({"instruction": "q", "history": ["ab"]}, ["'history'"]),
        ({"instruction": "q", "input": ["a"]}, ["'input'"]),
        ({"prompt": "q", "reward_model": '{"ground_truth": "1'}, ["'reward_model.ground_truth'", "JSON"]),
        ({"prompt": "q", "extra_info": "{'a': print(1)}"}, ["'extra_info'", "JSON"]),
    ],
)
def test_a_broken_chat_is_refused_by_its_line(row, named, tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl_text([row | {"answer": "1"}]))
    assert_refused(path, "a.jsonl, line 1", *named)


def test_a_row_that_the_tokenizer_rejects_is_dropped_alone(tmp_path):
    rows = [{"prompt": "q", "answer": "1", "tools": [{"name": name}]} for name in ("a", "\ud83d", "c")]
    result = checked(write(tmp_path / "a.json", json.dumps(rows)))
    assert ([prompt.row for prompt in result.prompts], result.dropped[0].count) == ([1, 3], 1)


def test_the_code_reward_finds_the_task_of_an_mbpp_row(tmp_path):
    row = {"text": "Add one.", "code": "def f(x): return x + 1", "test_list": ["assert f(1) == 2"]}
    [(prompt, _)] = checked(write_rows(tmp_path / "mbpp.jsonl", [row]), reward="code").read
    assert prompt == "<s>[user]Add one.[assistant]"
