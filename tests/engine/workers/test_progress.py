"""Each long call of a worker notes its progress more often than once a call."""

import http.server
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlctl.system import http_client, liveness
from tests.support import local
from tests.support.cli import until
from tests.support.recipes import SHORT, write_recipe


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_each_long_call_notes_progress_as_it_goes(architecture, model_of, tmp_path, monkeypatch):
    tables = {"train": {"steps": 2, "micro_batch_tokens": 64}, "checkpoint": {"every_steps": 1}}
    tables["rollout"] = SHORT
    recipe = write_recipe(tmp_path, model_of(architecture), algorithm={"kl_coef": 0.1}, **tables)
    noted = {}
    for group in (local.LocalGroup, local.LocalPool):

        async def send(self, rank, call):
            if call.name == "begin_save":
                noted["before saving"] = liveness.progress()
            before = liveness.progress()
            result = local.run_call(self.worker if hasattr(self, "worker") else self.workers[rank], call)
            noted[call.name] = max(noted.get(call.name, 0), liveness.progress() - before)
            return result

        monkeypatch.setattr(group, "send", send)
    folder = local.stage(recipe, "rollout.devices_per_node=1")
    local.crash(folder, after=2)
    assert local.attempt(folder).state == "succeeded"
    long_calls = ["load_models", "restore", "score", "train", "pack_bucket", "load_bucket"]
    long_calls += ["sample"] if architecture == "gpt2" else []  # the paged sampler returns every 0.25 s
    assert [method for method in long_calls if noted[method] < 2] == []
    assert liveness.progress() - noted["before saving"] > 10


def test_only_a_wait_that_is_sure_to_end_counts_as_progress():
    assert liveness.progress() == liveness.progress()
    with liveness.bounded_wait():
        assert liveness.progress() != liveness.progress()
    assert liveness.progress() == liveness.progress()


def test_a_judge_that_waits_out_a_rate_limit_is_making_progress():
    class Limited(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(429)
            self.send_header("Retry-After", "60")
            self.end_headers()

    poster = http_client.JsonClient(None, 1)
    with http.server.HTTPServer(("127.0.0.1", 0), Limited) as server, ThreadPoolExecutor() as threads:
        posting = threads.submit(poster.post, f"http://127.0.0.1:{server.server_port}", {}, 60, bytes)
        server.handle_request()
        try:
            until(lambda: liveness.progress() != liveness.progress(), 20)
        finally:
            poster.closed.set()
        assert isinstance(posting.exception(), http_client.RequestFailed)
    assert liveness.progress() == liveness.progress()
