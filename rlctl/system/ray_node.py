"""Starts and stops Ray, privately, and without touching the Ray processes of another home."""

import contextlib
import json
import shutil
import site
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from rlctl.errors import RlctlError
from rlctl.system import machine, processes, ray_logs
from rlctl.system.environment import SYSTEM, inherited
from rlctl.system.files import private_file
from rlctl.system.node_environment import node_variables
from rlctl.system.paths import Home
from rlctl.system.processes import CLUSTER_TAG, WORKER_START_SECONDS
from rlctl.system.resources import DeviceNames
from rlctl.system.warm.servers import FOLDER_VARIABLE

NAME_LABEL = "rlctl-name"
MEMORY_LABELS = ("rlctl-host-bytes", "rlctl-device-bytes")
"""The labels with a node's `Memory`, which Ray itself does not report."""
RAY_SETTINGS = "RAY_[a-z]*"
"""Ray's own settings, such as RAY_health_check_timeout_ms, which are passed on from the shell."""
_RAY_COMMAND = "import sys; sys.modules['grpc'] = None; from ray.scripts.scripts import main; main()"
"""The command `ray`. If it could import grpc, it would start a Ray Client server, and no flag stops that."""


def privacy_variables(host: str, token_file: Path | None) -> dict[str, str]:
    """Return the variables with which a Ray at `host` sends no usage reports, and requires the token."""
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",  # a report that reporting is off is sent otherwise
    }
    if host == "localhost" or host.startswith("127."):
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # it becomes the routable address otherwise
    if token_file:
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(token_file)}
    return variables


def _memory_labels(devices: DeviceNames) -> list[str]:
    device = machine.memory_bytes("gpu" if devices.gpus else "npu") if devices.gpus or devices.npus else 0
    return [
        f"{name}={size}"
        for name, size in zip(MEMORY_LABELS, (machine.memory_bytes("cpu"), device), strict=True)
    ]


class RayNode:
    """This home's Ray processes: a head, or a node that joins one."""

    def __init__(self, home: Home, *, head: bool) -> None:
        self._folder = home.ray
        # Ray opens its folder to everyone, so it goes inside ours.
        self._temporary = home.sockets() / "ray"
        self._tag = str(self._folder)
        self._head = head
        self._names = {"gcs_server", "raylet"} if head else {"raylet"}
        self._required: list[psutil.Process] = []
        self._find_processes()

    def _find_processes(self) -> None:
        by_name = {}
        for process in processes.tagged(CLUSTER_TAG, self._tag):
            with contextlib.suppress(psutil.Error):
                by_name[process.name()] = process
        self._required = [by_name[name] for name in self._names] if self._names <= set(by_name) else []

    def is_running(self) -> bool:
        return bool(self._required) and all(map(processes.is_alive, self._required))

    def stop(self) -> None:
        """Kill this home's Ray. `ray stop` would end every Ray on the machine."""
        processes.end_tagged(CLUSTER_TAG, self._tag)

    def start(
        self, host: str, token_file: Path, cpus: int, devices: DeviceNames, more: Mapping[str, object]
    ) -> None:
        self.stop()
        for session in self._temporary.glob("session_2*"):
            shutil.rmtree(session, ignore_errors=True)
        (self._temporary / "session_latest").unlink(missing_ok=True)  # Ray never replaces a dangling link
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Ray asks the cloud providers' metadata addresses where it runs, unless $HOME has this file.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        # Only by this timeout does Ray notice a worker that was killed as it started. It then tries again.
        environment = {"RAY_worker_register_timeout_seconds": str(WORKER_START_SECONDS)} | node_variables()
        environment |= (
            inherited(*SYSTEM, RAY_SETTINGS) | privacy_variables(host, token_file) | devices.variables()
        )
        environment |= ray_logs.ROTATION
        environment |= {
            "HOME": str(self._folder),
            "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with $HOME
            CLUSTER_TAG: self._tag,
            "SPT_NOENV": "1",  # setting a process's title would otherwise overwrite the tag
            "RAY_TMPDIR": str(self._temporary.parent),
            FOLDER_VARIABLE: str(self._temporary.parent),
            "RAY_enable_worker_prestart": "0",  # no run could use them: each has its own environment
            "RAY_prestart_worker_first_driver": "0",
            # A worker that is killed as it starts holds a slot until then. The default is one slot a core.
            "RAY_worker_maximum_startup_concurrency": "256",
        }
        options = {
            "node-ip-address": host,
            "num-cpus": cpus,
            "num-gpus": len(devices.gpus),
            "resources": json.dumps({"NPU": len(devices.npus)}),  # even 0, or Ray counts them itself
            "temp-dir": self._temporary,
            "object-store-memory": 2**29,  # for token ids, and a teacher's outputs for a micro-batch
            "include-log-monitor": "false",
            # 0 lets the system choose, so that two homes never want the same port.
            **dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0),
            **more,
        }
        options["labels"] = ",".join(filter(None, [str(more.get("labels", "")), *_memory_labels(devices)]))
        command = [sys.executable, "-P", "-c", _RAY_COMMAND, "start", "--disable-usage-stats"]
        if self._head:
            command += ["--head", "--no-monitor", "--include-dashboard=false"]
        command += [f"--{name}={value}" for name, value in options.items()]
        log = private_file(self._folder / "start.log")
        with log.open("wb") as output, contextlib.suppress(subprocess.SubprocessError):
            subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env=environment,
                start_new_session=True,
                timeout=180,
                check=True,
            )
            self._find_processes()
        if not self.is_running():
            self.stop()
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise RlctlError("Ray", f"it did not start ({last_line})", f"See {log}.")
