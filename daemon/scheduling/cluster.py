"""Starts or finds the Ray cluster, which outlives the daemon, and monitors its nodes.

The cluster is this machine alone, started with the first run; or this home's head, which other nodes join; or
an external Ray that someone else runs.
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
from rlctl.system.ray_node import RAY_SETTINGS, RayNode, privacy_variables
from rlctl.system.resources import DeviceNames, Load, Node
from rlctl.system.warm import servers

log = logging.getLogger(__name__)

_START_TRIES = 3
_MONITOR_TIMEOUT_SECONDS = 90.0
_MONITOR_LOG_BYTES = 2**20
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
    def __init__(self, home: Home, settings: Settings) -> None:
        """Whatever the settings leave open is taken from the head that still runs, or from the machine."""
        self._home = home
        self._settings = settings
        self._head_file = home.ray / "head.json"
        self._token = home.ray / "token"
        self._ray_node = RayNode(home, head=True)
        self._lock = threading.Lock()
        self.single_machine = not settings.head and not settings.ray
        running = self._running_head()
        self._head = _wanted_head(settings, running)
        if running and (settings.ray or running != self._head):
            devices = f"NPUs {running.npus}" if running.npus else f"GPUs {running.gpus}"
            cause = f"its Ray still runs at {running.host}, with {running.cpus} cores and {devices}"
            raise RlctlError("daemon", cause, "Run `rlctl daemon stop --all` before changing them.")
        self.nodes: list[Node] | None = None
        """The cluster's nodes, or None while they are not known."""
        self.loads: dict[str, list[Load]] = {}
        """The last measured device loads, by node id."""
        self._reported = asyncio.Event()
        self._measured_at = -math.inf
        self._measuring: asyncio.Task[None] | None = None
        self._monitor: asyncio.subprocess.Process | None = None
        if self.single_machine:
            self.nodes = [Node(socket.gethostname(), self._head.devices.slots(self._head.cpus))]

    def is_running(self) -> bool:
        return self.nodes is not None if self._settings.ray else self._ray_node.is_running()

    def is_lost(self) -> bool:
        """Return whether this home's Ray is down. Only drivers can find that out about an external Ray."""
        return not self._settings.ray and not self._ray_node.is_running()

    async def refresh_nodes(self) -> None:
        """Wait until `nodes` is current. That takes two reports, since the next may already be written."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                for _ in range(0 if self.single_machine else 2):
                    self._reported.clear()
                    await self._reported.wait()

    async def measure_loads(self) -> None:
        """Measure the device loads, at most once a second. This happens only on request."""
        if time.monotonic() - self._measured_at < 1:
            return
        self._measured_at = time.monotonic()
        if self.single_machine:
            if not self._measuring or self._measuring.done():
                self._measuring = asyncio.create_task(self._measure_local_loads())
            # nvidia-smi can hang, and npu-smi can take seconds. A late result serves the next request.
            await asyncio.wait([self._measuring], timeout=_MEASURE_SECONDS)
        elif self._monitor and self._monitor.stdin:
            self._monitor.stdin.write(b"\n")

    async def _measure_local_loads(self) -> None:
        self.loads = {"": await asyncio.to_thread(machine.measure_loads)}

    def _running_head(self) -> _Head | None:
        if self._head_file.exists() and self._ray_node.is_running():
            return msgspec.json.decode(self._head_file.read_bytes(), type=_Head)
        return None

    def ensure_running(self) -> dict[str, str]:
        """Start Ray unless it is running, and return the variables that a driver needs to join it."""
        warm = {servers.FOLDER_VARIABLE: str(self._home.sockets())}
        if address := self._settings.ray:
            token = Path(self._settings.token_file) if self._settings.token_file else None
            private = privacy_variables(daemon_settings.split(address)[0], token)
            return matching("RAY_*") | private | {"RAY_ADDRESS": address} | warm
        with self._lock:
            head = self._running_head() or self._start()
        ray_logs.prune(self._home.sockets())
        head_variables = {"RAY_ADDRESS": f"{head.host}:{head.port}", "RAY_TMPDIR": str(self._home.sockets())}
        return (
            matching(RAY_SETTINGS)
            | privacy_variables(head.host, self._token)
            | ray_logs.ROTATION
            | head_variables
            | warm
        )

    def stop(self) -> None:
        with self._lock:
            self._head_file.unlink(missing_ok=True)
            self._ray_node.stop()
        servers.stop(self._home.sockets())

    def _start(self) -> _Head:
        self._home.ray.mkdir(mode=0o700, exist_ok=True)
        self._head_file.unlink(missing_ok=True)
        if not self._token.exists():  # the token is kept, so that nodes can rejoin
            write_atomically(self._token, secrets.token_hex(32).encode(), mode=0o600)
        head = self._head
        for tries in range(1, _START_TRIES + 1):  # another program can take the port before Ray binds it
            if not self._settings.head:
                head = msgspec.structs.replace(head, port=_free_port())
            try:
                self._ray_node.start(head.host, self._token, head.cpus, head.devices, {"port": head.port})
                break
            except RlctlError:
                if tries == _START_TRIES:
                    raise
        write_atomically(self._head_file, msgspec.json.encode(head))
        return head

    async def monitor_nodes(self, on_change: Callable[[], None]) -> None:
        """Keep `nodes` up to date, and keep this home's head running."""
        while not self.single_machine:
            try:
                await self._read_node_monitor(await asyncio.to_thread(self.ensure_running), on_change)
            except (RlctlError, OSError, TimeoutError) as error:
                log.warning("the nodes are not known: %r", error)
            self.nodes = None
            on_change()
            await asyncio.sleep(1)

    async def _read_node_monitor(self, ray_variables: dict[str, str], on_change: Callable[[], None]) -> None:
        """Start the node monitor, and read its reports until it exits or falls silent, or Ray is lost."""
        monitor_log = private_file(self._home.root / "census.log")
        os.truncate(monitor_log, 0)
        with monitor_log.open("ab") as output:
            self._monitor = monitor = await asyncio.create_subprocess_exec(
                *python("rlctl.engine.workers.node_monitor"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=output,
                env=inherited("*") | ray_variables,
                limit=2**26,
            )
        assert monitor.stdout
        silent_seconds = 0
        try:
            while not self.is_lost() and silent_seconds < _MONITOR_TIMEOUT_SECONDS:
                with contextlib.suppress(FileNotFoundError):
                    if monitor_log.stat().st_size > _MONITOR_LOG_BYTES:
                        os.truncate(monitor_log, 0)
                try:
                    async with asyncio.timeout(1):
                        line = await monitor.stdout.readline()
                except TimeoutError:
                    silent_seconds += 1
                    continue
                if not line.endswith(b"\n"):
                    return
                silent_seconds = 0
                nodes, self.loads = msgspec.json.decode(line, type=tuple[list[Node], dict[str, list[Load]]])
                nodes = with_unique_names(nodes, self.nodes or [])
                if nodes != self.nodes:
                    self.nodes = nodes
                    on_change()
                self._reported.set()
        finally:
            self._monitor = None
            with contextlib.suppress(ProcessLookupError):
                monitor.kill()
            await monitor.wait()


def with_unique_names(nodes: list[Node], before: list[Node]) -> list[Node]:
    """Resolve clashes of names: a live node gets a part of its id appended, and a dead node is dropped."""
    known = {node.id: node.name for node in before if node.alive}
    by_name: dict[str, Node] = {}
    for node in sorted(nodes, key=lambda node: (not node.alive, node.id not in known, node.id)):
        name = known.get(node.id, node.name)
        if name in by_name and node.alive:
            name = f"{name}-{node.id[:6]}"
        by_name.setdefault(name, msgspec.structs.replace(node, name=name))
    return [by_name[name] for name in sorted(by_name)]


def _wanted_head(settings: Settings, running: _Head | None) -> _Head:
    cpus = settings.cpus
    if cpus is None:
        cpus = running.cpus if running else machine.count_cpus()
    if settings.gpus is None:
        devices = running.devices if running else machine.find_devices()
    else:
        devices = DeviceNames(settings.gpus, settings.npus)
    host, port = daemon_settings.split(settings.head or f"127.0.0.1:{running.port if running else 0}")
    return _Head(cpus, devices.gpus, host, port, devices.npus)


def _free_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in daemon_settings.RAY_WORKER_PORTS:
            return port
