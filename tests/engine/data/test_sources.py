"""Folders and globs, the limits on size, and that every reader of rows takes every format."""

import gzip
import json
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from rlctl.config.load import recipe_file
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.jobs import grade
from rlctl.run import tasks
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.plays import selfplay_recipe
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names
from tests.support.rows import (
    READ,
    ROWS,
    assert_refused,
    cells_of,
    checked,
    csv_text,
    jsonl_text,
    parquet_bytes,
    write,
    write_workbook,
)

FORMATS = ["JSON", "Parquet", "CSV", "TSV", "xlsx"]


def test_a_folder_is_its_data_files_in_order_at_any_depth(tmp_path):
    folder = tmp_path / "rows [1]"
    write(folder / "a.csv.gz", gzip.compress(csv_text(ROWS[:1]).encode()))
    write(folder / "b" / "part.parquet", parquet_bytes(ROWS[1:2]))
    write_workbook(folder / "c.xlsx", s=cells_of(ROWS[2:]))
    for name in ("README.md", "dataset_info.json", "~$c.xlsx", ".cache/x.json", "__MACOSX/a.csv", "c.xls"):
        write(folder / name, "no rows")
    result = checked(folder)
    assert result.read == READ
    (note,) = result.notes
    assert note.startswith(str(folder))
    assert_names(note.removeprefix(str(folder)), 2, "c.xls, dataset_info.json")


def test_a_glob_reads_each_file_once(tmp_path):
    for name, row in zip(("a.jsonl", "b/a.jsonl", "b/c/a.jsonl"), ROWS, strict=True):
        write(tmp_path / name, jsonl_text([row]))
    assert checked(f"{tmp_path}/**").read == checked(f"{tmp_path}/**/*.jsonl").read == READ


def test_a_folder_with_held_out_rows_or_with_none_is_refused(tmp_path):
    assert_refused(tmp_path, "data.train", tmp_path, *FORMATS)
    for name in ("train/a.jsonl", "Test.jsonl"):
        write(tmp_path / name, jsonl_text(ROWS))
    assert_refused(tmp_path, "data.train", "split", "train/a.jsonl", "Test.jsonl")


def test_held_out_rows_beside_files_of_no_split_are_not_trained_on(tmp_path):
    for name in ("sums.jsonl", "sums_test.jsonl"):
        write(tmp_path / name, jsonl_text(ROWS))
    assert_refused(tmp_path, "data.train", "split", "sums.jsonl", "sums_test.jsonl")
    assert checked(tmp_path / "sums.jsonl", eval=str(tmp_path), split="eval").read == READ * 2


def test_a_folder_with_one_file_in_two_formats_is_refused(tmp_path):
    write(tmp_path / "a.jsonl", jsonl_text(ROWS))
    write(tmp_path / "a.csv.gz", gzip.compress(csv_text(ROWS).encode()))
    assert_refused(tmp_path, "data.train", "a.csv.gz", "a.jsonl")


@pytest.mark.parametrize("name", ["b.jsonl.zst", "b.xls", "b.arrow"])
def test_a_folder_with_rows_in_a_format_that_is_not_read_is_refused(name, tmp_path):
    write(tmp_path / "a.jsonl", jsonl_text(ROWS))
    write(tmp_path / name, "rows")
    assert_refused(tmp_path, "data.train", name, "format")


def test_a_folder_that_datasets_saved_as_arrow_has_no_data_files(tmp_path):
    for name in ("data-00000-of-00001.arrow", "dataset_info.json", "state.json"):
        write(tmp_path / name, "{\n}")
    assert_refused(tmp_path, "data.train", tmp_path, *FORMATS)


def test_parquets_times_that_python_cannot_hold_are_rounded_or_refused(tmp_path):
    def with_time(value, unit):
        times = pyarrow.array([value] * 3, pyarrow.timestamp(unit))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS).append_column("at", times), path)
        return path

    path = tmp_path / "a.parquet"
    assert str(checked(with_time(1_000_001_234, "ns")).prompts[0].truth.extra_info["at"]).endswith(
        "01.000001"
    )
    assert_refused(with_time(2**60, "us"), "a.parquet, rows 1 to 3", "date")


LONG = "x" * 2**24


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.csv", lambda: f"question,answer\n{LONG},1\n", "line 2"),
        ("a.csv", lambda: 'question,answer\n"' + f"{LONG[:4096]}\n" * 4096, "line 2"),
        ("a.json", lambda: json.dumps([ROWS[0], {"question": LONG}]), "row 2 (line 1)"),
        ("a.json", lambda: json.dumps([{"question": LONG * 3}]), "row 1 (line 1)"),
        ("a.parquet", lambda: parquet_bytes([ROWS[0], {"question": LONG}]), "row 2"),
    ],
)
def test_a_row_over_the_limit_is_refused(name, content, place, tmp_path):
    assert_refused(write(tmp_path / name, content()), f"{name}, {place}", "16 MiB")


def test_a_huge_prompt_within_the_limit_is_dropped(tmp_path):
    result = checked(write(tmp_path / "a.jsonl", jsonl_text([{"question": LONG[99:], "answer": "1"}, *ROWS])))
    assert result.read == READ
    assert_names(result.dropped[0].reason, "data.max_prompt_tokens", 2048)


def test_a_file_that_is_too_large_or_unpacks_to_too_much_is_refused(tmp_path):
    with (tmp_path / "sparse.jsonl").open("wb") as file:
        file.truncate(2**36 + 1)
    assert_refused(tmp_path / "sparse.jsonl", "sparse.jsonl", "64 GiB")
    (tmp_path / "sparse.jsonl").unlink()
    blank = b"\n" * 2**24
    assert_refused(write(tmp_path / "a.jsonl.gz", gzip.compress(blank) * 64), "a.jsonl.gz", 500)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", blank * 2)
    assert_refused(tmp_path / "a.xlsx", "a.xlsx", 500)


def test_held_out_and_warm_up_rows_come_in_any_format(model, tmp_path):
    write_workbook(tmp_path / "book.xlsx", held=cells_of(ROWS), other=cells_of(ROWS[:1]))
    write(tmp_path / "warm_up" / "a.tsv", "Instruction\tOutput\nHi\tHello\n")
    tables = {"data": {"eval": "book.xlsx#held"}, "priming": {"data": "warm_up", "steps": 1}}
    folder = local.stage(write_recipe(tmp_path, model, **tables, eval={"max_prompts": 2}, train={"steps": 2}))
    assert [prompt.truth.ground_truth for prompt in Prompts(folder.prompts("eval"))] == ["1,234", "007"]
    assert Prompts(folder.prompts("priming"))[0].messages == [{"role": "user", "content": "Hi"}]
    assert f"{tmp_path}/book.xlsx#held" in Plan.read(folder.plan).data_sha256


def test_completions_to_grade_come_in_any_format(model, tmp_path):
    write(
        tmp_path / "completions" / "a.csv", "Marks\nResponse;Answer\n007;007\n7;007\n;007\n".encode("utf-16")
    )
    write_workbook(tmp_path / "completions" / "b.xlsx", s=[["response", "label"], [42, 42]])
    recipe = recipe_file.load(str(write_recipe(tmp_path, model, reward=[{"type": "exact"}])))
    scores = grade.run(recipe.model_dump(mode="json"), str(tmp_path / "completions"), debug=True)
    assert [score["reward"] for score in scores] == [1, 0, 0, 1]


@pytest.mark.landlock
def test_seed_tasks_come_in_any_format(model, tmp_path):
    row = {"Program": "def f(x):\n    return math.isqrt(x)", "imports": ["import math"], "type": ""}
    rows = [row | {"input": "4", "inputs": ""}, row | {"input": "", "inputs": '["4", "9"]'}]
    write(tmp_path / "in [1]" / "seeds.csv", csv_text(rows))
    folder = local.stage(selfplay_recipe(tmp_path / "in [1]", model, {"seed_tasks": "*.csv"}))
    result = tasks.unpack(folder.seed_tasks.read_bytes())
    assert {task.type: task.outputs for task in result} == {
        "deduction": ["2"],
        "abduction": ["2"],
        "induction": ["2", "3"],
    }


def test_a_hub_name_without_its_prefix_gets_a_hint(tmp_path):
    assert "hf:ORG/NAME" in assert_refused(tmp_path / "openai/gsm8k", "data.train").fix
