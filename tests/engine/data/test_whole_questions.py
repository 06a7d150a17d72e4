"""The model is given all of a row's question: its options and its passage. A row with media is refused."""

import pytest

from tests.support.refusals import assert_names
from tests.support.rows import assert_refused, checked, csv_text, jsonl_text, parquet_bytes, write

CITIES = ["Rome", "Paris", "Oslo"]
LISTED = "Capital?\n\nA. Rome\nB. Paris\nC. Oslo"


@pytest.fixture
def file(tmp_path):
    usual = {"question": "Capital?", "answer": "B"}
    return lambda *rows: write(tmp_path / "a.jsonl", jsonl_text([usual | row for row in rows]))


def prompt(text):
    return f"<s>[user]{text}[assistant]"


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"image": "cat.png"}, "'image'"),
        ({"Images": [{"bytes": None, "path": "cat.png"}]}, "'Images'"),
        ({"image_1": "cat.png"}, "'image_1'"),
        ({"videos": ["cat.mp4"]}, "'videos'"),
        ({"audio": {"array": [0.0]}}, "'audio'"),
        ({"question": "What is in <image>?"}, "<image>"),
        ({"question": "See <image 1>."}, "<image 1>"),
        ({"question": "<video>What happens?"}, "<video>"),
        ({"options": ["<image 1>", "<image 2>"]}, "<image 1>"),
        ({"question": user({"type": "image"}, {"type": "text", "text": "What?"})}, "image"),
        ({"question": user({"type": "image_url", "image_url": {"url": "cat.png"}})}, "image"),
        ({"question": user({"type": "input_audio", "input_audio": {"data": "AA=="}})}, "audio"),
        ({"question": [{"role": "user", "content": "What?", "images": ["cat.png"]}]}, "image"),
    ],
)
def test_a_row_with_media_is_refused_by_its_line(row, named, file):
    assert_refused(file({}, row), "a.jsonl, line 2", named, "text")


def test_an_image_is_refused_in_parquet_and_for_sft(tmp_path):
    path = write(
        tmp_path / "a.parquet", parquet_bytes([{"prompt": "Q", "response": "A", "image": b"\x89PNG"}])
    )
    assert_refused(path, "a.parquet, row 1", "'image'", "text", algorithm="sft")


@pytest.mark.parametrize("blank", [None, "", [], "[]", [None], {"bytes": None, "path": None}, float("nan")])
def test_an_empty_media_or_options_column_is_ignored(blank, file):
    assert checked(file({"images": blank, "choices": blank})).read == [(prompt("Capital?"), "B")]


@pytest.mark.parametrize("text", ["What is the <video> tag?", "Explain `<image>`.", "Fix <image>a</image>"])
def test_markup_is_no_media_marker(text, file):
    assert checked(file({"question": text})).read == [(prompt(text), "B")]


def test_text_parts_are_the_text_of_a_message(file):
    parts = user({"type": "text", "text": "Capi"}, {"type": "text", "text": "tal?"})
    assert checked(file({"question": parts})).read == [(prompt("Capital?"), "B")]


@pytest.mark.parametrize(
    "row",
    [
        {"choices": CITIES},
        {"Options": CITIES, "answer": "(b)"},
        {"choices": CITIES, "answer": "Paris"},
        {"choices": CITIES, "answer": "B. Paris"},
        {"choices": {"text": CITIES, "label": ["A", "B", "C"]}},
        {"choices": {"text": CITIES, "label": ["1", "2", "3"]}, "answer": "2"},
        {"choices": [{"label": label, "text": text} for label, text in zip("ABC", CITIES, strict=True)]},
        {"options": {"B": "Paris", "A": "Rome", "C": "Oslo", "D": None}},
        {"options": ["A)Rome", "B)Paris", "C)Oslo"]},
        {"A": "Rome", "B": "Paris", "C": "Oslo", "D": ""},
        {"a": "Rome", "b": "Paris", "c": "Oslo", "answer": "Paris"},
        {"option_a": "Rome", "option_b": "Paris", "option_c": "Oslo"},
        {"option1": "Rome", "option2": "Paris", "option3": "Oslo"},
    ],
)
def test_options_are_in_the_prompt_and_the_answer_is_their_letter(row, file, tmp_path):
    table = write(tmp_path / "a.csv", csv_text([{"question": "Capital?", "answer": "B"} | row]))
    assert checked(file(row)).read == checked(table).read == [(prompt(LISTED), "B")]


@pytest.mark.parametrize("answers", [(1, 0), ("1", "0"), ("1.0", "0.0")])
def test_an_index_becomes_its_options_letter(answers, file):
    result = checked(file(*({"choices": CITIES, "answer": answer} for answer in answers)))
    assert result.read == [(prompt(LISTED), "B"), (prompt(LISTED), "A")]


def test_arcs_answer_column_is_found(tmp_path):
    row = {"question": "Capital?", "choices": {"text": CITIES, "label": [*"ABC"]}, "answerKey": "B"}
    assert checked(write(tmp_path / "a.parquet", parquet_bytes([row]))).read == [(prompt(LISTED), "B")]


@pytest.mark.parametrize(
    ("options", "answer", "letters"), [(CITIES, 0, "CA"), (CITIES, 3, "BC"), (["7", "8", "9"], 8, "AB")]
)
def test_the_whole_file_tells_whether_a_number_is_an_index_or_a_text(options, answer, letters, file):
    result = checked(file({"choices": ["2", "5", "6"], "answer": 2}, {"choices": options, "answer": answer}))
    assert ("".join(answer for _, answer in result.read), result.notes) == (letters, [])


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        (LISTED, "B"),
        ("Capital? (a) Rome (b) Paris (c) Oslo", "B"),
        ("Capital?\n1. Rome\n2. Paris\n3. Oslo", "2"),
        ("Capital?\n- Rome\n- Paris\n- Oslo", "Paris"),
    ],
)
def test_options_that_the_question_lists_are_not_repeated(question, answer, file):
    assert checked(file({"question": question, "choices": CITIES})).read == [(prompt(question), answer)]


def test_options_that_the_question_only_mentions_get_their_letters(file):
    result = checked(file({"question": "Rome or Paris?", "choices": CITIES[:2]}))
    assert result.read == [(prompt("Rome or Paris?\n\nA. Rome\nB. Paris"), "B")]


def test_options_in_one_text_are_added_as_they_are(file):
    result = checked(file({"options": "a ) Rome , b ) Paris", "answer": "b"}))
    assert result.read == [(prompt("Capital?\n\na ) Rome , b ) Paris"), "b")]


def test_sft_learns_the_letter_and_not_the_index(file):
    result = checked(file({"choices": CITIES, "answer": 0}), algorithm="sft")
    assert (result.read[0][0], result.completions) == (prompt(LISTED), ["A</s>"])


def test_a_reward_that_reads_no_answer_leaves_it_as_written(file):
    assert checked(file({"choices": CITIES, "answer": 1}), reward="length").read == [(prompt(LISTED), 1)]


def test_operands_named_a_and_b_are_no_options(file):
    assert checked(file({"a": 3, "b": 4, "c": 0, "answer": 7})).read == [(prompt("Capital?"), 7)]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"choices": CITIES, "answer": "Bern"}, ["'Bern'", 3, "'choices'"]),
        ({"choices": CITIES, "answer": "D"}, ["'D'", 3, "'choices'"]),
        ({"choices": CITIES, "answer": 3}, ["'3'", "'choices'"]),
        ({"options": {"temperature": 0.7}}, ["'options'", "list"]),
        ({"choices": list(range(27))}, ["'choices'", 27, 26]),
        ({"context": {"title": ["France"]}}, ["'context'", "data.prompt_key"]),
    ],
)
def test_a_question_that_cannot_be_asked_or_graded_is_refused(row, named, file):
    assert_refused(file({"choices": CITIES, "answer": 0}, row), "a.jsonl, line 2", *named)


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"context": "In France."}, "In France.\n\nCapital?"),
        ({"Passage": ["One.", "Two."]}, "One.\n\nTwo.\n\nCapital?"),
        ({"input": "France"}, "Capital?\nFrance"),
        ({"article": "In France.", "options": CITIES}, f"In France.\n\n{LISTED}"),
        ({"question": "In France.  Capital?", "context": "In France."}, "In France.  Capital?"),
        ({"context": None, "input": ""}, "Capital?"),
    ],
)
def test_a_passage_or_an_input_is_in_the_prompt(row, asked, file):
    result = checked(file(row))
    assert (result.read, result.notes) == ([(prompt(asked), "B")], [])


@pytest.mark.parametrize("column", ["System", "system_prompt"])
def test_a_system_column_is_the_system_message_of_any_row(column, file):
    assert checked(file({column: "Be brief."})).read[0][0] == "<s>[system]Be brief.[user]Capital?[assistant]"


def test_a_prompt_that_is_named_or_is_a_chat_gets_no_context_and_a_note_says_so(file):
    named = checked(file({}, {"context": "In France."}), prompt_key="question")
    chat = checked(file({"question": [{"role": "user", "content": "Capital?"}], "context": "In France."}))
    for result in (named, chat):
        assert result.read[-1][0] == prompt("Capital?")
        assert_names(result.notes[0], "'context'", "'question'")
