"""What this machine has."""

import os
import subprocess
from pathlib import Path

from rlctl.system import npu_smi
from rlctl.system.resources import VISIBLE, DeviceNames, Load


def count_cpus() -> int:
    """The cores that this process may use, counting a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):
        return cores


def memory_bytes(accelerator: str) -> int:
    """The largest GPU's or NPU's, or the host's, counting a container's limit. 0 if it is not known."""
    if accelerator == "gpu":
        return (
            max((int(size) for size in _ask_gpus("memory.total") if size.strip().isdecimal()), default=0)
            * 2**20
        )
    if accelerator == "npu":
        return max((chip.memory_total or 0 for chip in _ask_npus()), default=0)
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(installed, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return installed


def _ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, errors="replace", timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def driver_failure() -> tuple[str, str] | None:
    """A driver's program that is installed and does not work, and what it says."""
    for command in (("nvidia-smi", "-L"), ("npu-smi", "info")):
        try:
            asked = subprocess.run(command, capture_output=True, errors="replace", timeout=60)
        except FileNotFoundError:
            continue
        except (OSError, subprocess.SubprocessError) as error:
            return command[0], str(error)
        if asked.returncode:
            said = " ".join((asked.stdout + asked.stderr).split())[:300]
            return command[0], f"it fails with status {asked.returncode}. {said}".strip()
    return None


def _ask_gpus(field: str) -> list[str]:
    return _ask("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits").splitlines()


def _ask_npus() -> list[Load]:
    return npu_smi.chips(_ask("npu-smi", "info"))


def measure_loads() -> list[Load]:
    """It takes a moment. A figure that a device does not report, as under MIG, is None."""
    import psutil

    busy, memory = psutil.cpu_percent(0.2) / 100, psutil.virtual_memory()
    loads = [Load("cpu", f"{count_cpus()} cores", busy, memory.total - memory.available, memory.total)]
    for line in _ask_gpus("index,uuid,utilization.gpu,memory.used,memory.total,name"):
        if len(fields := [field.strip() for field in line.split(",", 5)]) == 6:
            percent, used, total = (int(field) if field.isdecimal() else None for field in fields[2:5])
            figures = percent and percent / 100, used and used * 2**20, total and total * 2**20
            loads.append(Load(fields[0], fields[5], *figures, uuid=fields[1]))
    return loads + _ask_npus()


def find_gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    present, visible = list(map(str.strip, _ask_gpus("index"))), os.environ.get(VISIBLE["gpu"])
    if visible is None:
        return present
    return [name for name in map(str.strip, visible.split(",")) if name in present or "-" in name[1:]]


def find_npus() -> list[str]:
    """The Ascend NPUs that this process may use, in rising order: CANN accepts no other."""
    present, visible = list(map(str, range(len(_ask_npus())))), os.environ.get(VISIBLE["npu"])
    if visible is None:
        return present
    return [name for name in present if name in map(str.strip, visible.split(","))]


def find_devices() -> DeviceNames:
    return DeviceNames(find_gpus(), find_npus())
