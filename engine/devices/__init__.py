"""The devices that the engine runs on. Every call that depends on the kind of device is in this package."""

import torch

from rlctl.engine.common.device_errors import is_device_fault, is_lost_peer, is_out_of_memory
from rlctl.engine.devices.base import Device
from rlctl.engine.devices.cuda import Cuda
from rlctl.engine.devices.npu import Npu, import_torch_npu
from rlctl.engine.devices.pinning import PinnedMemory
from rlctl.engine.devices.streams import copy_through, upload

__all__ = [
    "Cuda",
    "Device",
    "Npu",
    "PinnedMemory",
    "copy_through",
    "is_device_fault",
    "is_lost_peer",
    "is_out_of_memory",
    "open_device",
    "runs_triton",
    "torch_supports",
    "upload",
]


def open_device(accelerator: str, threads: int, deterministic: bool = False, exact: bool = True) -> Device:
    torch.set_num_threads(threads)
    if accelerator == "cpu":
        return Device()
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return Npu(deterministic) if accelerator == "npu" else Cuda(exact)


def runs_triton(accelerator: str, dtype: str, head_dim: int) -> bool:
    """Return whether the native kernels are the Triton ones for this device, dtype and head size."""
    return accelerator == "gpu" and dtype == "bfloat16" and head_dim in (32, 64, 128, 256)


def torch_supports(accelerator: str) -> bool:
    """Return whether torch is built for an accelerator, without taking a device.

    For an NPU this raises an error instead, which says what is wrong with torch_npu.
    """
    if accelerator == "npu":
        import_torch_npu()
    return accelerator != "gpu" or bool(torch.backends.cuda.is_built())
