"""This home's own Ray head. It is started when a run first needs it, and outlives the daemon."""

import contextlib
import json
import secrets
import shutil
import site
import socket
import subprocess
import threading

import msgspec
import psutil

from rlctl import machine, processes
from rlctl.environment import SYSTEM, inherited, python
from rlctl.errors import RlctlError
from rlctl.paths import Home, write_whole
from rlctl.processes import CLUSTER_TAG

_WORKER_PORTS = range(10002, 20000)  # Ray refuses these for its head
_TRIES = 3


class _Head(msgspec.Struct, frozen=True):
    cpus: int
    gpus: list[str]
    port: int


class Cluster:
    def __init__(self, home: Home, cpus: int | None, gpus: list[str] | None) -> None:
        """What is not given is taken from the head that still runs, an earlier choice, or the machine."""
        self._home, self._record = home, home.ray / "head.json"
        self._temporary = home.sockets() / "ray"  # Ray opens its folder to everyone, so it goes inside ours
        self._lock = threading.Lock()
        head = self._running_head()
        chosen = json.loads(home.resources.read_bytes()) if home.resources.exists() else {}
        cpus, gpus = cpus or chosen.get("cpus"), gpus if gpus is not None else chosen.get("gpus")
        self._cpus = cpus or (head.cpus if head else machine.count_cpus())
        self._gpus = gpus if gpus is not None else head.gpus if head else machine.find_gpus()
        if head and (head.cpus, head.gpus) != (self._cpus, self._gpus):
            raise RlctlError(
                "daemon",
                f"its Ray still runs, with {head.cpus} cores and GPUs {head.gpus}",
                "Run `rlctl daemon stop --all` before changing them.",
            )
        write_whole(home.resources, json.dumps({"format": 1, "cpus": cpus, "gpus": gpus}).encode())
        self.capacity = machine.Slots(self._cpus, len(self._gpus))

    def _privacy(self) -> dict[str, str]:
        """What every Ray process needs in order to stay on loopback, report nothing, and admit only us."""
        return {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",  # a report that reporting is off is sent otherwise
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # 127.0.0.1 becomes the routable address otherwise
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self._home.ray / "token"),
            "RAY_TMPDIR": str(self._temporary.parent),
        }

    def is_running(self) -> bool:
        names = set()
        for process in processes.tagged(CLUSTER_TAG, str(self._home.root)):
            with contextlib.suppress(psutil.Error):
                names.add(process.name())
        return {"gcs_server", "raylet"} <= names

    def _running_head(self) -> _Head | None:
        if self._record.exists() and self.is_running():
            return msgspec.json.decode(self._record.read_bytes(), type=_Head)
        return None

    def ensure(self) -> dict[str, str]:
        """Start Ray unless it runs. Returns what a driver needs to join."""
        with self._lock:
            head = self._running_head() or self._start()
            return self._privacy() | {"RAY_ADDRESS": f"127.0.0.1:{head.port}"}

    def stop(self) -> None:
        with self._lock:
            self._end()

    def _end(self) -> None:
        """Not `ray stop`, which ends every Ray on the machine."""
        self._record.unlink(missing_ok=True)
        processes.end_tagged(CLUSTER_TAG, str(self._home.root))

    def _start(self) -> _Head:
        folder, temporary = self._home.ray, self._temporary
        folder.mkdir(mode=0o700, exist_ok=True)
        # Ray asks the cloud providers' metadata addresses where it runs, unless $HOME has this file.
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = inherited(*SYSTEM) | self._privacy()
        environment |= {
            "HOME": str(folder),
            "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with $HOME
            "CUDA_VISIBLE_DEVICES": ",".join(self._gpus),
            CLUSTER_TAG: str(self._home.root),
            "SPT_NOENV": "1",  # setting a process's title would otherwise overwrite the tag
            "RAY_enable_worker_prestart": "0",  # no run could use them: each has its own environment
            "RAY_prestart_worker_first_driver": "0",
        }
        log = folder / "start.log"
        for _ in range(_TRIES):  # another program can take the port between our look and Ray's
            self._end()
            for session in temporary.glob("session_2*"):
                shutil.rmtree(session, ignore_errors=True)
            write_whole(folder / "token", secrets.token_hex(32).encode(), mode=0o600)
            head = _Head(self._cpus, self._gpus, _free_port())
            options = {
                "node-ip-address": "127.0.0.1",
                "port": head.port,
                "num-cpus": head.cpus,
                "num-gpus": len(head.gpus),
                "temp-dir": temporary,
                "object-store-memory": 2**29,  # it carries token ids only
                "include-dashboard": "false",
                "include-log-monitor": "false",
                # 0 lets the system choose, so that two homes never want the same port.
                **dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0),
            }
            command = python(
                "ray.scripts.scripts", "start", "--head", "--no-monitor", "--disable-usage-stats"
            )
            command += [f"--{name}={value}" for name, value in options.items()]
            with log.open("wb") as output, contextlib.suppress(subprocess.SubprocessError):
                subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder,
                    env=environment,
                    start_new_session=True,
                    timeout=180,
                    check=True,
                )
                write_whole(self._record, msgspec.json.encode(head))
                return head
        self._end()
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise RlctlError("Ray", f"it did not start ({last_line})", f"See {log}, then `rlctl resume`.")


def _free_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _WORKER_PORTS:
            return port
