"""Columns beside a prompt do not change what a clear row says, and an ambiguous row is refused."""

import pytest

from rlctl.engine.data.held_out import HeldOut
from rlctl.rewards.types import Truth
from tests.support.rows import assert_refused, checked, jsonl_text, write

CITIES = ["Rome", "Paris", "Oslo"]


@pytest.fixture
def file(tmp_path):
    return lambda *rows: write(tmp_path / "a.jsonl", jsonl_text(rows))


def prompt(text):
    return f"<s>[user]{text}[assistant]"


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Q", "bad"), "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
        {"messages": chat("Q", "other"), "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
        {"messages": chat("Q", "bad"), "chosen": "good", "rejected": "bad"},
    ],
)
def test_a_finished_conversation_beside_a_pair_is_no_prefill(row, file):
    result = checked(file(row), algorithm="dpo")
    assert (result.read[0][0], result.completions) == (prompt("Q"), ["good</s>", "bad</s>"])


def test_a_last_turn_that_may_be_a_prefill_or_a_third_completion_is_refused(file):
    row = {"messages": chat("Q", "other"), "chosen": "good", "rejected": "bad"}
    assert_refused(file(row), "line 1", "'messages'", '"prefix": true', algorithm="dpo")


def test_a_pair_may_ask_the_question_with_more_words(file):
    asked = "Be brief. Why?"
    row = {"question": "Why?", "chosen": chat(asked, "good"), "rejected": chat(asked, "bad")}
    assert checked(file(row), algorithm="dpo").read[0][0] == prompt(asked)


@pytest.mark.parametrize("column", ["story", "article", "paragraph"])
def test_a_text_that_may_be_the_reference_answer_is_not_put_in_the_prompt(column, file):
    path = file({"prompt": "Write about a fox.", column: "A fox ran."})
    assert_refused(path, "line 1", repr(column), "data.prompt_key", reward="length")
    assert checked(path, reward="length", prompt_key="prompt").read[0][0] == prompt("Write about a fox.")


def test_a_question_that_offers_the_options_in_words_keeps_its_answer(file):
    asked = "Is ice cold? Answer yes or no."
    result = checked(file({"question": asked, "choices": ["yes", "no"], "answer": "yes"}))
    assert result.read == [(prompt(asked), "yes")]


@pytest.mark.parametrize(
    "asked", ["Capital?\nA. Oslo\nB. Rome\nC. Paris", "Capital?\nA. *Rome*\nB. *Paris*\nC. *Oslo*"]
)
def test_a_question_with_its_own_lettered_options_gets_no_second_list(asked, file):
    row = {"question": asked, "options": CITIES}
    assert checked(file(row | {"answer": "C"})).read == [(prompt(asked), "C")]


@pytest.mark.parametrize("answer", ["Rome", 0])
def test_an_answer_gets_the_letter_that_the_question_gives_its_option(answer, file):
    asked = "Capital?\nA. Oslo\nB. Rome\nC. Paris"
    assert checked(file({"question": asked, "options": CITIES, "answer": answer})).read == [
        (prompt(asked), "B")
    ]


def test_lettered_statements_are_not_taken_for_the_options(file):
    asked = "Which are true?\nA. Ice is cold\nB. Fire is cold"
    result = checked(file({"question": asked, "options": ["A", "B"], "answer": 0}))
    assert result.read[0][1] == "A"
    result = checked(file({"question": asked, "options": ["Both", "A only"], "answer": "B"}))
    assert result.read == [(prompt(f"{asked}\n\nA. Both\nB. A only"), "B")]


@pytest.mark.parametrize(("options", "answers"), [(CITIES, [1, 2]), (["2", "5", "6"], ["2"])])
def test_numbers_that_name_other_options_under_another_reading_are_refused(options, answers, file):
    path = file(*({"question": "Q", "choices": options, "answer": answer} for answer in answers))
    assert_refused(path, "a.jsonl, line 1", f"'{answers[0]}'", "index", 0, "letter")


def test_the_order_of_columns_does_not_hide_an_environments_evaluation_row():
    held_out, messages = HeldOut(has_environment=True), [{"role": "user", "content": "Play."}]
    held_out.add(messages, Truth("test", None, {"level": 1, "size": 2}))
    assert held_out.includes(messages, Truth("train", None, {"size": 2, "level": 1}), every_turn=False)
    assert not held_out.includes(messages, Truth("test", None, {"size": 1, "level": 2}), every_turn=False)


def test_a_system_column_is_not_repeated_before_a_prompt_that_has_its_text(file):
    asked = "### System: Be brief.\n### User: Why?"
    result = checked(file({"system": "Be brief.", "prompt": asked, "response": "So."}), algorithm="sft")
    assert (result.read[0][0], result.notes) == (prompt(asked), [])
