"""Running out of memory, hanging, being preempted from outside, and being upgraded under."""

import os
import signal

import psutil

import rlctl as package
from tests.support.cli import GATED_REWARD, Gate, pid_of
from tests.support.installs import append
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names

SHORT_OF_MEMORY = """
_train = Trainer.train
Trainer.train = lambda self, *rest: torch.empty(2**50) if self.token_budget > 200 else _train(self, *rest)
"""
STALE_ONCE = """
def write(path, *contents, write=write):
    if not (path.parents[2] / "attempts" / "2").exists():
        raise OSError(116, "Stale file handle")
    return write(path, *contents)
"""


def test_out_of_memory_is_retried_smaller_and_a_hang_is_dumped_and_retried(rlctl, installed, model, tmp_path):
    gate = Gate(tmp_path / "gate")
    append(installed / "rlctl/engine/trainer/trainer.py", SHORT_OF_MEMORY)
    tables = {
        "train": {"steps": 2, "micro_batch_tokens": 300},
        "recovery": {"hang_minutes": 0.1, "retries": 1},
    }
    gate.allow(1)
    run = rlctl.submit(
        write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, **tables), cwd=installed
    )
    rlctl.reach(run, attempts=3)
    gate.allow(2)
    cramped, hung, _ = rlctl.json("wait", run)["attempts"]
    assert rlctl.causes(run) == ["out_of_memory", "hang", ""]
    assert_names(cramped["reason"], "step 1", "train.micro_batch_tokens", 150)
    assert_names(hung["reason"], "6s", "rewarding")
    assert "in compute_score" in hung["traceback"]
    assert "in compute_score" in rlctl("logs", run).stdout
    edits = rlctl("show", run).stdout.partition("\nedits")[2].splitlines()[0]
    assert_names(edits, "step 1", "train.micro_batch_tokens", 150, "rlctl")


def test_an_upgrade_reaches_a_run_only_with_its_next_attempt(restarted_rlctl, installed, model, tmp_path):
    rlctl, gate = restarted_rlctl, Gate(tmp_path / "gate")
    tables = {"train": {"steps": 3}, "recovery": {"backoff_seconds": 3600}}
    run = rlctl.submit(
        write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, **tables), cwd=installed
    )
    gate.wait_until_held_at(1)
    driver = psutil.Process(pid_of(rlctl.reach(run, state="running"), "driver"))

    rlctl("daemon", "stop")
    append(installed / "rlctl/__init__.py", '__version__ = "99"\n')
    append(installed / "rlctl/rewards/python.py", 'import sys; print("upgraded", file=sys.stderr)\n')
    assert rlctl.json("daemon", "start", cwd=installed)["version"] == "99"
    gate.close()
    (reward,) = driver.children()
    reward.kill()  # its replacement is the first process of the attempt to start after the upgrade
    gate.wait_until_held_at(1)
    os.kill(driver.pid, signal.SIGTERM)  # as Slurm or Kubernetes announce a preemption
    gate.allow(100)

    attempts = rlctl.json("wait", run)["attempts"]
    assert rlctl.causes(run) == ["preempted", ""]
    assert [attempt["version"].partition("+")[0] for attempt in attempts] == [package.__version__, "99"]
    assert {line["attempt"] for line in rlctl.json("logs", run) if line["text"] == "upgraded"} == {2}
    assert [event["step"] for event in rlctl.json("events", run) if event["kind"] == "rewind"] == [0, 2]


def test_a_second_fault_in_a_row_waits_and_says_so(rlctl, model, tmp_path):
    suicidal = """
        import os, signal
        if os.environ.get("RLCTL_ATTEMPT"):
            os.kill(os.getppid(), signal.SIGKILL)
        compute_score = lambda **_: 0
    """
    run = rlctl.queue(write_recipe(tmp_path, model, suicidal, recovery={"backoff_seconds": 3600}))
    shown = rlctl.reach(run, state="queued", attempts=2)
    assert rlctl.causes(run) == ["lost_driver"] * 2
    assert_names(shown["reason"], "signal 9", 2, 5, "1h00m")
    assert rlctl.json("cancel", run)["state"] == "cancelled"


def test_storage_that_fails_for_a_moment_costs_one_attempt(rlctl, installed, model, tmp_path):
    append(installed / "rlctl/engine/models/shards.py", STALE_ONCE)
    run = rlctl.submit(write_recipe(tmp_path, model), cwd=installed)
    first, _ = rlctl.json("wait", run)["attempts"]
    assert first["cause"] == "lost_storage"
    assert_names(first["reason"], "Stale file handle", "checkpoint", "step 1")
