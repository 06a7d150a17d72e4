"""Several nodes, someone else's Ray, a reboot and a full disk."""

import asyncio
import errno
import os
import signal
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from rlctl.config.schema.recovery import Recovery
from rlctl.daemon.scheduling.cluster import with_unique_names
from rlctl.daemon.scheduling.nodes import Nodes
from rlctl.daemon.scheduling.recovery import next_transition
from rlctl.daemon.store.writer import Store, open_database
from rlctl.rpc import protocol
from rlctl.run.events import Ended
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment
from rlctl.system.machine import memory_bytes
from rlctl.system.paths import Home
from rlctl.system.ray_node import RayNode
from rlctl.system.resources import Demand, DeviceNames, Node, Slots
from tests.support import local
from tests.support.cli import GATED_REWARD, Cli, Gate, free_port, pid_of, until, without_timings
from tests.support.hosts import Network
from tests.support.recipes import write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance
from tests.support.refusals import assert_names
from tests.support.worker_variables import note_worker_variables

# Ray takes about a minute to give up on a silent node.
IMPATIENT = {
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}


def command_line(host, folder):
    folder.mkdir()
    return Cli(folder, host.prefix)


def nodes_of(head, loads=False):
    return head.ask(protocol.ListNodes(loads))


def assert_two_nodes_with_samplers_train_one_model_and_one_node_goes_on(head, hosts, runs, model, folder):
    folder.mkdir()
    gate = Gate(folder / "gate")
    train = GRADIENT_IN_CHECKPOINT | {"steps": 3, "eps": 1e-3}
    tables = {
        "train": train,
        "checkpoint": {"every_steps": 1, "keep": 3},
        "rollout": {"true_on_policy": True},
    }
    recipe = write_recipe(folder, model, GATED_REWARD, reward=gate.reward, **tables)
    run = head.submit(recipe, "resources.nodes=2", "rollout.devices_per_node=1")
    gate.allow(1)
    gate.wait_until_held_at(2)
    _, *workers = head.reach(run, state="running")["workers"]
    places = [(worker["role"], worker["node"]) for worker in workers]
    assert places == [(role, host.name) for role in ("trainer", "sampler") for host in hosts]
    head.ask(protocol.Steer(run, "pause"))
    until((runs / run / "attempts" / "1" / "pause").exists)
    gate.allow(9)
    head.reach(run, state="paused", step=2)
    fork = head("fork", run, "--set=resources.nodes=1").stdout.strip()
    assert [len(attempt["nodes"]) for attempt in head.reach(fork, state="succeeded")["attempts"]] == [1]
    gaps = [step["logprob_gap/max"] for step in head.ask(protocol.GetMetrics(fork))]

    alone = local.run(recipe)
    assert gaps == [0, 0, 0]
    for step, run_folder, ranks in ((1, runs / run, 2), (2, runs / run, 2), (3, runs / fork, 1)):
        assert len([*run_folder.glob(f"checkpoints/*{step}/weights-*")]) == ranks
        gradient = local.read_checkpoint(run_folder, step, "exp_avg")  # with these betas, the first moment
        assert distance(gradient, alone.tensors(step, "exp_avg")) < 1e-3


@pytest.mark.daemon
@pytest.mark.namespaces
def test_a_run_on_two_nodes_loses_one_and_ends_on_its_replacement_as_an_unbroken_one(rlctl, model, tmp_path):
    """The nodes that are left then train another run, with samplers of their own."""
    gate, shared = Gate(tmp_path / "gate"), tmp_path / "shared"
    train = {"steps": 6, "sharding": "full"}  # which has the bits of two ranks on one node
    tables = {"train": train, "checkpoint": {"every_steps": 2}, "algorithm": {"kl_coef": 0.1}}
    recipe = write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, **tables)
    shared.mkdir()
    with Network() as network:
        first, second, third = (network.host(name) for name in "abc")
        head = command_line(first, tmp_path / "a")
        noted = note_worker_variables(head)
        options = "--cpus=2", f"--head={first.address}", f"--runs={shared}"
        head("daemon", "start", *options, env=IMPATIENT | {"UCX_NET_DEVICES": "mlx5_0:1"})
        head.refuses("submit", recipe, "--set=resources.nodes=2", at="resources", naming=["nodes", 2, 1])
        waiting = ["--set=resources.nodes=2", "--set=resources.accelerator=auto", "--wait-for-nodes"]
        submitted = head("submit", recipe, "--set=resources.cpus=1", *waiting)
        assert_names(submitted.stderr, "resources.accelerator", "CPU")
        run = submitted.stdout.strip()
        assert_names(head.reach(run, state="queued")["reason"], "join", 2, 1)

        def join(host):
            cli = command_line(host, tmp_path / host.name)
            token = f"--token-file={head.home.ray / 'token'}"
            own = {"LD_LIBRARY_PATH": "/opt/efa/lib", "UCX_NET_DEVICES": "mlx5_1:1"}
            joined = cli.start("join", first.address, "--cpus=2", token, env=own)
            assert_names(joined.stderr.readline(), first.address, host.name, host.address)
            return cli, joined

        def nodes():
            return {node.name: (node.state, node.used.cpus) for node in nodes_of(head)}

        second.sh(f"mount -t tmpfs none {shared}")
        lost = join(second)
        assert_names(head.reach(run, state="failed")["reason"], second.name, "storage", "--runs")
        second.sh(f"umount {shared}")
        gate.allow(3)
        head("resume", run)
        gate.wait_until_held_at(4)
        shown = head.reach(run, step=3, checkpoints=[2])
        assert [worker["node"] for worker in shown["workers"]] == [first.name, first.name, second.name]
        assert nodes() == {first.name: ("ready", 1), second.name: ("ready", 1)}
        # A forked worker has its node's libraries only if its fork server started with them.
        assert {
            variables["UCX_NET_DEVICES"]: at_start.get("LD_LIBRARY_PATH", "").endswith("/opt/efa/lib")
            for variables, at_start in noted()
        } == {"mlx5_0:1": False, "mlx5_1:1": True}

        memory = head.ask(protocol.GetRunEnvironment()).memory
        assert [node.host for node in memory] == [memory_bytes("cpu")] * 2
        plan = head.json("check", recipe, "--set=resources.nodes=2", "--set=train.sharding=auto")
        assert plan["layout"]["sharding"] == "hybrid"
        until(lambda: all(node.loads and node.loads[0].memory_used for node in nodes_of(head, loads=True)))

        second.cut_off()
        gate.allow(100)
        assert_names(head.reach(run, state="queued")["reason"], "join", 2, 1)
        assert nodes() == {first.name: ("ready", 0), second.name: ("lost", 0)}
        replacement = join(third)
        head.reach(run, state="succeeded")
        assert head.causes(run) == ["error", "lost_node", ""]
        assert head.show(run)["attempts"][-1]["nodes"] == [first.name, third.name]
        metrics = head.ask(protocol.GetMetrics(run))

        assert_two_nodes_with_samplers_train_one_model_and_one_node_goes_on(
            head, (first, third), shared, model, tmp_path / "samplers"
        )

        for cli, joined in (lost, replacement):
            psutil.Process(joined.pid).children()[0].send_signal(signal.SIGTERM)
            assert joined.wait(60) == 0
            assert cli.processes() == []
        head.close()
        assert head.processes() == []

    unbroken = rlctl.queue(recipe, "resources.devices_per_node=2")
    folder = Path(rlctl.json("wait", unbroken)["dir"])
    assert without_timings(metrics) == without_timings(rlctl.json("metrics", unbroken))
    assert distance(local.read_checkpoint(shared / run, 6), local.read_checkpoint(folder, 6)) == 0


@pytest.mark.daemon
@pytest.mark.namespaces
def test_a_full_disk_pauses_a_run_and_after_a_reboot_it_goes_on_by_itself(model, tmp_path):
    gate, disk = Gate(tmp_path / "gate"), tmp_path / "disk"
    tables = {"train": {"steps": 5}, "checkpoint": {"every_steps": 1, "keep": 1}, "resources": {"cpus": 1}}
    recipe = write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, **tables)
    disk.mkdir()
    with Network() as network:
        network.sh(f"mount -t tmpfs -o size=16m none {disk}")
        machine = network.host("before")
        rlctl = command_line(machine, tmp_path / "cli")
        rlctl("daemon", "start", f"--runs={disk}")
        gate.allow(1)
        run = rlctl.submit(recipe)
        rlctl.reach(run, checkpoints=[1])
        machine.sh(f"head -c 16m /dev/zero > {disk}/filler 2> /dev/null || truncate -s -200K {disk}/filler")
        gate.allow(100)
        shown = rlctl.json("wait", run, status=1)
        assert (shown["state"], shown["checkpoints"], rlctl.causes(run)) == ("paused", [1], ["disk_full"])
        # The checkpoint fills the disk in the background, so it or the journal may be the first to find out.
        assert_names(shown["reason"], os.strerror(errno.ENOSPC), "rlctl prune")

        machine.sh(f"rm {disk}/filler")
        gate.close()
        gate.allow(2)
        rlctl("resume", run)
        rlctl.reach(run, checkpoints=[3])
        machine.power_off()
        assert rlctl.processes() == []
        gate.allow(100)
        rlctl.prefix = network.host("after").prefix
        rlctl("daemon", "start")
        rlctl("wait", run)
        assert rlctl.causes(run) == ["disk_full", "lost_ray", ""]
        expected = [{"step": step} | values for step, values in local.run(recipe).metrics.items()]
        assert without_timings(rlctl.json("metrics", run)) == without_timings(expected)


def test_someone_elses_ray_with_npus_is_used_drained_and_left_running(
    cold_rlctl, model, tmp_path, monkeypatch
):
    rlctl, gate, token, port = cold_rlctl, Gate(tmp_path / "gate"), tmp_path / "token", free_port()
    token.write_text("a-token-of-theirs")
    monkeypatch.setenv("PYTHONPATH", rlctl.environment["PYTHONPATH"])
    noted = note_worker_variables(rlctl)
    of_the_node = {"FI_PROVIDER": "efa", "NCCL_IB_HCA": "mlx5", "LD_LIBRARY_PATH": "/node/lib"}
    of_the_node |= {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1"}
    for name, value in of_the_node.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("rlctl.system.ray_node.RAY_SETTINGS", "RAY_*")
    rlctl.environment |= {"FI_PROVIDER": "tcp", "UCX_TLS": "rc", "LD_LIBRARY_PATH": "/run/lib"}
    theirs = RayNode(Home(tmp_path / "theirs"), head=True)
    theirs.start("127.0.0.1", token, 2, DeviceNames(npus=["0", "1"]), {"port": port})
    try:
        rlctl("daemon", "start", f"--ray=127.0.0.1:{port}", f"--token-file={token}")
        (node,) = rlctl.json("nodes")
        assert (node["name"], node["total"]) == (socket.gethostname(), {"cpus": 2, "gpus": 0, "npus": 2})

        # The NPUs are only declared, so this run holds one and computes on the CPU.
        tables = {"train": {"steps": 9}, "env": {"set": {"NCCL_IB_HCA": "none"}}}
        folder = local.stage(write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, **tables))
        plan = msgspec.structs.replace(Plan.read(folder.plan), demand=Demand(Slots(1, 0, 1)))
        folder.plan.write_bytes(msgspec.json.encode(plan))
        with rlctl.shell():
            Environment.capture(plan.recipe.env.set, ()).write(folder.environment)
        (run,) = rlctl.ask(protocol.Submit([str(folder.root)]))
        gate.wait_until_held_at(1)
        trainer = psutil.Process(pid_of(rlctl.reach(run.id, state="running"), "trainer"))
        assert trainer.ppid() in [process.pid for process in rlctl.processes() if process.name() == "raylet"]
        assert rlctl("nodes").stdout.split()[-7:] == ["127.0.0.1", "ready", "1/2", "-", "1/2", "0", run.id]
        ((variables, at_start),) = noted()
        assert variables["ASCEND_RT_VISIBLE_DEVICES"] in ("0", "1")
        assert at_start["LD_LIBRARY_PATH"] == variables["LD_LIBRARY_PATH"] == "/run/lib:/node/lib"
        assert [variables[name] for name in ("NCCL_IB_HCA", "FI_PROVIDER", "UCX_TLS")] == [
            "none",
            "efa",
            "rc",
        ]
        assert variables["HCCL_CONNECT_TIMEOUT"] == "7200"
        assert int(trainer.parent().environ()["RAY_worker_register_timeout_seconds"]) >= 60  # Ray's default

        rlctl.refuses("nodes", "drain", "nowhere", at="nowhere", naming=["rlctl nodes"])
        rlctl("nodes", "drain", node["name"])
        until(folder.pause_request(1).exists)
        gate.allow(100)
        shown = rlctl.reach(run.id, state="queued", checkpoints=[1])
        assert rlctl.causes(run.id) == ["preempted"]
        assert_names(shown["attempts"][0]["reason"], node["name"], "drain")
        assert rlctl.json("nodes")[0]["state"] == "drained"
        rlctl("nodes", "undrain", node["name"])
        assert rlctl.json("show", run.id)["state"] == "starting"
        rlctl.close()
        assert theirs.is_running()
    finally:
        theirs.stop()


def test_a_node_is_avoided_after_three_faults_in_a_day_until_it_is_forgiven(plan, tmp_path):
    store, present = Store(open_database(tmp_path / "db")), [Node("bad", Slots(1)), Node("good", Slots(1))]
    store.add_run(tmp_path / "run", plan, "owner")
    nodes, avoided = Nodes(store.db, SimpleNamespace(nodes=present, loads={}, single_machine=False)), []
    for age in (90_000, 30, 20, 10):
        fault = next_transition(Ended("queued", cause="lost_worker", node="bad"), None, 0, Recovery())
        store.end_attempt("run", store.begin_attempt("run", present), fault, time.time() - age)
        avoided.append([machine.name for machine in nodes.machines() if machine.avoided])
    assert avoided == [[], [], [], ["bad"]]
    asyncio.run(nodes.drain("bad", undo=True))
    assert [report.state for report in nodes.report([])] == ["ready", "ready"]


def test_a_node_keeps_its_name_when_another_joins_under_it():
    first, second = (Node("a", Slots(1), id=id) for id in ("999999xx", "111111xx"))
    dead = Node("a", Slots(1), id="000000xx", alive=False)
    found = with_unique_names([dead, second, first], with_unique_names([first], []))
    assert [(node.name, node.id) for node in found] == [("a", first.id), ("a-111111", second.id)]


@pytest.mark.parametrize(
    ("arguments", "place", "values"),
    [
        (["daemon", "start", "--head=127.0.0.1:10005"], "--head", ["127.0.0.1:10005", 10002, 19999]),
        (["daemon", "start", "--head=0.0.0.0"], "--head", ["0.0.0.0", "Ray"]),
        (["daemon", "start", "--head=127.0.0.1", "--ray=127.0.0.1"], "--ray", ["--head"]),
        (["daemon", "start", "--ray=127.0.0.1", "--cpus=1"], "--ray", ["--cpus"]),
        (["daemon", "start", "--listen=tcp://x"], "--listen", ["tcp://x", "HOST:PORT"]),
        (["daemon", "start", "--prometheus=localhost"], "--prometheus", ["localhost", "PORT"]),
        (["daemon", "start", "--prometheus=99999"], "--prometheus", [99999]),
        (["join", "127.0.0.1", "--token-file=/no/such"], "--token-file", ["/no/such"]),
        (["join", "127.0.0.1", "--token-file=/no/such", "--name=a,b=c"], "--name", ["a,b=c"]),
    ],
)
def test_a_cluster_that_cannot_work_is_refused_before_anything_starts(arguments, place, values, tmp_path):
    rlctl = Cli(tmp_path)
    rlctl.refuses(*arguments, at=place, naming=values)
    assert rlctl.processes() == []
