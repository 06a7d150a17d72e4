"""Chooses a process of a run and a moment, and kills the process at that moment."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness import rlctl
from rlctl.client.connection import Client
from rlctl.rpc import protocol, reports
from rlctl.run.folder import RunFolder
from rlctl.system import processes
from rlctl.system.paths import Home
from rlctl.system.warm import servers

SHARES = {
    **dict.fromkeys(("sampler", "trainer", "reward or tool", "driver", "checkpoint"), 4),
    **dict.fromkeys(("start-up", "proxy"), 2),
    **dict.fromkeys(("daemon", "ray", "fork server"), 1),
}
"""How often each kind of kill comes."""
SURVIVED = ("reward or tool", "daemon", "fork server")
"""The kinds after which the same workers go on."""
_LONGEST_TRAINING_SECONDS, _LONGEST_START_SECONDS = 0.6, 2.0
_PATIENCE_SECONDS = 300.0


@dataclass(frozen=True)
class Kill:
    kind: str
    at: float


def shuffled_kinds(chance: random.Random) -> Iterator[str]:
    kinds = [kind for kind, share in SHARES.items() for _ in range(share)]
    while True:
        yield from chance.sample(kinds, len(kinds))


def _command(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _lives(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return processes.is_alive(psutil.Process(pid))
    return False


class Victim:
    """A run that is watched for a moment to kill one of its processes."""

    def __init__(self, client: Client, id: str, chance: random.Random) -> None:
        self._client, self.id, self._chance = client, id, chance
        self._folder = RunFolder(Path(self._show().dir))
        self._doomed: list[int] = []
        """The workers of the last kill, if that kill ends them."""

    def _show(self) -> reports.RunDetail:
        return self._client.ask(protocol.GetRun(self.id))

    def _await(self, condition: Callable[[reports.RunDetail], bool]) -> reports.RunDetail | None:
        """Wait until the run meets a condition. Returns None if the run ends first."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (run := self._show()).active:
            if condition(run):
                return run
            assert time.monotonic() < deadline, rlctl("logs", self.id)[-4000:]
            time.sleep(0.05)
        return None

    def await_training(self) -> reports.RunDetail | None:
        def trains(run: reports.RunDetail) -> bool:
            pids = [worker.pid for worker in run.workers]
            return run.state == "running" and pids != self._doomed and all(map(_lives, pids))

        return self._await(trains)

    def kill(self, kind: str) -> Kill | None:
        """Kill a process of this kind, or return None if no moment came. `start-up` must follow `driver`."""
        if kind == "start-up":
            run = self._await(lambda run: run.state == "starting" or self._has_new_workers(run))
        else:
            run = self.await_training()
        if not run:
            return None
        longest = _LONGEST_START_SECONDS if kind == "start-up" else _LONGEST_TRAINING_SECONDS
        time.sleep(self._chance.uniform(0, longest))
        targets = self._targets(kind, run)
        while targets and all(map(processes.is_alive, targets)):
            if self._is_the_moment(kind, len(run.attempts)):
                return self._kill_now(kind, targets, run)
            time.sleep(0.002)
        return None

    def _has_new_workers(self, run: reports.RunDetail) -> bool:
        return run.state == "running" and [worker.pid for worker in run.workers] != self._doomed

    def _kill_now(self, kind: str, targets: list[psutil.Process], run: reports.RunDetail) -> Kill:
        kill = Kill(kind, time.time())
        for target in targets:
            with contextlib.suppress(psutil.NoSuchProcess):
                target.kill()
        if kind == "daemon":
            time.sleep(self._chance.uniform(0.1, 0.5))
            rlctl("daemon", "start")
        elif kind not in (*SURVIVED, "start-up"):
            self._doomed = [worker.pid for worker in run.workers]
        return kill

    def _targets(self, kind: str, run: reports.RunDetail) -> list[psutil.Process]:
        pick, home = self._chance.choice, Home.current()
        if kind == "checkpoint":
            kind = pick(["trainer", "driver"] * 4 + ["ray"])
        if kind == "daemon":
            return [psutil.Process(self._client.ask(protocol.GetStatus()).pid)]
        if kind == "fork server":
            return servers.running(home.sockets())
        if kind == "ray":
            names = pick([("/gcs_server",), ("/raylet",), ("/gcs_server", "/raylet")])
            ray = processes.tagged(processes.CLUSTER_TAG, str(home.ray))
            return [process for process in ray if _command(process).partition(" ")[0].endswith(names)]
        candidates = sorted(processes.tagged(processes.ATTEMPT_TAG, run.dir), key=lambda process: process.pid)
        if kind == "reward or tool":
            modules = "rlctl.engine.rewards.process", "rlctl.engine.rollout.tools.host"
            candidates = [
                process for process in candidates if any(module in _command(process) for module in modules)
            ]
        elif kind == "proxy":
            candidates = [process for process in candidates if "rlctl.engine.launch" in _command(process)]
        elif kind != "start-up":  # a native sampler lives in its trainer's process, and a teacher is a worker
            pids = [worker.pid for worker in run.workers if (worker.role == "driver") == (kind == "driver")]
            candidates = [process for process in candidates if process.pid in pids]
        return [pick(candidates)] if candidates else []

    def _is_the_moment(self, kind: str, attempt: int) -> bool:
        if kind == "checkpoint":
            return any(self._folder.checkpoints.glob("partial-*/*"))
        if phases := {"sampler": ("sample",), "trainer": ("train", "score")}.get(kind):
            return self._folder.heartbeat(attempt).read_text().startswith(phases)
        return True
