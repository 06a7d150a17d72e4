"""The quickstart with a slow judge among its rewards: synchronous against asynchronous training.

python -m benchmarks.asynchronous [KEY=VALUE ...]
"""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import fmean

from benchmarks.harness import require_success, rlctl, workspace

JUDGE_SECONDS, STEPS = 30.0, 10
MODES = {
    "in step": [],
    "ahead": ["rollout.devices_per_node=1", "rollout.max_staleness_steps=2", "algorithm.correction=truncate"],
}


class SlowJudge(BaseHTTPRequestHandler):
    """A judge that scores every completion 0, so that the policy learns only from the task's reward."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(JUDGE_SECONDS)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": "Score: 0"}}]}).encode())

    def log_message(self, *_: object) -> None:
        pass


def measure(mode: str, keys: list[str]) -> float:
    require_success(run := rlctl("submit", "quickstart", *(f"--set={key}" for key in keys)).strip())
    start, *steps = json.loads(rlctl("metrics", run, "--json"))
    times = {
        part: fmean(step[f"time/{part}"] for step in steps)
        for part in ("step", "sample", "reward", "train", "weights")
    }
    print(
        f"{mode}: {', '.join(f'{part} {seconds:.1f} s' for part, seconds in times.items())};",
        f"held-out reward {start['eval/reward']:.2f} to {steps[-1]['eval/reward']:.2f};",
        f"staleness at most {max(step.get('staleness/max', 0) for step in steps):.0f};",
        f"{sum(step['trained_tokens'] for step in steps):.0f} tokens trained on",
        flush=True,
    )
    return times["step"]


def main() -> None:
    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowJudge) as server, workspace():
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # In neither mode does a completion wait for its turn with the judge.
        judge = f'type="judge", url="http://127.0.0.1:{server.server_port}", model="slow", concurrency=256'
        common = [f'reward=[{{type="math", finished_only=true}}, {{{judge}}}]', "checkpoint.save=off"]
        common += [f"train.steps={STEPS}", f"eval.every_steps={STEPS}", "eval.max_prompts=32"]
        in_step, ahead = (measure(mode, [*common, *keys, *sys.argv[1:]]) for mode, keys in MODES.items())
        server.shutdown()
    print(f"ahead is {in_step / ahead:.2f} times as fast")


if __name__ == "__main__":
    main()
