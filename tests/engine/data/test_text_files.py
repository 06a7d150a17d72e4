"""JSON, CSV and TSV give the same rows however they were saved, or a message."""

import csv
import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.refusals import assert_names
from tests.support.rows import READ, ROWS, assert_refused, checked, csv_text, jsonl_text, write

RESPELLED = [{" QUESTION ": row["question"], "Ground Truth": row["answer"]} for row in ROWS]
CSV = csv_text(ROWS)
FORMS = {
    "lines.jsonl": jsonl_text(ROWS),
    "lines.json": jsonl_text(ROWS),
    "blank.ndjson": "\n" + jsonl_text(ROWS).replace("}\n", "}\n  \n"),
    "respelled.jsonl": jsonl_text(RESPELLED),
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "indented.JSON": "\n" + json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS),
    "plain.csv": CSV,
    "plain.tsv": csv_text(ROWS, "\t"),
    "tabs.csv": csv_text(ROWS, "\t"),
    "semicolons.csv": csv_text(ROWS, ";"),
    "told.csv": "sep=;\n" + csv_text(ROWS, ";"),
    "quoted.csv": csv_text(ROWS, ";", quoting=csv.QUOTE_ALL),
    "respelled.csv": csv_text(RESPELLED),
    "title.csv": "Sums, March\n\n" + CSV,
    "title-semicolons.csv": "Sums, easy, hard, all;\n;\n" + csv_text(ROWS, ";"),
    "title-like-a-column.csv": "Test\n" + CSV,
    "blank.csv": CSV.replace("007\n", "007\n\n,\n  \n") + ",\n,\n",
    "index.csv": csv_text([{"": index} | row for index, row in enumerate(ROWS)]),
    "trailing.csv": csv_text([row | {"": ""} for row in ROWS]),
    "padded.csv": CSV.replace(',"1', ', "1').replace(",2.50", " , 2.50 ").replace(",answer", ", answer"),
    "padded-label.csv": CSV.replace(",007", ", 007 "),
    "joined.csv": csv_text(ROWS[:1]) + csv_text(ROWS[1:]),
}
SAVED = {
    "utf-8": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
}
SAVED_BY_SPREADSHEETS = {
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows_however_it_was_saved(name, tmp_path):
    encodings = SAVED | SAVED_BY_SPREADSHEETS if name.endswith("sv") else SAVED
    for saved, encode in encodings.items():
        assert checked(write(tmp_path / name, data := encode(FORMS[name]))).read == READ, saved
        assert checked(write(tmp_path / f"{name}.gz", gzip.compress(data))).read == READ, saved


def test_what_was_guessed_gets_a_note_and_a_clean_file_none(tmp_path):
    assert checked(write(tmp_path / "a.csv", CSV)).notes == []
    encoding, title = checked(path := write(tmp_path / "b.csv", f"Sums\n{CSV}".encode("cp1252"))).notes
    assert_names(encoding, path, "Windows-1252")
    assert_names(title, path, "header", "line 2")
    (padding,) = checked(path := write(tmp_path / "c.csv", FORMS["padded.csv"])).notes
    assert_names(padding, path, "space")


def test_named_columns_are_found_in_any_spelling_and_the_others_keep_theirs(tmp_path):
    path = write(tmp_path / "a.csv", "Aufgaben\nDie Frage,Lösung,Level,Data Source\nq,1,03,sums\n")
    (prompt,) = checked(path, prompt_key="die_frage", answer_key="LÖSUNG").prompts
    assert prompt.truth == ("sums", "1", {"Level": "03"})


@pytest.mark.parametrize(
    ("content", "place", "named"),
    [
        ("question,answer\nq,1\nq,1,234\n", "a.csv, line 3", ["header", 2, 3]),
        ("question,answer,\nq,1,234\n", "a.csv, line 2", ["header", 2, 3]),
        ("question,answer,hint\nq,1,\nq,1,234,\n", "a.csv, line 3", [4, "line 2", 3]),
        ('question,answer\n"a\nb",1\ntorn\n', "a.csv, line 4", ["header", 2, 1]),
        ('question,answer\nq,1\n"open,2\nq,3\n', "a.csv, line 3", ["quote"]),
        ('question\tanswer\n"Hi" she said\t1\n', "a.tsv, line 2", ["quote"]),
        ("question,answer,answer\nq,1,2\n", "a.csv, line 1", [2, "'answer'"]),
        ("question,Answer,ANSWER\nq,1,2\n", "a.csv, line 2", ["'Answer'", "'ANSWER'"]),
        ("text,kind\nWhy?,question\nNo.,claim\n", "a.csv, line 2", ["header"]),
        ('text,kind\n"Why\nso?",claim\nNo.,question\n', "a.csv, line 4", ["header"]),
        ("prompt,is,has\nWhy?,question,answer\nSo.,claim,proof\n", "a.csv, line 2", ["header"]),
        ("question,answer\nq,#NAME?\n", "a.csv, line 2", ["'answer'", "#NAME?"]),
        ("question,answer,n\nq,1,2\nTotal,1,\n", "a.csv, line 3", ["total"]),
        ("question,answer\nq,\n", "a.csv, line 2", ["'answer'", "''"]),
        ("question,answer\n", "a.csv", ["rows"]),
        ("question,answer\né,1\n".encode() + b"\xe9,2\n", "a.csv, line 3", ["0xE9"]),
        (b"question,answer\n\xe9,2\n" + "é,1\n".encode(), "a.csv, line 2", ["0xE9"]),
        ("question,answer\nπλήθη,1\n".encode("cp1253"), "a.csv, line 2", ["0xF0"]),
        ("question,answer\n六乘七是多少,1\n".encode("gbk"), "a.csv, line 2", ["0xC1"]),
        (CSV.encode("utf-16")[:-1], "a.csv", ["utf-16"]),
        (b"PK\x03\x04....", "a.csv", ["zip"]),
        (gzip.compress(CSV.encode())[:-9], "a.csv.gz", ["gzip"]),
        (json.dumps([*ROWS, 7], indent=0), "a.json, row 4 (line 14)", ["JSON", "object"]),
        (json.dumps(ROWS)[:-1], "a.json, row 3 (line 1)", ["JSON", "comma", "array"]),
        (json.dumps(ROWS)[:-4], "a.json, row 3 (line 1)", ["JSON", '"2.5']),
        (json.dumps(ROWS)[:-1] + ",]", "a.json, row 3 (line 1)", ["JSON", "comma"]),
        (f"{json.dumps(ROWS)}\n{json.dumps(ROWS)}", "a.json, line 2", ["JSON", "array"]),
        ("[" * 100_000, "a.json, row 1 (line 1)", ["JSON"]),
        (" [ ] ", "a.json", ["rows"]),
        ("```json\n", "a.jsonl, line 1", ["JSON", "```json"]),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else type(value).__name__,
)
def test_what_is_ambiguous_or_broken_is_refused_by_its_place(content, place, named, tmp_path):
    path = write(tmp_path / place.partition(",")[0], content)
    assert_names(assert_refused(path, place).cause, *named)


def test_a_file_with_no_usual_column_is_refused_with_the_columns_that_it_has(tmp_path):
    path = write(tmp_path / "a.csv", "frage;antwort\nq;1\n")
    assert_refused(path, "a.csv, line 2", "data.prompt_key", "frage, antwort")


@pytest.mark.parametrize(
    "table",
    [
        '{"question":{"0":"q"},"answer":{"0":"1"}}',
        '{"0":{"question":"q","answer":"1"}}',
        '{"columns":["question"],"index":[0],"data":[["q"]]}',
    ],
    ids=["columns", "index", "split"],
)
def test_a_table_that_pandas_wrote_as_one_object_is_refused(table, tmp_path):
    assert_refused(write(tmp_path / "a.json", table), "a.json, line 1", 'orient="records"')


@pytest.mark.parametrize("header", ["prompt,completion", " Prompt ,Completion "])
def test_a_prompt_and_a_completion_keep_the_spaces_around_them(header, tmp_path):
    result = checked(write(tmp_path / "a.csv", f"{header}\n  x = ,    return x\n"), algorithm="sft")
    assert (result.read[0][0], result.completions) == ("<s>[user]  x = [assistant]", ["    return x</s>"])


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_far_longer_than_its_window_loses_no_row(indent, tmp_path):
    rows = [{"question": "q", "answer": f"{n}]}}," * (40_000 if n == 77 else n % 90 + 1)} for n in range(900)]
    result = checked(write(tmp_path / "a.json", json.dumps(rows, indent=indent))).read
    assert [answer for _, answer in result] == [row["answer"] for row in rows]


_CELL = st.text("ab07,;\t|\"'\n é\u2028\\").filter(str.strip)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(_CELL, _CELL.map("x{}y".format)), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_whatever_pythons_csv_writes_is_read_back(tmp_path_factory, pairs, separator):
    text = csv_text([{"question": asked, "answer": answer} for asked, answer in pairs], separator)
    result = checked(write(tmp_path_factory.getbasetemp() / "any.csv", text)).prompts
    assert [(prompt.messages[0]["content"], prompt.truth.ground_truth) for prompt in result] == pairs
