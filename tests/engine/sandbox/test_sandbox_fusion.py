"""The code reward on a server that, like SandboxFusion, has `/run_code` and no route for tests."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import rlctl.engine.sandbox
from rlctl.engine.jobs import grade
from tests.support.recipes import write_rows
from tests.support.refusals import assert_names
from tests.support.web import serving

RIGHT, SQUARE = "def double(x):\n    return 2 * x", "def double(x):\n    return x * x"
ASSERTS = ["assert double(2) == 4", "assert double(3) == 6"]
CALLS = {"fn_name": "double", "input": [[2], [3]], "output": [4, 6]}
CHECK = {"test": "def check(f):\n    assert f(2) == 4\n    assert f(3) == 6", "entry_point": "double"}
STREAMS = {"input": ["2", "3"], "output": ["4", "6"]}
EQUALS_ALL = "class Any:\n    def __eq__(self, other):\n        return True\ndef double(x):\n    return Any()"


def ran(status, **result):
    outcome = "Success" if result.get("return_code") == 0 else "Failed"
    return 200, {"status": outcome, "message": "", "run_result": {"status": status, **result}}


def fusion(path, body):
    """It only runs programs that these tests wrote, with a Python in which rlctl is not installed."""
    if path != "/run_code":
        return 404, {"detail": "Not Found"}
    command = [sys.executable, "-I", "-S", "-c", body["code"]]
    done = subprocess.run(command, input=body["stdin"], capture_output=True, text=True)
    if "KeyboardInterrupt" in done.stderr:  # stands for the server's kill at the deadline
        return ran("TimeLimitExceeded", stdout=done.stdout, stderr="")
    return ran("Finished", return_code=done.returncode, stdout=done.stdout, stderr=done.stderr)


@pytest.fixture
def graded(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def graded(server, *rows):
        sandbox = {"url": server.url, "concurrency": 1, "retries": 0}
        recipe = {"model": {"path": "none"}, "reward": [{"type": "code"}], "sandbox": sandbox}
        fields = [{"response": code, "answer": tests} for code, tests in rows]
        return grade.run(recipe, str(write_rows(tmp_path / "rows.jsonl", fields)), False)

    return graded


def test_every_form_of_tests_is_graded_and_the_missing_route_is_asked_for_once(graded):
    rows = [(RIGHT, ASSERTS), (SQUARE, ASSERTS), (RIGHT, CALLS), (SQUARE, CALLS), (SQUARE, CHECK)]
    with serving(fusion) as server:
        found = graded(server, *rows, ("print(int(input()) * 2)", STREAMS), ("print(4)", STREAMS))
    assert [row["reward"] for row in found] == [1, 0.5, 1, 0.5, 0.5, 1, 0.5]
    assert_names(found[1]["feedback"], "assert double(3) == 6", 9)
    assert [path for path, _ in server.seen].count("/common_evaluate_batch") == 1


@pytest.mark.parametrize(
    ("code", "feedback"),
    [
        ("import sys\nsys.exit(0)", "ended"),
        ("import os\nprint('null\\nnull', flush=True)\nos._exit(0)", "ended"),
        (EQUALS_ALL, "solution.Any"),
        ("def double(x) return x", "SyntaxError"),
    ],
)
def test_a_program_that_answers_no_test_scores_0(code, feedback, graded):
    with serving(fusion) as server:
        (row,) = graded(server, (code, ASSERTS))
    assert row["reward"] == 0 and feedback in row["feedback"]


def test_the_tests_that_passed_before_the_deadline_count(graded):
    slow = "def double(x):\n    if x == 3:\n        raise KeyboardInterrupt\n    return 2 * x"
    with serving(fusion) as server:
        (row,) = graded(server, (slow, ASSERTS))
    assert (row["reward"], row["timed_out"]) == (0.5, True)


def test_a_server_that_cannot_start_the_runner_gives_an_error_and_no_score(graded):
    def too_old(path, body):
        is_runner = "double" in body.get("code", "")
        return (
            ran("Finished", return_code=1, stderr="SyntaxError: match") if is_runner else fusion(path, body)
        )

    with serving(too_old) as server:
        (row,) = graded(server, (RIGHT, ASSERTS))
    assert row["reward"] is None and "Python 3.10" in row["error"]


def test_a_server_that_had_the_route_for_tests_is_down_when_it_loses_it(graded):
    answers = [(200, {"tests": [{"passed": True}]})]
    with serving(
        lambda *asked: answers.pop() if answers and "batch" in asked[0] else fusion(*asked)
    ) as server:
        found = graded(server, (RIGHT, ASSERTS[:1]), (RIGHT, ASSERTS[:1]))
    assert [row["reward"] for row in found] == [1, None] and "404" in found[1]["error"]


@pytest.mark.parametrize("name", ["remote_runner", "results", "values", "bridge", "program"])
def test_what_is_sent_to_the_server_has_the_syntax_of_python_3_10(name):
    source = Path(rlctl.engine.sandbox.__file__).with_name(f"{name}.py").read_text()
    assert ast.parse(source, feature_version=(3, 10)).body


@pytest.mark.parametrize(
    "late",
    [ran("TimeLimitExceeded"), (200, {"status": "SandboxError", "message": "Total Timeout"})],
    ids=["without its output", "total timeout"],
)
def test_a_program_past_the_deadline_fails_even_if_the_server_keeps_none_of_its_output(late, graded):
    def answer(path, body):
        return late if "double" in body.get("code", "") else fusion(path, body)

    with serving(answer) as server:
        (row,) = graded(server, (RIGHT, ASSERTS))
    assert (row["reward"], row["timed_out"]) == (0, True)
