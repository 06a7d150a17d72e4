"""What `check` and `grade` show of a reward's output has no secret and no terminal escape."""

import http.server
import json
import threading

import pytest

from tests.support.cli import Cli
from tests.support.recipes import write_recipe, write_rows

KEY = "sk-Zq81mXv0TTb4hJw7Lr2N"
TALKATIVE_REWARD = """
    import os, sys, time

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        key = os.environ["MY_KEY"]
        print("row:", ground_truth)
        print("key:", key[:9], end="", file=sys.stderr, flush=True)
        time.sleep(0.3)
        print(key[9:], file=sys.stderr)
        return {"score": 1, "feedback": f"sent {key!r}", key: 2}
"""
ROW = {"question": "1+1", "answer": "2\x1b]0;title\x07\x1b[2J", "response": "2"}


def assert_redacted_and_escaped(rlctl, *arguments):
    result = rlctl(*arguments, "--json", env={"MY_KEY": KEY + "\r"})
    assert "key: <MY_KEY>\n" in result.stderr
    assert "row: 2\\x1b]0;title\\x07\\x1b[2J\n" in result.stderr
    assert KEY[:9] not in result.stdout + result.stderr
    assert KEY[9:] not in result.stdout + result.stderr


def test_what_a_reward_prints_and_returns_in_a_check_is_redacted_and_escaped(rlctl, model, tmp_path):
    recipe = write_recipe(tmp_path, model, TALKATIVE_REWARD, [ROW] * 3, env={"secrets": ["MY_KEY"]})
    assert_redacted_and_escaped(rlctl, "check", recipe)


@pytest.mark.parametrize("options", [[], ["--debug"]], ids=["in processes", "debug"])
def test_what_a_reward_prints_and_returns_in_grading_is_redacted_and_escaped(options, tmp_path):
    recipe = write_recipe(tmp_path, "org/model", TALKATIVE_REWARD, env={"secrets": ["MY_KEY"]})
    graded = write_rows(tmp_path / "graded.jsonl", [ROW])
    assert_redacted_and_escaped(Cli(tmp_path), "grade", recipe, graded, *options)


def test_a_key_from_a_windows_file_is_sent_and_a_judge_that_repeats_it_is_redacted(tmp_path):
    received = []

    class Judge(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            received.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"error": f"{received[-1]} has no credit"}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        judge = {"type": "judge", "url": url, "model": "judge", "key_secret": "JUDGE_KEY", "retries": 0}
        recipe = write_recipe(tmp_path, "org/model", reward=[judge])
        graded = write_rows(tmp_path / "graded.jsonl", [ROW])
        (row,) = Cli(tmp_path).json("grade", recipe, graded, env={"JUDGE_KEY": KEY + "\r"})
        server.shutdown()
    assert received == [f"Bearer {KEY}"]
    assert "Bearer <JUDGE_KEY> has no credit" in row["error"]


def test_the_debuggers_prompt_shows_before_anything_is_typed(tmp_path):
    code = "def compute_score(**_):\n    breakpoint()\n    return 0.625"
    graded = write_rows(tmp_path / "graded.jsonl", [ROW])
    arguments = ("grade", write_recipe(tmp_path, "org/model", code), graded, "--debug")
    assert "0.625" in Cli(tmp_path).in_terminal(*arguments, until_shown="(Pdb) ", then_type="c\n")
