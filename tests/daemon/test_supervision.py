"""Runs that wait, are cancelled, fail, or lose their daemon."""

import contextlib
import os
import shutil
import signal
import sqlite3
import sysconfig
import venv
from pathlib import Path

import psutil
import torch

from rlctl.run.edits import RequestedEdits
from rlctl.run.events import Edit
from tests.support import local
from tests.support.cli import GATED_REWARD, Gate, is_gone, pid_of, until, without_timings
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names


def another_python(folder):
    """A second virtual environment, with its own copy of the interpreter, over this one's packages."""
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    return folder / "bin" / "python"


def test_detaching_queueing_cancelling_and_a_runs_own_copy_of_its_files(rlctl, model, tmp_path):
    gate = Gate(tmp_path / "gate")
    spawning = "\n    import subprocess\n    subprocess.Popen(['sleep', '987'], start_new_session=True)\n"
    recipe = write_recipe(tmp_path / "a", model, GATED_REWARD + spawning, reward=gate.reward)
    python = another_python(tmp_path / "other venv")
    follower = rlctl.start("submit", recipe, "--follow", python=python, start_new_session=True)
    first = follower.stdout.readline().strip()
    # A reward that raises on every completion except the answer that the check tries.
    failing = """
        def compute_score(solution_str, ground_truth, **_):
            return 1 / (solution_str == ground_truth)
    """
    second = rlctl.submit(write_recipe(tmp_path / "b", model, failing))
    gate.wait_until_held_at(1)

    os.killpg(follower.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
    assert f"rlctl wait {first} --follow" in follower.communicate(timeout=60)[1]
    assert follower.returncode == 0
    rlctl.reach(first, state="running")
    waiting = rlctl.show(second)
    assert waiting["state"] == "queued"
    assert_names(waiting["reason"], "CPU", 2, 0)
    assert rlctl.json("pause", second)["state"] == "paused"
    assert rlctl.json("resume", second)["state"] == "queued"

    for name in ("reward.py", "rows.jsonl", "recipe.toml"):
        (tmp_path / "b" / name).unlink()
    shown = rlctl.json("show", first)
    driver, trainer = (psutil.Process(pid_of(shown, role)) for role in ("driver", "trainer"))
    own = [driver, trainer, *driver.children(recursive=True)]
    assert any(str(tmp_path / "other venv") in mapped.path for mapped in trainer.memory_maps())
    assert driver.cmdline()[0] == str(python)
    assert "sleep" in [process.name() for process in own]
    assert rlctl.json("cancel", first)["state"] == "cancelled"
    until(lambda: all(map(is_gone, own)))  # a process that is exiting has no tag left for the daemon to find
    rlctl("wait", first, status=1)

    assert rlctl.json("wait", second, status=1)["state"] == "failed"
    assert_names(rlctl("show", second).stdout, 12, "ZeroDivisionError", "1 / (solution_str == ground_truth)")
    assert rlctl.causes(second) == ["error"]

    # New code is used only when asked for, is tried first, and is recorded as an event.
    rlctl.refuses(
        "resume", second, "--reload-code", at="reward.0.path", naming=[tmp_path / "b" / "reward.py"]
    )
    (tmp_path / "b" / "reward.py").write_text("def compute_score(**_):\n    return undefined\n")
    rlctl.refuses("resume", second, "--reload-code", at="reward.0", naming=["NameError"])
    assert rlctl.json("show", second)["state"] == "failed"
    alternating = "import itertools\nscores = itertools.cycle([0, 0.5])\n"
    (tmp_path / "b" / "reward.py").write_text(alternating + "compute_score = lambda **_: next(scores)\n")
    rlctl("resume", second, "--reload-code", "--follow")
    assert rlctl.json("metrics", second)[0]["reward/mean"] == 0.25
    steered = [event["action"] for event in rlctl.json("events", second) if event["kind"] == "steered"]
    assert steered == ["pause", "resume", "reload-code", "resume"]
    assert_names(rlctl("events", second).stdout, Path(rlctl.show(second)["dir"], "code", "2"))


def test_a_run_outlives_daemons_and_after_kills_ends_as_an_unbroken_one(own_rlctl, model, tmp_path):
    rlctl, gate = own_rlctl, Gate(tmp_path / "gate")
    tables = {
        "train": {"steps": 7},
        "checkpoint": {"every_steps": 2, "keep": 1},
        "algorithm": {"kl_coef": 0.1},
        "recovery": {"retries": 1},
        "rollout": {"devices_per_node": 1},  # with a pool, a trainer's death ends the attempt
    }
    recipe = write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, resources={"cpus": 2}, **tables)
    run = rlctl.submit(recipe, env={"RLCTL_RUNS": str(tmp_path / "elsewhere")})  # this starts the daemon
    rlctl("daemon", "stop")  # while it is still starting Ray
    rlctl("daemon", "start")
    gate.wait_until_held_at(1)
    before = rlctl.reach(run, state="running")
    assert Path(before["dir"]).parent == tmp_path / "elsewhere"

    # Training goes on while the daemon is dead, and the next daemon ingests what it missed.
    daemon = psutil.Process(rlctl.json("daemon", "status")["pid"])
    daemon.kill()
    until(lambda: is_gone(daemon))
    gate.allow(3)
    gate.wait_until_held_at(4)
    rlctl("ls")  # this starts the daemon
    assert rlctl.reach(run, step=3, checkpoints=[2])["workers"] == before["workers"]

    # A lost trainer: step 3 is past the checkpoint, and will be replaced. The run is retried by itself.
    rlctl("set", run, "lr=0.002")  # it was made after step 3, which must not get it when it is done again
    os.kill(pid_of(before, "trainer"), signal.SIGKILL)
    gate.allow(4)
    rlctl.reach(run, attempts=2)
    gate.close()

    # A lost driver, with its reward process in the middle of a call. That is one fault too many.
    gate.wait_until_held_at(1)
    shown = rlctl.reach(run, state="running")
    assert "trainer 0" in shown["attempts"][0]["reason"]
    driver = psutil.Process(pid_of(shown, "driver"))
    own = [psutil.Process(pid_of(shown, "trainer")), *driver.children()]
    driver.kill()
    assert_names(rlctl.json("wait", run, status=1)["reason"], "signal 9", 1, "rlctl resume")
    assert all(map(is_gone, own))

    # `stop` leaves the run going; `stop --all` pauses it at the end of its step, and leaves no process.
    gate.allow(2)
    rlctl("resume", run)
    gate.wait_until_held_at(3)
    rlctl("daemon", "stop")
    rlctl("daemon", "status", status=3)
    assert len(rlctl.processes()) > 4
    stopping = rlctl.start("daemon", "stop", "--all")
    until(Path(before["dir"], "attempts", "3", "pause").exists)
    gate.allow(100)
    assert stopping.wait(120) == 0
    assert rlctl.processes() == []
    assert rlctl.json("show", run).items() >= {"state": "paused", "step": 5, "checkpoints": [5]}.items()

    rlctl("resume", run, "--follow")
    twin = local.stage(recipe)
    RequestedEdits(edits=[Edit(4, {"train.lr": 0.002}, "tester", 1)]).write(twin.requested_edits)
    unbroken = local.attempt(twin)
    outcomes = [attempt["outcome"] for attempt in rlctl.json("show", run)["attempts"]]
    assert outcomes == ["failed", "failed", "paused", "succeeded"]
    assert rlctl.causes(run) == ["lost_worker", "lost_driver", "requested", ""]
    assert rlctl.json("show", run)["seconds"]["redone"] > 0
    weights = local.read_checkpoint(Path(before["dir"]), 7)
    assert all(torch.equal(weights[name], weight) for name, weight in unbroken.tensors(7).items())
    expected = [{"step": step} | values for step, values in unbroken.metrics.items()]
    assert without_timings(rlctl.json("metrics", run)) == without_timings(expected)
    assert [sample["response"] for sample in rlctl.json("samples", run, "--step=3")] == [
        sample.response for sample in unbroken.samples(3)
    ]


def test_a_locked_database_delays_ingestion_and_does_not_end_the_run(rlctl, model, tmp_path):
    gate = Gate(tmp_path / "gate")
    run = rlctl.queue(write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward))
    gate.wait_until_held_at(1)
    rlctl.reach(run, state="running")
    logged = len(rlctl.home.log.read_text())
    with contextlib.closing(sqlite3.connect(rlctl.home.database, isolation_level=None)) as db:
        db.execute("begin immediate")
        gate.allow(1)
        until(lambda: "database is locked" in rlctl.home.log.read_text()[logged:])
        db.execute("rollback")
    rlctl("wait", run)
    assert [step["step"] for step in rlctl.json("metrics", run)] == [1]


def test_a_run_whose_folder_is_deleted_fails_and_leaves_no_process(rlctl, model, tmp_path):
    gate = Gate(tmp_path / "gate")
    run = rlctl.queue(write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward))
    waiting = rlctl.start("wait", run, "--follow")
    gate.wait_until_held_at(1)
    assert "starting" in waiting.stderr.readline()
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait(60) == 130  # unlike `submit`, it has not done what was asked
    shown = rlctl.reach(run, state="running")
    workers = [psutil.Process(worker["pid"]) for worker in shown["workers"]]
    shutil.rmtree(shown["dir"])
    assert_names(rlctl.json("wait", run, status=1)["reason"], shown["dir"], "deleted")
    assert len(workers) == 2 and all(map(is_gone, workers))
