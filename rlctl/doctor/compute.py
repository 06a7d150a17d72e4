"""The doctor's checks of devices, engines and the sandbox. torch is loaded only in a subprocess."""

import sys
from importlib import metadata

from rlctl.client.jobs import run_job
from rlctl.errors import BadInput, RlctlError
from rlctl.system import engine_versions, machine
from rlctl.system.environment import Environment, matching
from rlctl.system.resources import VISIBLE, DeviceNames
from rlctl.text.display import size


def devices(found: DeviceNames) -> str:
    """Of the kind that `resources.accelerator = "auto"` would choose."""
    accelerator = "gpu" if found.gpus else "npu" if found.npus else "cpu"
    fix = f"Install it anew: {sys.executable} -m pip install --force-reinstall torch"
    if accelerator == "npu":
        fix = "Source CANN's set_env.sh before rlctl, with a CPU build of torch and the torch-npu to match."
    torch = _ask_engine("torch", fix, accelerator=accelerator)
    host = f"{machine.count_cpus()} CPU cores and {size(machine.memory_bytes('cpu'))}"
    if accelerator != "cpu":
        count, memory = len(found.gpus or found.npus), machine.memory_bytes(accelerator)
        each = f" of up to {size(memory)}" if memory else ""
        return f"{count} {accelerator.upper()}{'s' * (count > 1)}{each}, {host}; {torch}"
    if limits := matching(*VISIBLE.values()):
        setting = " and ".join(f"{name}={value!r}" for name, value in limits.items())
        return f"with {setting}, no GPU or NPU is visible, so runs use {host}; {torch}"
    if failure := machine.driver_failure():
        fix = "Mend the driver; after an upgrade, reboot. Until then, runs use the CPU."
        raise RlctlError(*failure, fix)
    return f"no GPU or NPU, so runs use {host}; {torch}"


def engine(name: str, found: DeviceNames) -> str:
    """Only what is installed is looked at: starting one would take minutes, and a device."""
    if not (version := _installed(name)):
        return (
            f"{name} is not installed here. It is optional, and rollout.python can name another environment"
        )
    if engine_versions.is_too_old(name, version):
        cause = f"it is {version}, and rlctl needs {engine_versions.OLDEST[name]} or later"
        raise RlctlError(name, cause, "Upgrade it, or name another environment in rollout.python.")
    if name == "vllm" and found.npus and not found.gpus and not _installed("vllm-ascend"):
        raise RlctlError(name, "on NPUs it needs vllm-ascend, which is not installed", "Install it.")
    return f"{name} {version}"


def _installed(package: str) -> str | None:
    return next((one.version for one in metadata.distributions(name=package)), None)


def sandbox() -> str:
    return _ask_engine("sandbox", "Install rlctl anew, with its dependencies.")


def _ask_engine(part: str, fix: str, accelerator: str = "cpu") -> str:
    """`fix` is for a process that dies, as one does that loads a broken library."""
    try:
        return str(
            run_job("doctor", Environment.capture({}, ()), quiet=True, part=part, accelerator=accelerator)
        )
    except BadInput:
        raise
    except RlctlError as error:
        ending, *printed = error.cause.splitlines()
        raise RlctlError(
            part, f"it does not load ({printed[-1][:300] if printed else ending})", fix
        ) from None
