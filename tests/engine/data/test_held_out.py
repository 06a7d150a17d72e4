"""Every evaluation file is scored, and no evaluation row is trained on."""

import json
from collections import Counter

import pytest

from rlctl.engine.data.builtin import BUILTIN
from rlctl.engine.data.prompts import Prompts
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.algorithms import NO_ROLLOUT
from tests.support.recipes import write_recipe, write_rows
from tests.support.refusals import refused

LENGTH = [{"type": "length"}]
GAME = """
class Game:
    def reset(self, ground_truth, extra_info, seed): return f"Level {extra_info['level']}."
    def step(self, action): return "", True
    def reward(self): return 1.0
"""
SFT = {"algorithm": {"type": "sft"}, "rollout": NO_ROLLOUT, "reward": None}


def rows_of(name, count):
    return [{"question": f"{name} {number}", "answer": "1"} for number in range(count)]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def stage(folder, model, train, *evaluation_files, **tables):
    names = [write_rows(folder / f"e{index}.jsonl", rows).name for index, rows in enumerate(evaluation_files)]
    tables = {"reward": LENGTH, "data": {"eval": names}} | tables
    return local.stage(write_recipe(folder, model, rows=train, **tables))


def questions(run, split):
    return [prompt.messages[-1]["content"] for prompt in Prompts(run.prompts(split))]


@pytest.mark.parametrize(("sizes", "scored"), [((20, 20), (5, 5)), ((80, 20), (8, 2)), ((200, 2), (9, 1))])
def test_max_prompts_scores_every_file_in_proportion(sizes, scored, model, tmp_path):
    files = rows_of("a", sizes[0]), rows_of("b", sizes[1])
    run = stage(tmp_path, model, rows_of("t", 3), *files, eval={"max_prompts": 10})
    assert Counter(question[0] for question in questions(run, "eval")) == {"a": scored[0], "b": scored[1]}
    assert Plan.read(run.plan).eval_rows == 10


def test_max_prompts_covers_a_sorted_file_with_the_same_rows_for_every_seed(model, tmp_path):
    rows = rows_of("easy", 50) + rows_of("hard", 50)
    first, second = (
        questions(stage(tmp_path, model, rows_of("t", 3), rows, eval={"max_prompts": 20}, seed=seed), "eval")
        for seed in (1, 2)
    )
    assert Counter(question[:4] for question in first) == {"easy": 10, "hard": 10}
    assert first == second


def test_max_prompts_covers_a_file_whose_kinds_alternate(model, tmp_path):
    rows = [row for pair in zip(rows_of("a", 20), rows_of("b", 20), strict=True) for row in pair]
    run = stage(tmp_path, model, rows_of("t", 3), rows, eval={"max_prompts": 20})
    assert {question[0] for question in questions(run, "eval")} == {"a", "b"}


def test_max_prompts_below_the_number_of_evaluation_sets_is_refused(model, tmp_path):
    with refused("eval.max_prompts", 1, 2, "data.eval"):
        stage(tmp_path, model, rows_of("t", 3), rows_of("a", 2), rows_of("b", 2), eval={"max_prompts": 1})


def test_an_evaluation_file_whose_rows_are_all_dropped_is_refused(model, tmp_path):
    with refused("data.eval", tmp_path / "e1.jsonl"):
        stage(
            tmp_path,
            model,
            rows_of("t", 3),
            rows_of("a", 2),
            rows_of("b" * 3000, 2),
            data={"eval": "e?.jsonl"},
        )


def test_evaluation_rows_are_left_out_of_training_and_counted(model, tmp_path):
    asked = ["What is 2+3?", "Sort 1 23", "Café?", " What is\r\n2 + 3 ?", "Sort 12 3", "Cafe\u0301?"]
    train = [{"question": question, "answer": "1"} for question in asked]
    run = stage(tmp_path, model, train, [chat(question) for question in asked[:3]], eval={"max_prompts": 1})
    assert questions(run, "train") == ["Sort 12 3"]
    plan = Plan.read(run.plan)
    (dropped,) = plan.dropped
    assert (plan.rows, dropped.split, dropped.count) == (1, "train", 5)
    assert "data.eval" in dropped.reason and dropped.places[0].endswith("rows.jsonl, line 1")


def test_system_messages_tell_prompts_apart_only_if_both_rows_have_one(model, tmp_path):
    train = [chat("a", system="Be brief."), chat("b"), chat("c", system="In French."), chat("d", system="S")]
    held = [chat("a"), chat("b", system="Be brief."), chat("c", system="In German."), chat("d", system="S")]
    run = stage(tmp_path, model, train, held, data={"eval": "e0.jsonl", "system": "The default."})
    assert questions(run, "train") == ["c"]


def test_a_conversation_that_teaches_an_evaluation_prompt_in_an_earlier_turn_is_left_out(model, tmp_path):
    train = [chat("Q", "A", "More?", "B"), chat("Hi", "Hello", "R", "C")]
    run = stage(tmp_path, model, train, [chat("Q", "A"), chat("Hi", "Hello", "S", "D")], **SFT)
    assert questions(run, "train") == ["R"]


def test_evaluation_rows_are_left_out_of_the_sft_warm_up(model, tmp_path):
    write_rows(tmp_path / "warm_up.jsonl", [chat("a 0", "1"), chat("other", "2")])
    tables = {"priming": {"data": "warm_up.jsonl", "steps": 1}, "train_": {"steps": 2}}
    run = stage(tmp_path, model, rows_of("t", 3), rows_of("a", 2), **tables)
    assert questions(run, "priming") == ["other"]
    assert [(entry.split, entry.count) for entry in Plan.read(run.plan).dropped] == [("priming.data", 1)]


def test_rows_of_an_environment_differ_by_their_other_columns(model, tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    train, held = (
        [{"prompt": "Play.", "level": level} for level in levels] for levels in ((1, 2, 3), (3, 4))
    )
    tool = [{"type": "environment", "path": "game.py", "class_name": "Game"}]
    run = stage(tmp_path, model, train, held, tool=tool, data={"eval": "e0.jsonl", "max_prompt_tokens": 99})
    assert [prompt.truth.extra_info["level"] for prompt in Prompts(run.prompts("train"))] == [1, 2]


def test_training_on_nothing_but_evaluation_rows_is_refused(model, tmp_path):
    with refused("data.train", 3, "data.eval", "eval.max_prompts"):
        stage(tmp_path, model, rows_of("a", 3), rows_of("a", 3))


def test_one_file_for_both_is_divided_by_max_prompts(model, tmp_path):
    rows = rows_of("a", 10)
    tables = {"data": {"train": "e0.jsonl", "eval": "e0.jsonl"}, "eval": {"max_prompts": 3}}
    run = stage(tmp_path, model, rows, rows, **tables)
    assert len(questions(run, "eval")) == 3
    assert sorted(questions(run, "eval") + questions(run, "train")) == [row["question"] for row in rows]


@pytest.mark.parametrize("name", ["builtin:reading-eval", "builtin:products-eval"])
def test_no_other_built_in_set_has_a_built_in_evaluation_question(name):
    others = json.dumps([make() for other, make in BUILTIN.items() if other != name])
    assert [row for row in BUILTIN[name]() if row["question"] in others] == []
