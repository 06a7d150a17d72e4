"""The client of a sandbox server, against one on loopback that follows the documented shapes."""

import http.server
import json
import re
import subprocess
import sys
import threading
import time

import pytest

from rlctl.engine.jobs import grade
from tests.support import local
from tests.support.plays import call, script, tool_recipe
from tests.support.recipes import write_rows
from tests.support.refusals import assert_names, refused

RIGHT, SQUARE = "def double(x):\n    return 2 * x", "def double(x):\n    return x * x"
ASSERTS = ["assert double(2) == 4", "assert double(3) == 6"]


def run_code(code, stdin=""):
    """Only ever of programs that these tests wrote."""
    if "forever" in code:
        result = {"status": "TimeLimitExceeded", "execution_time": 10.0, "return_code": None, "stdout": ""}
    else:
        done = subprocess.run([sys.executable, "-S", "-c", code], input=stdin, capture_output=True, text=True)
        result = {
            "status": "Finished",
            "return_code": done.returncode,
            "stdout": done.stdout,
            "stderr": done.stderr,
        }
    status = "Success" if result["return_code"] == 0 else "Failed"
    return {"status": status, "message": "", "compile_result": None, "run_result": result}


def evaluate(completion, config):
    code, cases = re.search(r"(?s)```python\n(.*)```", completion)[1], config["provided_data"]["test_cases"]
    assert config["language"] == "python" and config["extra"]["run_all_cases"]
    if cases["type"] == "assert":
        runs = [(run_code(f"{code}\n{cases['test']}\ncheck({cases['entry_point']})"), "")]
    elif cases["fn_name"]:
        pairs = zip(cases["input"], cases["output"], strict=True)
        runs = [(run_code(f"{code}\nassert {cases['fn_name']}(*{a}) == {b}[0]"), "") for a, b in pairs]
    else:
        runs = [(run_code(code, a), b) for a, b in zip(cases["input"], cases["output"], strict=True)]
    tests = [
        {
            "passed": run["status"] == "Success" and run["run_result"]["stdout"].strip() == wanted,
            "exec_info": run,
        }
        for run, wanted in runs
    ]
    return {"id": 0, "accepted": all(one["passed"] for one in tests), "extracted_code": code, "tests": tests}


@pytest.fixture
def server(monkeypatch):
    """After the first request, which tries it, its `faults` are given in turn: a status, or a body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"], body))
            server.busy.append(self)
            server.most = max(server.most, len(server.busy))
            if server.faults and "6" not in body.get("stdin", ""):
                answer = server.faults.pop(0)
            else:
                time.sleep(server.pause)
                is_run = self.path == "/run_code"
                answer = run_code(body["code"], body["stdin"]) if is_run else evaluate(**body)
            server.busy.remove(self)
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr("rlctl.system.http_client._backoff", lambda tries: 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(seen=[], faults=[], busy=[], most=0, pause=0)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def graded(folder, rows, **sandbox):
    recipe = {"model": {"path": "none"}, "reward": [{"type": "code"}], "sandbox": sandbox}
    file = write_rows(folder / "rows.jsonl", [{"response": code, "answer": tests} for code, tests in rows])
    return grade.run(recipe, str(file), False)


def test_each_form_of_tests_is_sent_in_the_servers_shape(server, tmp_path, monkeypatch):
    monkeypatch.setenv("BOX_KEY", "k3y")
    check = {
        "type": "assert",
        "test": "def check(f):\n    assert f(2) == 4\n    assert f(3) == 6",
        "entry_point": "double",
    }
    calls = {"type": "function_call", "fn_name": "double", "input": [[2], [3]], "output": [4, 6]}
    streams = {"input": ["2", "3"], "output": ["4", "6"]}
    rows = [(RIGHT, ASSERTS), (SQUARE, ASSERTS), (SQUARE, check), (SQUARE, calls), ("print(4)", streams)]
    url = f"{server.url}/common_evaluate_batch"
    found = graded(tmp_path, [*rows, ("forever", streams)], url=url, key_secret="BOX_KEY")
    assert [row["reward"] for row in found] == [1, 0.5, 0, 0.5, 0.5, 0]
    assert found[5]["timed_out"]
    assert_names(found[4]["feedback"], "'6'", r"'4\n'")
    assert {key for _, key, _ in server.seen} == {"Bearer k3y"}


SANDBOX_ERROR = {"status": "SandboxError", "message": "no room"}


@pytest.mark.parametrize(
    ("faults", "error_names"),
    [
        ([429], []),
        ([503, 500], [500, 2]),
        ([403], [403]),
        ([{"tests": [{"passed": False, "exec_info": SANDBOX_ERROR}]}] * 2, ["no room", 2]),
        ([{"tests": []}], []),
        ([{"accepted": True}] * 2, ["`tests`"]),
    ],
)
def test_a_failure_is_tried_again_and_is_never_a_score(faults, error_names, server, tmp_path):
    server.faults = [*faults]
    (row,) = graded(tmp_path, [(RIGHT, ASSERTS[:1])], url=server.url, retries=1)
    assert row["reward"] == (None if error_names else 1)
    assert_names(row["error"], *error_names)
    assert len(server.seen) == 1 + len(faults) + (not error_names)


def test_requests_at_once_are_limited(server, tmp_path):
    server.pause = 0.1
    graded(tmp_path, [(RIGHT, ASSERTS[:1])] * 9, url=server.url, concurrency=3)
    assert 1 < server.most <= 3


def test_a_server_that_is_not_there_is_found_before_the_run(server, tmp_path):
    server.shutdown()
    server.server_close()
    with refused("sandbox.url", "Connection refused"):
        graded(tmp_path, [(RIGHT, ASSERTS)], url=server.url, retries=0)


def test_the_interpreter_uses_it_and_an_outage_is_not_the_models_fault(server, model, tmp_path, monkeypatch):
    script(monkeypatch, lambda request: "Done." if request.key.turn else call("python", code="print(2 + 3)"))
    sandbox, rollout = {"url": server.url, "retries": 0, "memory_mib": 99}, {"prompts_per_step": 3}
    server.faults = [500]
    result = local.run(
        tool_recipe(tmp_path, model, [{"type": "code"}], sandbox=sandbox, rollout=rollout), may_fail=True
    )
    broken, *others = sorted(result.samples(1), key=lambda one: not one.error)
    assert (broken.reward, broken.finish) == (None, "error")
    assert_names(broken.error, "sandbox", 500)
    assert [one.response.endswith("[tool]5[assistant]Done.") for one in others] == [True] * 11
    assert result.metrics[1]["reward/errors"] == 1
    assert server.seen[-1][2] == {
        "code": "print(2 + 3)",
        "language": "python",
        "stdin": "",
        "compile_timeout": 10.0,
        "run_timeout": 10.0,
        "memory_limit_MB": 99,
    }
