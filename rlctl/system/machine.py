"""Finds this machine's cores, memory, GPUs and NPUs, and measures their load."""

import os
import subprocess
from pathlib import Path

from rlctl.system import npu_smi
from rlctl.system.resources import VISIBLE, DeviceNames, Load


def count_cpus() -> int:
    """Count the cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):
        return cores


def memory_bytes(accelerator: str) -> int:
    """Return the memory of the largest GPU or NPU, or the host's within its cgroup. 0 means unknown."""
    if accelerator == "gpu":
        sizes_mib = [int(size) for size in _query_gpus("memory.total") if size.strip().isdecimal()]
        return max(sizes_mib, default=0) * 2**20
    if accelerator == "npu":
        return max((chip.memory_total or 0 for chip in _query_npus()), default=0)
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(installed, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return installed


def available_memory_bytes() -> int:
    """Return the host memory that new processes can take, within this process's cgroup."""
    import psutil

    available = psutil.virtual_memory().available
    cgroup = Path("/sys/fs/cgroup")
    try:
        limit = int((cgroup / "memory.max").read_text())
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return min(available, limit - int(usage["anon"]) - int(usage["shmem"]))  # cached files give way
    except (OSError, ValueError, KeyError):
        return available


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, errors="replace", timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def driver_failure() -> tuple[str, str] | None:
    """Return the name and error of nvidia-smi or npu-smi, if one is installed and does not work."""
    for command in (("nvidia-smi", "-L"), ("npu-smi", "info")):
        try:
            result = subprocess.run(command, capture_output=True, errors="replace", timeout=60)
        except FileNotFoundError:
            continue
        except (OSError, subprocess.SubprocessError) as error:
            return command[0], str(error)
        if result.returncode:
            output = " ".join((result.stdout + result.stderr).split())[:300]
            return command[0], f"it fails with status {result.returncode}. {output}".strip()
    return None


def _query_gpus(field: str) -> list[str]:
    return _output_of("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits").splitlines()


def _query_npus() -> list[Load]:
    return npu_smi.chips(_output_of("npu-smi", "info"))


def measure_loads() -> list[Load]:
    """Measure the CPU and each device, in about 0.2 s. An unreported value, as under MIG, is None."""
    import psutil

    busy = psutil.cpu_percent(0.2) / 100
    memory = psutil.virtual_memory()
    loads = [Load("cpu", f"{count_cpus()} cores", busy, memory.total - memory.available, memory.total)]
    for line in _query_gpus("index,uuid,utilization.gpu,memory.used,memory.total,name"):
        fields = [field.strip() for field in line.split(",", 5)]
        if len(fields) == 6:
            percent, used, total = (int(field) if field.isdecimal() else None for field in fields[2:5])
            usage = percent and percent / 100, used and used * 2**20, total and total * 2**20
            loads.append(Load(fields[0], fields[5], *usage, uuid=fields[1]))
    return loads + _query_npus()


def find_gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    present = [index.strip() for index in _query_gpus("index")]
    visible = os.environ.get(VISIBLE["gpu"])
    if visible is None:
        return present
    return [name for name in map(str.strip, visible.split(",")) if name in present or "-" in name[1:]]


def find_npus() -> list[str]:
    """The Ascend NPUs that this process may use, in ascending order, which CANN requires."""
    present = [str(index) for index in range(len(_query_npus()))]
    visible = os.environ.get(VISIBLE["npu"])
    if visible is None:
        return present
    return [name for name in present if name in map(str.strip, visible.split(","))]


def find_devices() -> DeviceNames:
    return DeviceNames(find_gpus(), find_npus())
