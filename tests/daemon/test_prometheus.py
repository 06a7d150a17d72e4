"""A real daemon's Prometheus metrics, read with the library's own parser."""

import math
import socket
import urllib.request
from contextlib import closing

import msgspec
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rlctl.config.schema.recovery import Recovery
from rlctl.daemon.api.prometheus import MAX_RUNS
from rlctl.daemon.scheduling.recovery import next_transition
from rlctl.daemon.store.writer import Store, open_database
from rlctl.run.events import Ended
from rlctl.system.resources import Demand, Slots
from tests.support.cli import free_port

pytestmark = pytest.mark.daemon
ODD_NAME = 'a"} 1\nrlctl_nodes{state="\\'


def scrape(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=60) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (sample.name, *(sample.labels[label] for label in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }


def listening(cli):
    daemon = psutil.Process(cli.json("daemon", "status")["pid"])
    return [tuple(one.laddr) for one in daemon.net_connections("inet") if one.status == psutil.CONN_LISTEN]


def add_runs(home, plan):
    """Many cancelled runs, and two runs that wait for GPUs after some attempts."""
    home.create()
    plan = msgspec.structs.replace(plan, demand=Demand(Slots(1, 8), nodes=2), steps=9)
    with closing(open_database(home.database)) as database, database.atomic():
        store = Store(database)
        histories = {f"old{number}": ([], ["cancelled"]) for number in range(MAX_RUNS)}
        histories["good"] = [0.25, 0.5], ["lost_worker", "hang", "preempted", "lost_node"]
        histories["diverged"] = [0.25, math.nan], ["preempted"]
        for id, (rewards, causes) in histories.items():
            store.add_run(home.runs / id, msgspec.structs.replace(plan, name=ODD_NAME), "owner")
            for step, reward in enumerate(rewards, 1):
                for name in ("reward/mean", "time/step"):
                    database.execute("insert into metrics values (?, ?, ?, ?)", [id, name, step, reward])
            store.update_summary(id)
            for cause in causes:
                end = Ended("cancelled") if cause == "cancelled" else Ended("queued", cause=cause)
                transition = next_transition(end, None, 0, Recovery())
                store.end_attempt(id, store.begin_attempt(id, []), transition, 1.0)


def test_the_daemon_serves_its_queue_devices_and_runs_on_loopback_until_it_is_told_not_to(cold_rlctl, plan):
    rlctl, port = cold_rlctl, free_port()
    add_runs(rlctl.home, plan)
    rlctl("daemon", "start", "--cpus=3", "--devices=", f"--prometheus={port}")
    with socket.create_connection(("127.0.0.1", port)) as stalled:
        stalled.sendall(b"GET /metr")
        found = scrape(port)
        rlctl("daemon", "stop")

    expected = {
        ("rlctl_runs", "queued"): 2,
        ("rlctl_runs", "cancelled"): MAX_RUNS,
        ("rlctl_runs", "running"): 0,
        ("rlctl_queue_devices", "gpu"): 32,
        ("rlctl_nodes", "ready"): 1,
        ("rlctl_devices", "cpu", socket.gethostname()): 3,
        ("rlctl_devices_used", "cpu", socket.gethostname()): 0,
    }
    of_run = {"running": 0, "step": 2, "steps": 9, "reward": 0.5, "restarts_total": 2, "preemptions_total": 1}
    expected |= {(f"rlctl_run_{name}", ODD_NAME, "good"): value for name, value in of_run.items()}
    assert {key: found.get(key) for key in expected} == expected
    assert found["rlctl_queue_wait_seconds",] > 0
    assert math.isnan(found["rlctl_run_reward", ODD_NAME, "diverged"])
    names = [name for name, *_ in found]
    assert (names.count("rlctl_run_step"), names.count("rlctl_run_reward")) == (MAX_RUNS, 2)

    with socket.create_server(("127.0.0.1", port)):  # the next daemon has the saved option
        rlctl.refuses("ls", at="daemon", naming=["--prometheus", port], status=3)
    rlctl("ls")
    assert listening(rlctl) == [("127.0.0.1", port)]
    rlctl("daemon", "stop")
    rlctl("daemon", "start", "--prometheus=")
    assert listening(rlctl) == []
