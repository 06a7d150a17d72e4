"""The Python client, as docs/reference/python.md describes it. test_tracking.py streams across a rewind."""

import math
import os
import re
import socket
import subprocess
import sys

import numpy
import pytest

import rlctl as package
from benchmarks.stage import Stage
from rlctl.run.events import Ended, Metrics
from tests.support.cli import free_port, until
from tests.support.local import plan_of
from tests.support.manual import ROOT
from tests.support.recipes import write_recipe
from tests.support.refusals import refused
from tests.support.tracked import Board, tracker_processes, warnings
from tests.support.wandb_server import KEY, WandbServer


@pytest.fixture
def shared_home(rlctl, monkeypatch):
    monkeypatch.setenv("RLCTL_HOME", str(rlctl.home.root))
    monkeypatch.delenv("RLCTL_KEY", raising=False)


def python(code, environment, **options):
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, text=True, capture_output=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_manuals_example_trains_though_one_of_its_trackers_is_down(rlctl, model, tmp_path):
    (example,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text(), re.DOTALL
    )
    server = WandbServer()
    server.status = 401
    tracking = {"tensorboard": "boards", "wandb_project": "sums", "wandb_url": server.url}
    write_recipe(tmp_path, model, data={"eval": "rows.jsonl"}, tracking=tracking).rename(tmp_path / "my.toml")
    printed = python(example, rlctl.environment | {"WANDB_API_KEY": KEY}, cwd=tmp_path)

    shown, steps, worst = (
        rlctl.json("show", "my"),
        rlctl.json("metrics", "my"),
        rlctl.json("samples", "my", "--worst"),
    )
    assert (shown["state"], shown["step"], shown["recipe"]["train"]["lr"]) == ("succeeded", 3, 1e-5)
    assert printed == "".join(
        [f"{step['step']} {step['reward/mean']}\n" for step in steps[1:]]
        + [f"{sample['reward']} {sample['response']!r}\n" for sample in worst[:2]]
    )
    board = Board(tmp_path / "boards" / f"my-{shown['id']}")
    until(lambda: board.shows(steps))
    assert "401" in until(lambda: [text for text in warnings(rlctl, "my") if "wandb" in text])[0]
    assert server.keys == {f"api:{KEY}"}
    assert KEY not in "".join(rlctl(command, "my", "--json").stdout for command in ("show", "logs", "events"))
    rlctl("rm", "my")
    assert not tracker_processes(rlctl)
    server.close()


def test_a_run_reads_as_the_commands_print_it(rlctl, finished, shared_home):
    run = package.Run(finished.id[:7])
    run.wait()
    assert (run.id, run.name, run.show()["checkpoints"]) == (
        finished.id,
        "letters",
        rlctl.json("show", run.id)["checkpoints"],
    )
    assert list(run.metrics()) == list(run.metrics(follow=True)) == rlctl.json("metrics", run.id)
    assert run.samples(numpy.int64(10), eval=True) == rlctl.json("samples", run.id, "--step=10", "--eval")
    assert run.samples(errored=True, limit=2) == rlctl.json("samples", run.id, "--errored")[:2] != []


@pytest.mark.parametrize(
    ("call", "place", "value"),
    [
        (lambda made: package.Run("no-such-run"), "no-such-run", "rlctl ls"),
        (lambda made: package.Run(made.id).samples(-1), "samples", "step"),
        (lambda made: package.Run(made.id).samples(limit=0), "samples", "limit"),
        (lambda made: package.submit(made.recipe, priority=5000), "submit", "priority"),
        (lambda made: package.submit(made.recipe, set={"train.lr": None}), "train.lr", "None"),
        (lambda made: package.submit(made.recipe, set={"train.lr": math.nan}), "train.lr", "finite"),
        (lambda made: package.submit(made.recipe, set={"train.steps": "3"}), "train.steps", "'3'"),
    ],
)
def test_bad_arguments_raise_bad_input(finished, shared_home, call, place, value):
    with refused(place, value):
        call(finished)


def test_with_a_key_it_uses_a_remote_daemon(cold_rlctl, model, tmp_path, monkeypatch):
    stage = Stage(cold_rlctl.home, plan_of(write_recipe(tmp_path, model)))
    stage.queue("a0000001")
    stage.attempt(
        "a0000001",
        (Metrics(step, {"loss": step / 2}) for step in range(1, 2501)),
        Ended("failed", "no luck", cause="error"),
    )
    cold_rlctl("daemon", "start", "--cpus=2", f"--listen=127.0.0.1:{free_port()}")
    cold_rlctl("nodes", "drain", socket.gethostname())  # so that the run below stays queued
    cold_rlctl(
        "keys", "add", "team-a", "--role=user", "--max-priority=3", f"--file={tmp_path / 'team-a.key'}"
    )
    monkeypatch.setenv("RLCTL_KEY", str(tmp_path / "team-a.key"))
    monkeypatch.setenv("RLCTL_HOME", str(tmp_path / "unused"))

    failed = package.Run("a0000001")
    assert list(failed.metrics(follow=True)) == [{"step": step, "loss": step / 2} for step in range(1, 2501)]
    with refused("a0000001", "failed", "no luck", kind=package.RlctlError):
        failed.wait()

    text = 'a "b"\n\\ \x7f 漢 🙂'
    values = {"name": "007", "train.betas": (0.5, numpy.float32(0.25)), "train.deterministic": True}
    values |= {"env.set": {"NUMBER": "1e5", "TEXT": text}, "data.eval": tmp_path / "rows.jsonl"}
    values["eval.max_prompts"] = 2
    shown = package.submit(write_recipe(tmp_path, model), set=values, priority=3).show()
    recipe = shown["recipe"]
    assert (shown["name"], shown["owner"], shown["priority"]) == ("007", "team-a", 3)
    assert (recipe["train"]["betas"], recipe["train"]["deterministic"]) == ([0.5, 0.25], True)
    assert recipe["env"]["set"] == {"NUMBER": "1e5", "TEXT": text}
    assert recipe["data"]["eval"] == [str(tmp_path / "rows.jsonl")]
    assert not (tmp_path / "unused").exists()

    cold_rlctl("keys", "rm", "team-a")
    with pytest.raises(package.Unreachable):
        failed.show()


def test_importing_it_is_light():
    loaded = "print(*sorted({name.partition('.')[0] for name in sys.modules}))"
    code = f"import sys, rlctl; {loaded}; rlctl.submit; {loaded}; import rlctl.daemon.api.service; {loaded}"
    bare, client, daemon = (set(line.split()) for line in python(code, os.environ).splitlines())
    assert "zmq" in client - bare and "pydantic" in daemon - client
    assert not daemon & {"torch", "ray", "transformers", "wandb", "tensorboard"}
