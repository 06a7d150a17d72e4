"""Calls to workers are checked by mypy, and cost the driver no import of torch before its workers start."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from rlctl.engine.workers.rpc import Call
from rlctl.engine.workers.train_worker import TrainWorker

ROOT = Path(__file__).parents[3]
CALLS = """\
from pathlib import Path

from rlctl.engine.workers.group import WorkerGroup
from rlctl.engine.workers.interface import Worker


async def drive(group: WorkerGroup) -> None:
    fingerprint: str = await group.call(0, Worker.fingerprint, "policy")
    fingerprints: list[str] = await group.call_all(Worker.fingerprint, model="policy")
    await group.call(0, Worker.finger_print, "policy")  # attr-defined
    await group.call(0, "fingerprint", "policy")  # arg-type
    await group.call(0, Worker.fingerprint, Path())  # arg-type
    await group.call_all(Worker.score, [], "policy")  # call-arg
    await group.call_ranks([0], Worker.fingerprint, name="policy")  # call-arg
    (await group.call(0, Worker.sample, {}, [])).append(1)  # attr-defined
    count: int = (await group.call_all(Worker.fingerprint, "policy"))[0]  # assignment
"""


def test_mypy_accepts_right_calls_and_rejects_a_wrong_method_argument_or_result(tmp_path):
    (tmp_path / "calls.py").write_text(CALLS)
    # Only the modules that define the calls are read. Following imports into torch would take a minute.
    sources = [f"rlctl/engine/workers/{name}.py" for name in ("rpc", "group", "interface")]
    options = ["--config-file=", "--follow-imports=skip", f"--cache-dir={tmp_path / 'cache'}"]
    command = [sys.executable, "-m", "mypy", *options, tmp_path / "calls.py", *sources]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = set(re.findall(r"calls\.py:(\d+): error: .*\[([\w-]+)\]$", report, re.MULTILINE))
    lines = enumerate(CALLS.splitlines(), 1)
    assert errors == {(str(number), line.split("# ")[1]) for number, line in lines if "# " in line}, report


def test_a_method_that_is_not_marked_for_remote_calls_is_refused():
    with pytest.raises(TypeError, match=r"TrainWorker\.fingerprint"):
        Call.of(TrainWorker.fingerprint, "policy")


def test_the_driver_and_the_actor_start_without_torch():
    code = "import sys, rlctl.engine.driver.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
