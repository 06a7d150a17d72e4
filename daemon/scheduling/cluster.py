"""The Ray that runs go to, and its nodes.

It is this machine alone, started with the first run; or this home's own head, which nodes join; or a Ray that
someone else runs. It outlives the daemon.
"""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from rlctl.errors import RlctlError
from rlctl.system import daemon_settings, machine, ray_logs
from rlctl.system.daemon_settings import Settings
from rlctl.system.environment import inherited, matching, python
from rlctl.system.files import private_file, write_atomically
from rlctl.system.paths import Home
from rlctl.system.ray_node import TUNING, RayNode, privacy
from rlctl.system.resources import DeviceNames, Load, Node
from rlctl.system.warm import servers

log = logging.getLogger(__name__)

_TRIES = 3
_CENSUS_SECONDS = 90.0
_CENSUS_LOG_BYTES = 2**20
_MEASURE_SECONDS = 2.0


class _Head(msgspec.Struct, frozen=True):
    cpus: int
    gpus: list[str]
    host: str
    port: int
    npus: list[str] = []

    @property
    def devices(self) -> DeviceNames:
        return DeviceNames(self.gpus, self.npus)


class Cluster:
    def __init__(self, home: Home, chosen: Settings) -> None:
        """What was not chosen is taken from the head that still runs, or from the machine."""
        self._home, self._chosen = home, chosen
        self._record, self._token = home.ray / "head.json", home.ray / "token"
        self._own, self._lock = RayNode(home, head=True), threading.Lock()
        self.single_machine = not chosen.head and not chosen.ray
        running = self._running_head()
        cpus = chosen.cpus if chosen.cpus is not None else running.cpus if running else machine.count_cpus()
        if chosen.gpus is not None:
            devices = DeviceNames(chosen.gpus, chosen.npus)
        else:
            devices = running.devices if running else machine.find_devices()
        host, port = daemon_settings.split(chosen.head or f"127.0.0.1:{running.port if running else 0}")
        self._head = _Head(cpus, devices.gpus, host, port, devices.npus)
        if running and (chosen.ray or running != self._head):
            raise RlctlError(
                "daemon",
                f"its Ray still runs at {running.host}, with {running.cpus} cores and "
                + (f"NPUs {running.npus}" if running.npus else f"GPUs {running.gpus}"),
                "Run `rlctl daemon stop --all` before changing them.",
            )
        self.nodes: list[Node] | None = None
        """None while they are not known."""
        self.loads: dict[str, list[Load]] = {}
        """By the node's id, as they were last measured."""
        self._reported, self._measured_at = asyncio.Event(), -math.inf
        self._measuring: asyncio.Task[None] | None = None
        self._census: asyncio.subprocess.Process | None = None
        if self.single_machine:
            self.nodes = [Node(socket.gethostname(), devices.slots(cpus))]

    def is_running(self) -> bool:
        return self.nodes is not None if self._chosen.ray else self._own.is_running()

    def is_lost(self) -> bool:
        """Of another's Ray this is never sure, and its drivers find out for themselves."""
        return not self._chosen.ray and not self._own.is_running()

    async def catch_up(self) -> None:
        """Wait until `nodes` has what Ray knows now. The next report may have been made already."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                for _ in range(0 if self.single_machine else 2):
                    self._reported.clear()
                    await self._reported.wait()

    async def measure(self) -> None:
        """Only when somebody looks, and at most once a second."""
        if time.monotonic() - self._measured_at < 1:
            return
        self._measured_at = time.monotonic()
        if self.single_machine:
            if not self._measuring or self._measuring.done():
                self._measuring = asyncio.create_task(self._measure_here())
            # nvidia-smi can hang, and npu-smi can take seconds. A late answer serves the next look.
            await asyncio.wait([self._measuring], timeout=_MEASURE_SECONDS)
        elif self._census and self._census.stdin:
            self._census.stdin.write(b"\n")

    async def _measure_here(self) -> None:
        self.loads = {"": await asyncio.to_thread(machine.measure_loads)}

    def _running_head(self) -> _Head | None:
        if self._record.exists() and self._own.is_running():
            return msgspec.json.decode(self._record.read_bytes(), type=_Head)
        return None

    def ensure(self) -> dict[str, str]:
        """Start Ray unless it runs. Returns what a driver needs to join."""
        warm = {servers.FOLDER_VARIABLE: str(self._home.sockets())}
        if address := self._chosen.ray:
            token = Path(self._chosen.token_file) if self._chosen.token_file else None
            private = privacy(daemon_settings.split(address)[0], token)
            return matching("RAY_*") | private | {"RAY_ADDRESS": address} | warm
        with self._lock:
            head = self._running_head() or self._start()
        ray_logs.prune(self._home.sockets())
        own = {"RAY_ADDRESS": f"{head.host}:{head.port}", "RAY_TMPDIR": str(self._home.sockets())}
        return matching(TUNING) | privacy(head.host, self._token) | ray_logs.ROTATION | own | warm

    def stop(self) -> None:
        with self._lock:
            self._record.unlink(missing_ok=True)
            self._own.stop()
        servers.stop(self._home.sockets())

    def _start(self) -> _Head:
        self._home.ray.mkdir(mode=0o700, exist_ok=True)
        self._record.unlink(missing_ok=True)
        if not self._token.exists():  # it is kept, so that nodes can join again
            write_atomically(self._token, secrets.token_hex(32).encode(), mode=0o600)
        for tries in range(1, _TRIES + 1):  # another program can take the port between our look and Ray's
            head = self._head if self._chosen.head else msgspec.structs.replace(self._head, port=_free_port())
            with contextlib.suppress(*[RlctlError] * (tries < _TRIES)):
                self._own.start(head.host, self._token, head.cpus, head.devices, {"port": head.port})
                break
        write_atomically(self._record, msgspec.json.encode(head))
        return head

    async def keep_watch(self, on_change: Callable[[], None]) -> None:
        """Keep `nodes` up to date, and an own head running."""
        while not self.single_machine:
            try:
                await self._follow_census(await asyncio.to_thread(self.ensure), on_change)
            except (RlctlError, OSError, TimeoutError) as error:
                log.warning("the nodes are not known: %r", error)
            self.nodes = None
            on_change()
            await asyncio.sleep(1)

    async def _follow_census(self, ray: dict[str, str], on_change: Callable[[], None]) -> None:
        census_log = private_file(self._home.root / "census.log")
        os.truncate(census_log, 0)
        with census_log.open("ab") as output:
            self._census = census = await asyncio.create_subprocess_exec(
                *python("rlctl.engine.workers.node_monitor"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=output,
                env=inherited("*") | ray,
                limit=2**26,
            )
        assert census.stdout
        silent = 0
        try:
            while not self.is_lost() and silent < _CENSUS_SECONDS:
                with contextlib.suppress(FileNotFoundError):
                    if census_log.stat().st_size > _CENSUS_LOG_BYTES:
                        os.truncate(census_log, 0)
                try:
                    line, silent = await asyncio.wait_for(census.stdout.readline(), 1), 0
                except TimeoutError:
                    silent += 1
                    continue
                if not line.endswith(b"\n"):
                    return
                present, self.loads = msgspec.json.decode(line, type=tuple[list[Node], dict[str, list[Load]]])
                if (nodes := named(present, self.nodes or [])) != self.nodes:
                    self.nodes = nodes
                    on_change()
                self._reported.set()
        finally:
            self._census = None
            with contextlib.suppress(ProcessLookupError):
                census.kill()
            await census.wait()


def named(nodes: list[Node], before: list[Node]) -> list[Node]:
    """One node to a name. One whose name is taken gets a part of its id, and the dead give way."""
    known = {node.id: node.name for node in before if node.alive}
    found: dict[str, Node] = {}
    for node in sorted(nodes, key=lambda node: (not node.alive, node.id not in known, node.id)):
        name = known.get(node.id, node.name)
        if name in found and node.alive:
            name = f"{name}-{node.id[:6]}"
        found.setdefault(name, msgspec.structs.replace(node, name=name))
    return [found[name] for name in sorted(found)]


def _free_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in daemon_settings.RAY_WORKER_PORTS:
            return port
