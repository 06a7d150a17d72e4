"""Serves the daemon's Prometheus metrics: the queue, the devices, and each recent run's progress.

Scrapers are served by threads that read the database through connections of their own. The event loop only
lists the nodes for them, so a slow scraper delays nothing.
"""

import asyncio
import math
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import get_args

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rlctl.errors import RlctlError
from rlctl.rpc.reports import NodeReport
from rlctl.run.events import State
from rlctl.system import daemon_settings

MAX_RUNS = 500
"""The most runs that have series of their own. Runs that hold devices come first."""
_RECENT_SECONDS = 3600.0  # for which a run that is paused or has ended keeps its series
_TIMEOUT_SECONDS = 10.0
_KINDS = ("cpu", "gpu", "npu")
_RUNS = """select id, name, state, step, steps, reward,
        exists (select 1 from metrics where run = id and metrics.name = 'reward/mean'),
        (select count(*) from attempts where run = id and outcome = 'failed' and cause != 'preempted'
            and number < last),
        (select count(*) from attempts where run = id and cause = 'preempted')
    from (
        select *, (select max(number) from attempts where run = id) as last from runs
        where state in ('starting', 'running', 'queued') or changed_at > ?
    ) as recent
    where last not null order by state in ('starting', 'running') desc, changed_at desc limit ?"""


class _DaemonCollector(Collector):
    def __init__(self, database: Path, list_nodes: Callable[[], list[NodeReport]]) -> None:
        self._database, self._list_nodes = database, list_nodes
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        async def list_nodes() -> list[NodeReport]:
            return self._list_nodes()

        nodes = asyncio.run_coroutine_threadsafe(list_nodes(), self._loop).result(_TIMEOUT_SECONDS)
        with closing(sqlite3.connect(f"{self._database.as_uri()}?mode=ro", uri=True)) as db:
            return iter([*_queue_metrics(db), *_node_metrics(nodes), *_run_metrics(db)])


def _queue_metrics(db: sqlite3.Connection) -> list[Metric]:
    runs = GaugeMetricFamily("rlctl_runs", "The runs in each state.", labels=["state"])
    counts = dict(db.execute("select state, count(*) from runs group by state"))
    for state in get_args(State):
        runs.add_metric([state], counts.get(state, 0))
    wanted = GaugeMetricFamily("rlctl_queue_devices", "What the queued runs ask for.", labels=["kind"])
    query = """select total(nodes * cpus), total(nodes * gpus), total(nodes * npus), min(changed_at)
        from runs where state = 'queued'"""
    *amounts, oldest = db.execute(query).fetchone()
    for kind, amount in zip(_KINDS, amounts, strict=True):
        wanted.add_metric([kind], amount)
    waited = time.time() - oldest if oldest else 0.0
    return [runs, wanted, GaugeMetricFamily("rlctl_queue_wait_seconds", "The longest wait so far.", waited)]


def _node_metrics(nodes: list[NodeReport]) -> list[Metric]:
    states = GaugeMetricFamily("rlctl_nodes", "The nodes in each state.", labels=["state"])
    for state in ("ready", "avoided", "drained", "lost"):
        states.add_metric([state], sum(node.state == state for node in nodes))
    total = GaugeMetricFamily("rlctl_devices", "What a node offers.", labels=["node", "kind"])
    used = GaugeMetricFamily("rlctl_devices_used", "What runs hold of a node.", labels=["node", "kind"])
    for node in nodes:
        for kind, offered, held in zip(_KINDS, node.total.counts, node.used.counts, strict=True):
            if offered and node.state != "lost":
                total.add_metric([node.name, kind], offered)
                used.add_metric([node.name, kind], held)
    return [states, total, used]


def _run_metrics(db: sqlite3.Connection) -> list[Metric]:
    labels = ["run", "name"]
    running = GaugeMetricFamily("rlctl_run_running", "1 while the run is running.", labels=labels)
    step = GaugeMetricFamily("rlctl_run_step", "The last finished step.", labels=labels)
    steps = GaugeMetricFamily("rlctl_run_steps", "The run's length in steps.", labels=labels)
    reward = GaugeMetricFamily("rlctl_run_reward", "The newest mean reward.", labels=labels)
    restarts = CounterMetricFamily("rlctl_run_restarts", "New attempts after a failed one.", labels=labels)
    preemptions = CounterMetricFamily("rlctl_run_preemptions", "Attempts that were preempted.", labels=labels)
    rows = db.execute(_RUNS, [time.time() - _RECENT_SECONDS, MAX_RUNS])
    for id, name, state, done, length, newest_reward, has_reward, restarted, preempted in rows:
        running.add_metric([id, name], int(state == "running"))
        step.add_metric([id, name], done)
        steps.add_metric([id, name], length)
        if has_reward:  # SQLite stores NaN as null
            reward.add_metric([id, name], math.nan if newest_reward is None else newest_reward)
        restarts.add_metric([id, name], restarted)
        preemptions.add_metric([id, name], preempted)
    return [running, step, steps, reward, restarts, preemptions]


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True


def serve_metrics(address: str, database: Path, list_nodes: Callable[[], list[NodeReport]]) -> None:
    """Serve the metrics at HOST:PORT until the process ends. `list_nodes` is called in this event loop."""

    class Handler(MetricsHandler):
        registry = CollectorRegistry()
        timeout = _TIMEOUT_SECONDS  # with the library's own server, a silent client keeps its thread forever

    Handler.registry.register(_DaemonCollector(database, list_nodes))
    try:
        server = _Server(daemon_settings.split(address), Handler)
    except OSError as error:
        fix = "Give an address of this machine and a free port, or turn the metrics off with --prometheus ''."
        raise RlctlError(f"--prometheus {address}", str(error), fix) from None
    threading.Thread(target=server.serve_forever, name="prometheus", daemon=True).start()
