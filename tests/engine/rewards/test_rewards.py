"""Rewards, in their real processes. The verdicts in math_cases.jsonl are model-labelled."""

import asyncio
import json
from pathlib import Path

import psutil
import pytest

from rlctl.config.load import recipe_file
from rlctl.engine.jobs import grade
from rlctl.engine.rewards.pool import RewardPool
from rlctl.rewards.math.reward import is_correct
from rlctl.rewards.types import RewardInput, Truth
from tests.support import local
from tests.support.cli import is_gone, until
from tests.support.recipes import write_recipe, write_rows
from tests.support.refusals import assert_names, refused

MATH_CASES = Path(__file__).with_name("math_cases.jsonl")


def reward_input(response, answer="1"):
    return RewardInput(response, Truth("source", answer, {"level": 2}))


def pool_of(folder, code="", processes=1, **reward):
    reward = [{"type": "python", "path": "reward.py"} | reward if code else reward]
    recipe = write_recipe(folder, "org/model", code, reward=reward, resources={"reward_processes": processes})
    return RewardPool(recipe_file.load(str(recipe)))


def test_every_math_case_gets_its_verdict_from_grade(tmp_path):
    cases = [json.loads(line) for line in MATH_CASES.read_text().splitlines()]
    cases.append({"response": r"\boxed{\frac{1}{4}}", "answer": 0.25, "correct": True})
    recipe = recipe_file.load("gsm8k-grpo", ["resources.reward_processes=1"], for_grading=True)
    scores = grade.run(
        recipe.model_dump(mode="json"), str(write_rows(tmp_path / "cases.jsonl", cases)), False
    )
    assert len(scores) == 46
    assert [one for one, score in zip(cases, scores, strict=True) if score["reward"] != one["correct"]] == []


async def test_a_math_answer_too_large_to_work_out_is_wrong(tmp_path):
    async with pool_of(tmp_path, type="math", timeout_seconds=0.3) as pool:
        for response in (r"\boxed{9^{9^{9^{9}}}}", r"\boxed{(10^{10})!}"):
            score = await pool.score(reward_input(response, "9"))
            assert (score.reward, score.error) == (0, None)


@pytest.mark.parametrize(
    ("response", "answer", "correct"),
    [
        ("The farm has 61 books.", "61", True),
        ("The farm is 34 years old and has 61 books.", "61", False),
        ("First 16 - 7 = 9. So she makes 9 * 2 = $18.", "18", True),
        ("She pays $1,250.50 in all.", "1250.5", True),
        ("The answer is -3. That took 2 steps.", "-3", True),
        ("The answer is 17 or 18.", "18", False),
        ("The answer is $17$ or $18$.", "18", False),
        ("The answer is $\\frac{1}{2}$.", "0.5", True),
        ("The answer is:\n\n42", "42", True),
        ("#### Step 1\nAdd 2 and 3.\n#### Step 2\nThat gives 5 apples.", "5", True),
        ("There are 3 million people.", "3000000", True),
        ("There are 3 million people.", "3", False),
        ("It is one of \\boxed{18}, \\boxed{19} or \\boxed{20}.", "20", False),
        ("The roots are $\\boxed{8}$ and $\\boxed{-6}$.", "-6, 8", True),
        ("\\boxed{x = 5}", "5", True),
        ("\\boxed{5}", "Subtract 2 from 7 to get $\\boxed{5}$.", True),
        ("\\boxed{(x+1)^2}", "x^2+2x+1", True),
        ("\\boxed{0.0000001}", "0.0000002", False),
        ("\\boxed{0}", "0.0", True),
        ("\\boxed{}", "0", False),
        ("So the area is 4\\pi.", "4", False),
        ("So the area is 4π.", "4\\pi", True),
        ("So the side is \\sqrt{2}.", "2", False),
        ("The answer is sqrt(2).", "\\sqrt2", True),
        ("The side is √2.", "2", False),
        ("The result is 2^2.", "2", False),
        ("It is \u20135 degrees.", "5", False),
        ("The answer is negative 5.", "-5", True),
        ("The answer is not 18.", "18", False),
        ("\\boxed{1 8}", "18", False),
        ("**Final Answer:**\n\n$$\n18\n$$", "18", True),
        ("The answer is:\n\\[\n18\n\\]", "18", True),
        ("\\boxed{18 dollars}", "18", True),
        ("\\boxed{\\text{18 eggs}}", "18", True),
        ("\\boxed{70\\,000}", "70000", True),
        ("\\boxed{90°}", "90", True),
        ("\\boxed{2xy}", "2", False),
        ("\\boxed{\\text{at least } 18}", "18", False),
        ("The answer is 18.\nCheck: the answer is correct.", "18", True),
        ("<answer>\n18\n</answer>", "18", True),
        ("So it is \\frac{1}{2}.", "0.5", True),
        ("Answer: Mr. Smith pays 18 dollars.", "18", True),
        ("The answer is Tuesday.", "Tuesday", True),
    ],
)
def test_the_final_answer_is_found(response, answer, correct):
    assert is_correct(response, answer) is correct


@pytest.mark.parametrize(
    ("reward", "verdicts"),
    [
        ({"type": "exact"}, {" Yes\n": 1, "yes": 0, "Yes.": 0, "<think>No</think>Yes": 1, "<think>Yes": 0}),
        ({"type": "exact", "ignore_case": True}, {"yES": 1, "no": 0}),
        ({"type": "regex", "pattern": "^<a>.+</a>$"}, {"<a>1\n2</a>": 1, "so <a>1</a>": 0}),
        (
            {"type": "regex", "pattern": r"A: (\w+)", "match_answer": True},
            {"A: No. A: Yes": 1, "A: Yes. A: No": 0, "": 0},
        ),
    ],
)
async def test_text_rewards(reward, verdicts, tmp_path):
    async with pool_of(tmp_path, **reward) as pool:
        assert {
            response: (await pool.score(reward_input(response, "Yes"))).reward for response in verdicts
        } == verdicts


async def test_a_python_reward_is_called_by_keyword_and_may_answer_in_any_of_verls_forms(tmp_path):
    code = """
        import sys
        import numpy

        async def judge(*, ground_truth, extra_info, data_source, solution_str, bonus):
            assert (data_source, ground_truth, extra_info, bonus) == ("source", "1", {"level": 2}, 7)
            print("this must not garble the answer")
            return eval(solution_str)
    """
    async with pool_of(tmp_path, code, function="judge", kwargs={"bonus": 7}) as pool:
        for returned, parts in {
            "True": {"python": 1},
            "numpy.float32(0.5)": {"python": 0.5},
            "(2, [{'tests': 3}])": {"python": 2},
            "{'score': 3, 'acc': False, 'pred': '12', 'bad': float('nan')}": {"python": 3, "python/acc": 0},
        }.items():
            score = await pool.score(reward_input(returned))
            assert (score.reward, score.parts, score.error) == (parts["python"], parts, None)
        for returned in (
            "None",
            "'1'",
            "float('inf')",
            "{'reward': 1}",
            "()",
            "[1, 0, 1]",
            "1 / 0",
            "sys.exit(0)",
            "input()",
        ):
            score = await pool.score(reward_input(returned))
            assert score.reward is None and score.error, returned


async def test_three_calls_that_hang_in_a_pool_of_two_are_killed_and_the_next_is_scored(tmp_path):
    code = f"""
        import os, signal, subprocess

        def compute_score(solution_str, **_):
            if solution_str == "hang":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                child = subprocess.Popen(["sleep", "600"], start_new_session=True)
                print(os.getpid(), child.pid, file=open({str(tmp_path / "pids")!r}, "a"), flush=True)
                child.wait()
            return 1
    """
    async with pool_of(tmp_path, code, processes=2, timeout_seconds=1.5) as pool:
        *hung, after = await asyncio.gather(
            *(pool.score(reward_input(text)) for text in ["hang"] * 3 + ["fine"])
        )
        assert [(score.reward, score.timed_out) for score in hung] == [(None, True)] * 3
        assert after.reward == 1
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        assert len(pids) == 6
        until(lambda: all(is_gone(process) for process in psutil.process_iter() if process.pid in pids), 10)


async def test_a_process_that_dies_is_replaced_and_its_completion_scored_again(tmp_path):
    code = f"""
        import os, pathlib

        def compute_score(solution_str, **_):
            marker = pathlib.Path({str(tmp_path / "died")!r})
            if solution_str == "always" or not marker.exists():
                marker.touch()
                os._exit(7)
            return 1
    """
    async with pool_of(tmp_path, code) as pool:
        assert (await pool.score(reward_input("once"))).reward == 1
        assert_names((await pool.score(reward_input("always"))).error, 7)


def test_math_scores_a_right_answer_when_called_outside_the_main_thread(tmp_path):
    async def score():
        async with pool_of(tmp_path, type="math") as pool:
            return await pool.score(reward_input(r"\boxed{\frac{2}{4}}", "0.5"))

    async def in_a_thread():
        return await asyncio.to_thread(asyncio.run, score())

    assert asyncio.run(in_a_thread()).reward == 1


@pytest.mark.parametrize(
    ("code", "reward", "values"),
    [
        ("def compute_score(completion): ...", {}, ["TypeError", "compute_score"]),
        ("def compute_score(**_): return None", {}, ["None"]),
        ("def compute_score(:", {}, ["SyntaxError"]),
        ("import os; os._exit(3)", {}, [3]),
        ("", {"path": "elsewhere.py"}, ["elsewhere.py"]),
        ("compute_score = lambda **_: len(open('README.md').read())", {}, ["FileNotFoundError", "README.md"]),
        ("", {"type": "regex", "pattern": "(", "path": None}, ["missing )"]),
    ],
)
def test_a_reward_that_cannot_work_is_refused_by_the_check(code, reward, values, model, tmp_path):
    reward = {
        key: value for key, value in ({"type": "python", "path": "reward.py"} | reward).items() if value
    }
    with refused("reward") as refusal:
        local.stage(write_recipe(tmp_path, model, code, reward=[reward]))
    assert_names(refusal.value.cause, *values)


def test_two_rewards_keep_their_own_neighbours_and_packages(model, tmp_path):
    for name, value in (("a", 1), ("b", 10)):
        (tmp_path / name / "tools").mkdir(parents=True)
        (tmp_path / name / "tools" / "__init__.py").write_text(f"VALUE = {value}")
        (tmp_path / name / "math.py").write_text(
            "import math, tools\ncompute_score = lambda **_: math.floor(tools.VALUE)"
        )
    rewards = [{"type": "python", "path": f"{name}/math.py", "name": name} for name in "ab"]
    assert local.plan_of(write_recipe(tmp_path, model, reward=rewards)).trial_reward == 11


def test_a_python_reward_with_no_answer_column_gets_a_note(model, tmp_path):
    recipe = write_recipe(tmp_path, model, rows=[{"Question": "1+1", "Expected": "2"}])
    assert any("ground_truth" in note and "data.answer_key" in note for note in local.plan_of(recipe).notes)
    assert not any("ground_truth" in note for note in local.plan_of(recipe, "data.answer_key=Expected").notes)
