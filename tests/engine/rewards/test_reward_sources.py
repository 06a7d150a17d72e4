"""`reward.sources`, and the reward of each source."""

import pytest

from rlctl.config.load import recipe_file
from rlctl.engine.jobs import grade
from tests.support import local, plays
from tests.support.pure_rewards import pure
from tests.support.recipes import write_recipe, write_rows
from tests.support.refusals import refused

FULL_MARKS = pure("""
    def compute_score(completions, level, **kwargs):
        return [float(level[0] == 2)] * len(completions)
""")
ROWS = [
    {"data_source": "sums", "question": "3+4?", "answer": "7"},
    {"data_source": "poems", "question": "Rhyme.", "level": 2},
]
EXACT = {"type": "exact", "sources": ["sums"]}
PYTHON = {"type": "python", "path": "reward.py", "sources": "poems"}


def mixed_recipe(folder, model, rewards=(EXACT, PYTHON), **tables):
    return write_recipe(folder, model, FULL_MARKS, ROWS, reward=list(rewards), **tables)


def test_a_row_gets_the_rewards_of_its_data_source_its_item_or_its_set(model, tmp_path, monkeypatch):
    plays.script(monkeypatch, lambda request: "78"[request.key.sample % 2])
    (tmp_path / "more").mkdir()
    write_rows(tmp_path / "more/odes.jsonl", [{"question": "Praise.", "level": 1}])
    write_rows(tmp_path / "hard.jsonl", [{"question": "9-1?", "answer": "8"}])
    write_rows(tmp_path / "verse.jsonl", [{"question": "Sing.", "level": 1}])
    bonus = {"type": "regex", "pattern": ".", "weight": 0.25}
    rewards = [
        EXACT | {"sources": ["sums", "hard"]},
        bonus,
        PYTHON | {"sources": ["poems", "odes", "verse.jsonl"]},
    ]
    data = {"train": ["rows.jsonl", "more/odes.jsonl"], "eval": {"hard": "hard.jsonl", "song": "verse.jsonl"}}
    evaluation = {"samples_per_prompt": 2, "temperature": 1.0}
    result = local.run(mixed_recipe(tmp_path, model, rewards, data=data, eval=evaluation))
    parts = {sample.row: sorted(sample.rewards) for sample in result.samples(1)}
    assert parts == {1: ["exact", "regex"], 2: ["python", "regex"], 3: ["python", "regex"]}
    metrics = result.metrics[1]
    by_source = {name: value for name, value in metrics.items() if "/sources/" in name}
    assert by_source == {
        "reward/sources/sums": 0.75,
        "reward/sources/poems": 1.25,
        "reward/sources/more/odes": 0.25,
    }
    # The bonus, which every completion earns, decides for neither set.
    assert (metrics["eval/hard/pass@1"], metrics["eval/song/pass@1"]) == (0.5, 0)


def test_rejection_sampling_judges_each_row_by_its_own_reward(model, tmp_path, monkeypatch):
    plays.script(monkeypatch, lambda request: "78"[request.key.sample])
    algorithm = {"type": "rft", "rounds": 1, "keep_per_prompt": 2}
    result = local.run(mixed_recipe(tmp_path, model, algorithm=algorithm, rollout={"samples_per_prompt": 2}))
    selected = {
        (sample.row, sample.response) for sample in result.samples(1) if sample.selection == "selected"
    }
    assert selected == {(1, "7"), (2, "7"), (2, "8")}


@pytest.mark.parametrize(
    ("rewards", "place", "named"),
    [
        ([EXACT], "line 2", ["no reward covers", "'poems'"]),
        ([EXACT, PYTHON | {"sources": ["poem"]}], "reward.1.sources", ["'poem'", "Did you mean 'poems'"]),
        ([EXACT, PYTHON | {"kwargs": {"level": []}}], "reward.1", ["line 2", "IndexError"]),
    ],
)
def test_check_refuses_an_uncovered_row_an_unmatched_source_and_a_later_rows_failure(
    rewards, place, named, model, tmp_path
):
    recipe = mixed_recipe(tmp_path, model, rewards)
    (tmp_path / "reward.py").write_text("def compute_score(completions, level): return [level[0]] * 4")
    with refused(place, *named):
        local.stage(recipe)


def test_the_number_of_sources_with_a_metric_is_bounded(model, tmp_path, monkeypatch):
    plays.script(monkeypatch, lambda request: "7")
    rows = [{"data_source": f"s{n}", "question": f"{n}", "answer": "7"} for n in range(103)]
    tables = {"algorithm": {"type": "eval"}, "data": {"train": None, "eval": "rows.jsonl"}, "train": None}
    rollout = {"prompts_per_step": None, "samples_per_prompt": None}
    result = local.run(
        write_recipe(tmp_path, model, rows=rows, reward=[{"type": "exact"}], rollout=rollout, **tables)
    )
    names = {name.rpartition("/")[2] for name in result.metrics[0] if "/sources/" in name}
    assert names == {*(f"s{n}" for n in range(100)), "other"}


@pytest.mark.landlock
def test_grade_reads_an_answer_or_tests_as_each_rows_reward_needs(tmp_path):
    rows = [
        {"data_source": "sums", "answer": "7", "response": "7"},
        {"data_source": "programs", "tests": ["assert f() == 1"], "response": "def f(): return 1"},
        {"data_source": "poems", "response": "7"},
    ]
    path = mixed_recipe(tmp_path, "org/model", [EXACT, {"type": "code", "sources": ["programs"]}])
    recipe = recipe_file.load(str(path), for_grading=True).model_dump(mode="json")
    scores = grade.run(recipe, str(write_rows(tmp_path / "graded.jsonl", rows)), False)
    assert [score["rewards"] for score in scores] == [{"exact": 1}, {"code": 1, "code/passed": 1}, {}]


def test_grade_says_which_rewards_a_row_without_a_data_source_misses(tmp_path, capsys):
    path = mixed_recipe(tmp_path, "org/model", [EXACT, {"type": "regex", "pattern": "7"}])
    recipe = recipe_file.load(str(path), for_grading=True).model_dump(mode="json")
    rows = write_rows(tmp_path / "graded.jsonl", [{"answer": "7", "response": "7"}])
    assert [score["rewards"] for score in grade.run(recipe, str(rows), False)] == [{"regex": 1}]
    assert "`sources` are left out" in capsys.readouterr().err
