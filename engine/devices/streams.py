"""What GPUs and NPUs share: device memory, and streams that run asynchronously to the host."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rlctl.engine.devices.base import Device

_STAGING_BYTES = 2**26


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to the device through pinned memory, which does not wait for the queued kernels."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def copy_through(staging: Tensor, tensor: Tensor) -> Tensor:
    """Copy a tensor to the host, a piece at a time through a staging buffer of bytes."""
    out = torch.empty_like(tensor, device="cpu", memory_format=torch.contiguous_format)
    pieces = (full.reshape(-1).view(torch.uint8).split(len(staging)) for full in (tensor, out))
    for source, target in zip(*pieces, strict=True):
        target.copy_(staging[: len(source)].copy_(source))
    return out


class Accelerator(Device):
    is_async = True
    logits_per_chunk = 2**29
    flops_per_byte = 180.0
    layer_overhead_bytes = 8e7

    def __init__(self, device_type: str) -> None:
        """`device_type` is `cuda` or `npu`. `torch.npu` has the same functions as `torch.cuda`."""
        self._module: Any = getattr(torch, device_type)
        self.torch = torch.device(device_type, 0)  # Ray shows each worker its own device only
        self.make_current()

    def make_current(self) -> None:
        self._module.set_device(self.torch)

    def name(self) -> str:
        return str(self._module.get_device_name())

    def total_memory(self) -> int:
        return int(self._module.get_device_properties(self.torch).total_memory)

    def spare_memory(self) -> int:
        cached = self._module.memory_reserved() - self._module.memory_allocated()
        return int(0.8 * (self._module.mem_get_info()[0] + cached))

    def free_memory(self) -> None:
        self._module.empty_cache()

    def take_peak_memory(self) -> int:
        peak: int = self._module.max_memory_allocated()
        self._module.reset_peak_memory_stats()
        return peak

    def _synchronize(self) -> None:
        self._module.current_stream().synchronize()

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        arrived = self._module.current_stream().record_event()

        def wait() -> list[Tensor]:
            arrived.synchronize()
            return copies

        return wait

    @cached_property
    def _staging(self) -> Tensor:
        return torch.empty(_STAGING_BYTES, dtype=torch.uint8, pin_memory=True)

    def copier(self) -> Callable[[Tensor], Tensor]:
        """The copies use their own stream and pinned memory, so that they hold up no kernel."""
        stream, staging = self._module.Stream(), self._staging
        stream.wait_stream(self._module.current_stream())

        def copy(tensor: Tensor) -> Tensor:
            with self._module.stream(stream):
                return copy_through(staging, tensor)

        return copy
