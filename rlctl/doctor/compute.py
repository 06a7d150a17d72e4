"""Checks the devices, the inference engines and the sandbox. torch is imported only in a subprocess."""

import sys
from importlib import metadata

from rlctl.client.jobs import run_job
from rlctl.errors import BadInput, RlctlError
from rlctl.system import engine_versions, machine
from rlctl.system.environment import Environment, matching
from rlctl.system.resources import VISIBLE, DeviceNames
from rlctl.text.display import size


def devices(visible: DeviceNames) -> str:
    """Check the kind of device that `resources.accelerator = "auto"` would choose."""
    accelerator = "gpu" if visible.gpus else "npu" if visible.npus else "cpu"
    fix = f"Reinstall it: {sys.executable} -m pip install --force-reinstall torch"
    if accelerator == "npu":
        fix = "Source CANN's set_env.sh before rlctl, with a CPU build of torch and the torch-npu to match."
    torch = _check_in_subprocess("torch", fix, accelerator=accelerator)
    host = f"{machine.count_cpus()} CPU cores and {size(machine.memory_bytes('cpu'))}"
    if accelerator != "cpu":
        count = len(visible.gpus or visible.npus)
        memory = machine.memory_bytes(accelerator)
        each = f" of up to {size(memory)}" if memory else ""
        return f"{count} {accelerator.upper()}{'s' if count > 1 else ''}{each}, {host}; {torch}"
    if limits := matching(*VISIBLE.values()):
        setting = " and ".join(f"{name}={value!r}" for name, value in limits.items())
        return f"with {setting}, no GPU or NPU is visible, so runs use {host}; {torch}"
    if failure := machine.driver_failure():
        raise RlctlError(*failure, "Fix the driver; after an upgrade, reboot. Until then, runs use the CPU.")
    return f"no GPU or NPU, so runs use {host}; {torch}"


def engine(name: str, visible: DeviceNames) -> str:
    """Check an engine's installed version only, because starting it would take minutes and a device."""
    if not (version := _installed_version(name)):
        return f"{name} is not installed. It is optional, and rollout.python can name another environment"
    if engine_versions.is_too_old(name, version):
        cause = f"it is {version}, and rlctl needs {engine_versions.OLDEST[name]} or later"
        raise RlctlError(name, cause, "Upgrade it, or name another environment in rollout.python.")
    if name == "vllm" and visible.npus and not visible.gpus and not _installed_version("vllm-ascend"):
        raise RlctlError(name, "on NPUs it needs vllm-ascend, which is not installed", "Install it.")
    return f"{name} {version}"


def _installed_version(package: str) -> str | None:
    return next((dist.version for dist in metadata.distributions(name=package)), None)


def sandbox() -> str:
    return _check_in_subprocess("sandbox", "Reinstall rlctl with its dependencies.")


def _check_in_subprocess(part: str, fix: str, accelerator: str = "cpu") -> str:
    """Run one of the engine's checks. `fix` is shown if the process dies, as on loading a broken library."""
    environment = Environment.capture({}, ())
    try:
        return str(run_job("doctor", environment, quiet=True, part=part, accelerator=accelerator))
    except BadInput:
        raise
    except RlctlError as error:
        ending, *printed = error.cause.splitlines()
        raise RlctlError(
            part, f"it does not load ({printed[-1][:300] if printed else ending})", fix
        ) from None
