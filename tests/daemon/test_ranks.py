"""Two trainer processes under FSDP2, as Ray actors, against one process and the plain reference."""

import ipaddress
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import local, reference
from tests.support.cli import GATED_REWARD, Cli, Gate
from tests.support.recipes import write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance


def assert_on_loopback_only(rlctl):
    sockets = [
        (process.name(), connection) for process in rlctl.processes() for connection in connections(process)
    ]
    assert {"gcs_server", "raylet"} <= {
        name for name, connection in sockets if connection.status == psutil.CONN_LISTEN
    }
    for name, connection in sockets:
        for end in filter(None, (connection.laddr, connection.raddr)):
            assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, (name, connection)


def connections(process):
    try:
        return process.net_connections("inet")
    except psutil.NoSuchProcess:
        return []


def test_two_ranks_train_as_one_does_and_stay_on_loopback(rlctl, model, tmp_path):
    gate = Gate(tmp_path / "gate")
    # The ranks get different numbers of micro-batches, and the second step needs refreshed samplers.
    train = GRADIENT_IN_CHECKPOINT | {
        "steps": 2,
        "micro_batch_tokens": 60,
        "gradient_checkpointing": True,
        "eps": 1e-3,
    }
    tables = {"algorithm": {"kl_coef": 0.5}, "checkpoint": {"every_steps": 1}, "reward": gate.reward}
    tables["rollout"] = {"true_on_policy": True}
    recipe = write_recipe(tmp_path, model, GATED_REWARD, train=train, **tables)
    run = rlctl.queue(recipe, "resources.devices_per_node=2")
    gate.wait_until_held_at(1)
    shown = rlctl.reach(run, state="running")
    assert [worker["role"] for worker in shown["workers"]] == ["driver", "trainer", "trainer"]
    assert len({worker["pid"] for worker in shown["workers"]}) == 3
    assert_on_loopback_only(rlctl)
    gate.allow(2)
    rlctl("wait", run)

    samples, steps = rlctl.json("samples", run, "--step=1", "--tokens"), rlctl.json("metrics", run)
    sequences = [[segment["tokens"] for segment in sample["segments"]] for sample in samples]
    loss, gradients = reference.first_step(model, sequences, [sample["reward"] for sample in samples], 4)
    assert steps[0]["loss"] == pytest.approx(loss, abs=1e-5)
    assert distance(local.read_checkpoint(Path(shown["dir"]), 1, "exp_avg"), gradients) < 1e-4

    alone = local.run(recipe, "train.micro_batch_tokens=4096")
    assert [sample["response"] for sample in rlctl.json("samples", run)] == [
        sample.response for sample in alone.samples(2)
    ]
    assert (
        distance(local.read_checkpoint(Path(shown["dir"]), 2, "exp_avg"), alone.tensors(2, "exp_avg")) < 1e-3
    )
    for name in ("loss", "grad_norm", "kl"):
        assert steps[1][name] == pytest.approx(alone.metrics[2][name], rel=1e-3)
    assert steps[1]["kl"] > 0
    assert max(step["logprob_gap/max"] for step in steps) == 0


def test_no_process_of_ray_or_of_a_run_reaches_beyond_this_machine(rlctl, finished):
    """Ray's defaults ask cloud metadata addresses and report usage. This fails if a release gets round us."""
    notes = rlctl.notes.read_text()
    for watched in (
        "rlctl.daemon",
        "ray.scripts",
        "dashboard.py",
        "agent.py",
        "rlctl.system.warm.server",  # drivers and workers are forked from it, with the watchdog
        "rlctl.engine.workers.launch",
    ):
        assert watched in notes
    assert [line for line in notes.splitlines() if line.startswith("BLOCKED")] == []
    assert "ray.util.client.server" not in notes  # it would listen on a port that rlctl has no use for


def test_the_watchdog_notices_an_outside_address(tmp_path):
    rlctl = Cli(tmp_path)
    # Only the audit event is raised: no socket is opened.
    code = "import sys; sys.audit('socket.getaddrinfo', 'example.invalid', 80, 0, 0, 0)"
    subprocess.run([sys.executable, "-c", code], env=rlctl.environment, capture_output=True)
    assert "BLOCKED example.invalid" in rlctl.notes.read_text()
