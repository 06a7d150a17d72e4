"""Bad input gets status 2 and one message with place, cause and fix, and nothing is queued."""

import re
import subprocess
import sys

import pytest

from tests.support.cli import Cli, run_job_here
from tests.support.recipes import write_recipe, write_rows
from tests.support.refusals import assert_names


def assert_refused(rlctl, recipe, *overrides, at, naming):
    runs = rlctl.json("ls")
    result = rlctl("submit", recipe, *(f"--set={item}" for item in overrides), status=2)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    assert result.stderr.count("error: ") == result.stderr.count("\nFix: ") == 1
    assert "Traceback" not in result.stderr
    assert_names(result.stderr.removeprefix("error: ").partition(": ")[0], at)
    assert_names(result.stderr, *naming)
    assert [run["id"] for run in rlctl.json("ls")] == [run["id"] for run in runs]
    assert {folder.name for folder in rlctl.home.runs.glob("*")} <= {run["id"] for run in runs}


@pytest.mark.parametrize(
    ("override", "place", "values"),
    [
        ("train.lrr=1", "--set train.lrr", ["train.lr?"]),
        ("data.train=/no/such.jsonl", "data.train", ["/no/such.jsonl"]),
        ("model.path=./no-such-model", "model.path", ["no-such-model"]),
        ("model.path=nobody/no-such-model", "model.path", ["nobody/no-such-model", "HF_TOKEN"]),
        ("reward.0.function=missing", "reward.py", ["'missing'", "compute_score"]),
        ("resources.devices_per_node=64", "resources", ["CPU", 64, 2]),
        ("data.train=~nobody-at-all/rows.jsonl", "data.train", ["~nobody-at-all/rows.jsonl"]),
        pytest.param(f"reward.0.path={'x' * 300}.py", "xxx", [], id="a name too long"),
        ("resources.nodes=2", "resources", ["nodes: 2", 1]),
    ],
)
def test_a_bad_value_is_refused(override, place, values, rlctl, model, tmp_path):
    assert_refused(rlctl, write_recipe(tmp_path, model), override, at=place, naming=values)


def test_more_gpus_than_there_are_is_refused_at_once(rlctl, model, tmp_path):
    overrides = "resources.accelerator=gpu", "resources.devices_per_node=64"
    assert_refused(rlctl, write_recipe(tmp_path, model), *overrides, at="resources", naming=["GPUs", 64])


def test_a_broken_row_is_refused_by_file_and_line(rlctl, model, tmp_path):
    recipe = write_recipe(tmp_path, model)
    with (tmp_path / "rows.jsonl").open("a") as file:
        file.write('{"question": "cut of\n')
    assert_refused(rlctl, recipe, at="rows.jsonl, line 7", naming=["JSON"])


def test_a_reward_that_does_not_import_is_refused_with_its_own_path_and_line(rlctl, model, tmp_path):
    recipe = write_recipe(tmp_path, model, "x = 1\nimport no_such_library\n")
    assert_refused(
        rlctl, recipe, at="reward.0", naming=["no_such_library", f'{tmp_path / "reward.py"}", line 2']
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["show", "nope"],
        ["show", "%"],
        ["show", ""],
        ["submit", "nope.toml"],
        ["frobnicate"],
        ["samples", "x", "--step=-1"],
        ["show"],
        ["tui"],
    ],
)
def test_bad_arguments_get_status_2_and_a_fix(arguments, rlctl):
    assert "\nFix: " in rlctl(*arguments, status=2).stderr


def test_check_prints_a_plan_and_starts_no_daemon(model, tmp_path, monkeypatch):
    monkeypatch.setattr("rlctl.client.staging.run_job", run_job_here)
    rlctl = Cli(tmp_path)
    rows = [{"question": "short", "answer": "7"}, {"question": "long " * 50, "answer": "8"}]
    recipe = write_recipe(
        tmp_path, model, rows=rows, data={"max_prompt_tokens": 50}, reward=[{"type": "exact"}]
    )
    plan = rlctl.json("check", recipe, "--set", "algorithm.kl_estimator=k2")
    assert (
        plan.items()
        >= {"rows": 1, "prompt": "<s>[user]short[assistant]", "trial_reward": 1.0, "steps": 1}.items()
    )
    assert plan["max_tokens_per_step"] == 12 * (23 + 12)
    assert plan["disk_bytes"] == 12 * plan["model"]["shape"]["parameters"] < plan["memory_bytes"]
    assert any("algorithm.kl_estimator" in note for note in plan["notes"])
    printed = rlctl("check", recipe, "--set", "resources.devices_per_node=2", "--wait-for-nodes").stdout
    assert plan["layout"]["ranks"] == 1 and re.search(r"(?m)^layout +train: 2 ranks, full sharding$", printed)
    assert re.findall(r"\d+", re.search(r"^rows .*", printed, re.MULTILINE)[0]) == ["1", "0", "1"]
    assert "rows.jsonl, line 2" in printed
    rlctl("daemon", "status", status=3)


def test_grade_needs_only_rewards_and_debug_runs_the_function_under_pdb(tmp_path):
    rlctl = Cli(tmp_path)
    (tmp_path / "grading.toml").write_text('[[reward]]\ntype = "python"\npath = "reward.py"\n')
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, **_):\n    breakpoint()\n    return 0.5\n"
    )
    completions = write_rows(tmp_path / "completions.jsonl", [{"response": "hidden treasure", "answer": "1"}])
    process = rlctl.start("grade", tmp_path / "grading.toml", completions, "--debug", stdin=subprocess.PIPE)
    out, err = process.communicate("p solution_str\ncontinue\n", timeout=60)
    assert "'hidden treasure'" in err
    assert out.split() == ["row", "reward", "parts", "1", "0.5", "python=0.5"]
    write_rows(completions, [{"answer": "1"}])
    rlctl.refuses("grade", tmp_path / "grading.toml", completions, at="line 1", naming=["response"])


def test_the_command_line_loads_no_heavy_library():
    code = (
        "import sys, rlctl.cli.app; print(sorted({'torch', 'ray', 'pydantic', 'textual'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
