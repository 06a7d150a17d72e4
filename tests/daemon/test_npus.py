"""A real daemon and a real Ray, with NPUs that a script declares and a stand-in for torch_npu."""

import asyncio
import json
import os
import re
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from rlctl.client.connection import Client
from rlctl.daemon.scheduling.cluster import Cluster
from rlctl.daemon.scheduling.nodes import Nodes
from rlctl.daemon.store.writer import Store, open_database
from rlctl.rpc import protocol
from rlctl.run.events import Worker
from rlctl.system import machine
from rlctl.system.daemon_settings import Settings
from rlctl.system.paths import Home
from rlctl.system.resources import Load, Node, Slots
from tests.support import npus, servers
from tests.support.cli import Cli, run_job_here, until
from tests.support.hosts import Network
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names

TELLING_REWARD = """
    import os, zlib

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        print("the reward sees", [os.environ.get("ASCEND_RT_VISIBLE_DEVICES")])
        return zlib.crc32(solution_str.encode()) % 100 / 100
"""


def on_ascend(cli, folder):
    """Put the command line on a machine with two cards of two chips."""
    cli.environment |= npus.machine_with(npus.TWO_CHIP_CARDS, folder)
    cli.environment.pop("ASCEND_RT_VISIBLE_DEVICES", None)
    return cli


@pytest.fixture
def ascend(cold_rlctl, tmp_path):
    return on_ascend(cold_rlctl, tmp_path)


def test_each_trainer_gets_its_own_of_the_chosen_npus_and_the_runs_variables(ascend, model, tmp_path):
    ascend("daemon", "start", "--cpus=2", "--devices=3,1")
    assert_names(ascend("daemon", "status").stdout.partition("NPUs")[2], "2 of 2")
    train = {"deterministic": True}
    resources = {"accelerator": "auto", "devices_per_node": 2}
    env = {"set": {"OMP_DISPLAY_ENV": "VERBOSE"}}  # OpenMP then reports its settings as torch loads it
    recipe = write_recipe(tmp_path, model, TELLING_REWARD, train=train, resources=resources, env=env)
    shell = {
        "PYTHONPATH": os.pathsep.join([ascend.environment["PYTHONPATH"], str(npus.STAND_IN)]),
        "ASCEND_TEST_NOTES": str(notes := tmp_path / "notes"),
        "ASCEND_RT_VISIBLE_DEVICES": "0,2",
        "ATB_HOME_PATH": "/opt/atb",
    }
    run = ascend.submit(recipe, env=shell)
    assert ascend("nodes").stdout.split()[-5:] == ["2/2", "-", "2/2", "0", run]
    assert ascend.json("wait", run)["checkpoints"] == [1]

    trainers = {}
    for pid, call, value in map(json.loads, notes.read_text().splitlines()):
        trainers.setdefault(pid, {})[call] = value
    assert sorted(trainer["environment"]["ASCEND_RT_VISIBLE_DEVICES"] for trainer in trainers.values()) == [
        "1",
        "3",
    ]
    for trainer in trainers.values():
        assert (trainer["device"], trainer["collectives"]) == ("npu:0", "cpu:gloo,npu:hccl")
        assert (
            trainer["environment"].items()
            >= {"ATB_HOME_PATH": "/opt/atb", "HCCL_DETERMINISTIC": "true"}.items()
        )
    logs = ascend("logs", run).stdout
    assert "the reward sees ['']" in logs and "2 x Ascend910B3" in logs
    printed = Path(ascend.show(run)["dir"], "attempts/1/trainer-0.out").read_text()
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", printed)) == {"1000"}


def test_a_split_server_sees_the_npus_of_the_trainers_that_it_borrows_or_its_own(ascend, model, tmp_path):
    replay = servers.replaying(servers.RECORDED / "vllm-qwen3.json.gz", tmp_path)
    (python := tmp_path / "noting").write_text(
        f'#!/bin/sh\n[ "$2" = -c ] && echo 0.33 && exit\n'
        f'echo "$ASCEND_RT_VISIBLE_DEVICES $*" >> {tmp_path}/starts; exec {replay} "$@"\n'
    )
    python.chmod(0o700)
    split = {"engine": "vllm", "python": str(python), "tensor_parallel": 2}
    tables = {
        "algorithm": {"type": "distill", "divergence": "k3", "task_rewards": True},
        "resources": {"accelerator": "npu", "devices_per_node": 2},
        "teacher": [split | {"path": str(model), "devices_per_node": 2}],
    }
    shell = {
        "PYTHONPATH": os.pathsep.join([ascend.environment["PYTHONPATH"], str(npus.STAND_IN)]),
        "ASCEND_TEST_NOTES": str(notes := tmp_path / "notes"),
    }
    ascend("daemon", "start", "--cpus=4")
    run = ascend.submit(write_recipe(tmp_path, model, rollout=split, **tables), env=shell)
    assert "it was not recorded" in ascend.json("wait", run, status=1)["reason"]  # says the replay's server

    noted = [json.loads(line)[1:] for line in notes.read_text().splitlines()]
    trainers = {value["ASCEND_RT_VISIBLE_DEVICES"] for call, value in noted if call == "environment"}
    starts = [line.split() for line in (tmp_path / "starts").read_text().splitlines()]
    assert {"--enable-sleep-mode" in words: words[0] for words in starts} == {
        True: ",".join(sorted(trainers)),
        False: ",".join(sorted(set("0123") - trainers)),
    }
    assert len(trainers) == 2 and all('--additional-config={"weight_nz_mode":' in words for words in starts)


def test_check_finds_the_npus_with_no_daemon_and_asks_for_torch_npu(model, tmp_path, monkeypatch):
    monkeypatch.setattr("rlctl.client.staging.run_job", run_job_here)
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    rlctl = on_ascend(Cli(tmp_path), tmp_path)
    recipe = write_recipe(tmp_path, model, resources={"accelerator": "npu"})
    rlctl.refuses(
        "check", recipe, "--set=resources.devices_per_node=5", at="resources", naming=["NPUs", 5, 4]
    )
    rlctl.refuses("check", recipe, at="resources.accelerator", naming=["torch_npu"])


@pytest.mark.daemon
@pytest.mark.namespaces
def test_nodes_offer_ray_only_the_npus_that_they_were_given(tmp_path):
    rlctl = on_ascend(Cli(tmp_path), tmp_path)
    # Ray's own count asks this module of CANN's.
    Path(rlctl.mark, "acl.py").write_text(
        "class rt: get_device_count = lambda: (4, 0)\nget_soc_name = lambda: 'Ascend910_9391'\n"
    )
    with Network() as network, Client(rlctl.home) as client:
        head, other = network.host("a"), network.host("b")
        rlctl.prefix = head.prefix
        rlctl("daemon", "start", f"--head={head.address}", "--cpus=1", "--devices=")
        assert [node["total"]["npus"] for node in rlctl.json("nodes")] == [0]
        rlctl.prefix, token = other.prefix, f"--token-file={rlctl.home.ray / 'token'}"
        joined = rlctl.start("join", head.address, token, "--cpus=1", "--devices=2,3")
        assert_names(joined.stderr.readline(), other.name, other.address)

        (lent,) = until(
            lambda: [node for node in client.ask(protocol.ListNodes(loads=True))[1:] if node.loads]
        )
        assert lent.total == Slots(1, 0, 2)
        assert lent.loads[-1] == Load("npu:3", "Ascend 910", 0.4, 4 * 2**30, 64 * 2**30)
        raylets = [process.environ() for process in rlctl.processes() if process.name() == "raylet"]
        assert sorted(variables["ASCEND_RT_VISIBLE_DEVICES"] for variables in raylets) == ["", "2,3"]


def test_a_daemon_started_on_demand_keeps_to_the_visible_npus_and_has_canns_paths(ascend):
    shell = {"ASCEND_RT_VISIBLE_DEVICES": "0,1,3", "ASCEND_HOME_PATH": "/opt/cann", "VLLM_API_KEY": "private"}
    assert ascend.json("nodes", env=shell)[0]["total"]["npus"] == 3
    own = psutil.Process(ascend.json("daemon", "status")["pid"]).environ()
    assert (own["ASCEND_HOME_PATH"], own.get("VLLM_API_KEY")) == ("/opt/cann", None)


@pytest.mark.parametrize(("stored", "count"), [("null", 2), ("[]", 0)])
def test_settings_that_name_no_npus_leave_them_out_only_if_devices_were_chosen(
    stored, count, tmp_path, monkeypatch
):
    monkeypatch.setattr(machine, "find_npus", lambda: ["0", "1"])
    (path := tmp_path / "settings.json").write_text(f'{{"format": 1, "cpus": 1, "gpus": {stored}}}')
    assert Cluster(Home(tmp_path), Settings.read(path)).nodes[0].total.npus == count


async def test_loads_that_come_late_are_kept_for_the_next_look(tmp_path, monkeypatch):
    answered, loads = threading.Event(), [Load("npu:0", "", 1, 1, 2)]
    monkeypatch.setattr("rlctl.daemon.scheduling.cluster._MEASURE_SECONDS", 0.01)
    monkeypatch.setattr(machine, "measure_loads", lambda: answered.wait(60) and loads)
    cluster = Cluster(Home(tmp_path), Settings(gpus=[]))
    await cluster.measure_loads()
    assert cluster.loads == {}
    answered.set()
    await asyncio.to_thread(until, lambda: cluster.loads == {"": loads}, 60)


def test_an_npus_holder_is_reported_under_the_name_of_its_load(plan, tmp_path):
    store, present = Store(open_database(tmp_path / "db")), [Node("n", Slots(2, 0, 4))]
    store.add_run(tmp_path / "run", plan, "owner")
    store.begin_attempt("run", present)
    workers = [Worker("driver", "n", 1), Worker("trainer", "n", 2, 0, "3")]
    store.db.execute("update runs set state = 'running', npus = 1")
    store.db.execute("update attempts set workers = ?", [msgspec.json.encode(workers)])
    (report,) = Nodes(store.db, SimpleNamespace(nodes=present, loads={}, single_machine=False)).report([])
    assert report.holders == {"npu:3": "run"}
