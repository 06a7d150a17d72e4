"""reasoning-gym's tasks as data, and its scorers as a reward."""

import asyncio
import json
import sys
from datetime import date
from fractions import Fraction

import pytest

from rlctl.config.recipe import Recipe
from rlctl.engine.data import columns
from rlctl.engine.data.readers import reader
from rlctl.engine.data.sources import gym, resolve
from rlctl.engine.rewards.gym import open_gym_sandbox
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.sandbox import gym_scorer
from rlctl.rewards.types import RewardInput, Truth
from tests.support.recipes import write_rows
from tests.support.refusals import refused
from tests.support.rows import assert_refused

SETTINGS = {
    "spiral_matrix": "&min_n=3&max_n=3",
    "ransom_note": "",  # it iterates over a set
    "rearc": "",  # its scorer compares tuples
    "graph_color": "",  # it has no answer, and integers as keys
    "list_functions": "",  # it uses the global `random`
    "time_intervals": "&min_date=2001-01-01&max_date=2001-12-31",
}


def entry_of(task):
    return f"reasoning-gym:{task}?size=4&seed=7{SETTINGS[task]}"


ENTRIES = list(map(entry_of, SETTINGS))


@pytest.fixture(scope="module")
def rows():
    sources = resolve.expand("data.train", ENTRIES)
    return {task: list(reader.read(source, ())) for task, source in zip(SETTINGS, sources, strict=True)}


@pytest.fixture(scope="module")
def scores(rows):
    """Returns each reward's value for a completion of a task's first row, or of the row `truth`."""
    variants = {"default": {}, "strict": {"all_or_nothing": True}, "lenient": {"substring_credit": True}}
    rewards = [{"type": "reasoning-gym", "name": name, **settings} for name, settings in variants.items()]
    table = {"model": {"path": "/none"}, "data": {"train": ENTRIES}, "reward": rewards}
    recipe = Recipe.model_validate(table | {"sandbox": {"timeout_seconds": 60, "concurrency": 1}})
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.setenv("GYM_SECRET", "hunter2")
        pool = runner.run(RewardPool(recipe).__aenter__())

        def scores(task, completion, truth=None):
            truth = truth or columns.truth_of(rows[task][0], "answer", (), needs_text=False, tests=False)
            return runner.run(
                pool.score(RewardInput(completion, Truth(*json.loads(json.dumps(truth)))))
            ).parts

        yield scores
        runner.run(pool.__aexit__())


@pytest.fixture(scope="module")
def score(scores):
    return lambda *arguments: scores(*arguments)["default"]


def test_training_rows_are_the_librarys_for_the_same_seed_and_settings(rows):
    import reasoning_gym  # here, since it takes seconds, and every test process collects this file

    dates = {"min_date": date(2001, 1, 1), "max_date": date(2001, 12, 31)}
    for task, settings in {"spiral_matrix": {"min_n": 3, "max_n": 3}, "time_intervals": dates}.items():
        entries = reasoning_gym.create_dataset(task, size=4, seed=7, **settings)
        expected = [(entry["question"], entry["answer"]) for entry in entries]
        assert [(row.get("question"), row.get("answer")) for row in rows[task]] == expected


def test_rows_depend_neither_on_the_global_generator_nor_on_the_hash_seed(rows, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    tasks = ["ransom_note", "list_functions"]
    for task, source in zip(tasks, resolve.expand("data.train", list(map(entry_of, tasks))), strict=True):
        assert list(reader.read(source, ())) == rows[task]


def test_values_that_json_lacks_reach_the_scorer_unchanged():
    entry = {"grid": ((1, 2), [3]), "colors": {1: {2}, (0, 1): None}, "share": Fraction(1, 3)}
    assert json.loads(json.dumps(gym_scorer.tagged(entry)), object_hook=gym_scorer.untagged) == entry


@pytest.mark.landlock
def test_a_right_answer_scores_1_also_in_a_row_that_was_saved_as_json(rows, score):
    for task in SETTINGS:
        row = rows[task][0]
        answer = row.get("answer") or json.dumps(row.get("metadata.possible_answer"))
        saved = Truth(None, row.get("answer"), {"metadata": row.get("metadata")})
        assert (task, score(task, answer), score(task, answer, saved)) == (task, 1, 1)


@pytest.mark.landlock
def test_the_answer_is_the_last_tag_or_box_after_the_thinking(rows, score):
    right = rows["spiral_matrix"][0].get("answer")
    expected = {
        f"<answer>0</answer> No: <answer>\n{right}\n</answer> Done.": 1,
        rf"So \boxed{{{right}}}.": 1,
        f"<think><answer>{right}</answer></think>I give up.": 0,
        "": 0,
    }
    assert {text: score("spiral_matrix", text) for text in expected} == expected


@pytest.mark.landlock
def test_a_tasks_own_partial_credit_counts_and_containing_the_answer_does_not(rows, scores):
    as_list = str(rows["spiral_matrix"][0].get("answer").split())
    assert scores("spiral_matrix", as_list) == {"default": 0.1, "strict": 0, "lenient": 0.1}
    twice = rows["list_functions"][0].get("answer") * 2
    assert scores("list_functions", twice) == {"default": 0, "strict": 0, "lenient": 0.5}


@pytest.mark.landlock
def test_an_evaluated_answer_reaches_no_file_no_secret_and_no_other_score(rows, score, tmp_path):
    """The scorer gives 0.1 to an expression whose value is the right list, which shows that it ran."""
    right = rows["spiral_matrix"][0].get("answer")
    written, secret = tmp_path / "written", tmp_path / "secret"
    secret.write_text("hunter2")

    def after(expression):
        return score("spiral_matrix", f"({expression}, {right.split()})[1]")

    assert after("open('scratch', 'w').write('x')") == after("print(1.0, flush=True)") == 0.1
    assert after(f"open({str(written)!r}, 'w').write('x')") == 0 and not written.exists()
    assert after(f"open({str(secret)!r}).read()") == after("__import__('os').environ['GYM_SECRET']") == 0
    assert after("open('scratch')") == after("entry['answer']") == after("__import__('os')._exit(0)") == 0
    scorers = "__import__('reasoning_gym').algorithmic.spiral_matrix"
    assert after(f"setattr({scorers}, 'len', lambda text: 0)") == 0.1
    assert (score("spiral_matrix", right), score("spiral_matrix", "1 2")) == (1, 0)


def test_no_training_row_has_the_seed_of_an_evaluation_row():
    highest = gym.parse("data.train", f"reasoning-gym:gcd?size=100000&seed={2**30 - 100_000}")
    assert highest.seed + highest.size <= gym.parse("data.eval", "reasoning-gym:gcd").seed


def test_a_row_from_elsewhere_is_refused(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "1 + 1?", "answer": "2"}])
    assert_refused(rows, "line 1", "reasoning-gym", "sources", reward="reasoning-gym")


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ("chain_sum?size=100001", "100,000"),
        (f"chain_sum?seed={2**30 - 99_999}", "seed"),
        ("chain_sum?min_terms", "KEY=VALUE"),
        ("chain_sum?min_term=2", "min_terms"),
    ],
)
def test_a_wrong_setting_is_refused(entry, named):
    with refused("data.train", named):
        resolve.expand("data.train", [f"reasoning-gym:{entry}"])


def test_without_the_extra_the_source_and_the_reward_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with refused("data.train", "pip install reasoning-gym"):
        resolve.expand("data.train", ENTRIES)
    with refused("reward", "pip install reasoning-gym"):
        open_gym_sandbox(Recipe.model_validate({"model": {"path": "/none"}}))
