"""An agent is given each row as its file has it."""

import datetime
import decimal

import pytest

from rlctl.config.recipe import Recipe
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.jobs.inputs import open_splits, prepare
from rlctl.run.folder import RunFolder
from tests.support.refusals import refused
from tests.support.rows import jsonl_text, parquet_bytes, write, write_workbook


def agent_recipe(model, train, reward="agent", **tables):
    data = {"train": str(train)} | tables.pop("data", {})
    agent = {"command": ["python", "agent.py"]}
    table = {"model": {"path": str(model)}, "data": data, "agent": agent, "reward": [{"type": reward}]}
    return Recipe.model_validate(table | tables)


@pytest.fixture
def stored(model, tmp_path):
    def store(train, **settings):
        """Return the inputs, the notes, and the stored training and evaluation prompts."""
        recipe, run, notes = agent_recipe(model, train, **settings), RunFolder(tmp_path), []
        inputs = prepare(recipe, run, open_splits(recipe), [], None, notes)
        return inputs, notes, list(Prompts(run.prompts("train"))), list(Prompts(run.prompts("eval")))

    return store


def test_every_parquet_column_reaches_the_agent_as_a_json_value(stored, tmp_path):
    row = {
        "day": datetime.date(2024, 2, 29),
        "task": {"at": datetime.datetime(2024, 1, 2, 3, 4), "scores": [1.5, float("nan")], "hint": None},
        "wait": datetime.timedelta(seconds=90),
        "price": decimal.Decimal("12.50"),
        "limit": float("inf"),
        "image": b"\xff\x00",
    }
    expected = {
        "day": "2024-02-29",
        "task": {"at": "2024-01-02T03:04:00", "scores": [1.5, None], "hint": None},
        "wait": "PT90S",
        "price": "12.50",
        "limit": None,
        "image": "/wA=",
    }
    path = write(tmp_path / "rows.parquet", parquet_bytes([row]))
    inputs, _, (prompt,), _ = stored(path)
    assert (prompt.fields, prompt.tokens, prompt.messages) == (expected, [], [])
    assert open_splits(agent_recipe("/none", path))["train"].first_row() == expected
    assert inputs.first_row.startswith('{"day": "2024-02-29", ')


def test_a_row_is_neither_changed_nor_dropped_for_its_length(stored, tmp_path):
    row = {"question": "Which? " * 50, "context": "A text.", "choices": ["x", "y"], "answer": "y", "id": 7}
    path = write(tmp_path / "rows.jsonl", jsonl_text([row]))
    inputs, _, (prompt,), _ = stored(path, reward="exact", data={"max_prompt_tokens": 8, "system": "Hi."})
    assert prompt.fields == row
    assert prompt.messages == [{"role": "user", "content": row["question"]}]
    assert prompt.truth == (None, "y", {"context": "A text.", "choices": ["x", "y"], "id": 7})
    assert inputs.longest_prompt_tokens == 8


def test_a_column_that_only_has_a_prompts_name_is_refused_only_if_the_recipe_names_it(stored, tmp_path):
    path = write(tmp_path / "rows.jsonl", jsonl_text([{"query": {"table": "users"}}]))
    _, _, (prompt,), _ = stored(path)
    assert (prompt.fields, prompt.messages) == ({"query": {"table": "users"}}, [])
    with refused("rows.jsonl, line 1", "query"):
        stored(path, data={"prompt_key": "query"})


def test_a_reward_that_needs_an_answer_still_refuses_rows_without_one(stored, tmp_path):
    with refused("rows.jsonl, line 1", "data.answer_key"):
        stored(write(tmp_path / "rows.jsonl", jsonl_text([{"city": "Rome"}])), reward="math")


def test_a_doubtful_spreadsheet_cell_is_noted_once_for_its_column(stored, tmp_path):
    path = write_workbook(tmp_path / "book.xlsx", tasks=[["city", "code"], ["Rome", "#N/A"], [3, "#REF!"]])
    _, notes, prompts, _ = stored(path)
    assert prompts[1].fields == {"city": "3", "code": "#REF!"}
    (note,) = [note for note in notes if "'code'" in note]
    assert "row 2" in note and "#N/A" in note


def test_a_row_is_held_out_by_all_of_its_columns_or_by_its_prompt_and_answer(stored, tmp_path):
    evaluated = [
        {"question": "Play.", "answer": None, "level": 1},
        {"question": "2+3", "answer": 5, "level": 2},
    ]
    rows = [
        {"level": 1, "answer": None, "question": "Play."},
        {"question": "Play.", "answer": None, "level": 3},
        {"question": "2 + 3", "answer": "5", "level": 4},
        {"question": "2+3", "answer": 6, "level": 5},
    ]
    data = {"eval": str(write(tmp_path / "eval.jsonl", jsonl_text(evaluated)))}
    path = write(tmp_path / "rows.jsonl", jsonl_text(rows))
    inputs, _, trained, held_out = stored(path, data=data, eval={"group_by": ["level"]})
    assert [prompt.fields["level"] for prompt in trained] == [3, 5]
    assert [entry.count for entry in inputs.dropped] == [2]
    assert [prompt.columns for prompt in held_out] == [{"level": "1"}, {"level": "2"}]


def test_max_prompts_splits_one_file_of_rows_without_prompts(stored, tmp_path):
    path = write(tmp_path / "rows.csv", "level,size\n" + "".join(f"{level},4\n" for level in range(8)))
    _, _, trained, held_out = stored(path, data={"eval": str(path)}, eval={"max_prompts": 3})
    assert len(held_out) == 3
    assert sorted(prompt.fields["level"] for prompt in trained + held_out) == list("01234567")


def test_weights_and_teachers_keys_apply_to_rows_without_prompts(stored, tmp_path):
    files = [str(write(tmp_path / f"{name}.csv", f"data_source,level\n{name},1\n")) for name in "ab"]
    teachers = [{"path": "/none", "key": name} for name in "ab"]
    stored("", data={"train": files, "weights": [3, 1]}, algorithm={"type": "distill"}, teacher=teachers)
    drawn = Prompts(RunFolder(tmp_path).prompts("train")).draw(0, 4, seed=0)
    assert sorted(prompt.columns["data_source"] for prompt in drawn) == list("aaab")
