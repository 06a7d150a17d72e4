"""Adapts launches to the GPU at hand. The launch configurations are tuned for an H100."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq
from triton.runtime.errors import OutOfResources


@cache
def is_hopper() -> bool:
    return not triton.knobs.runtime.interpret and triton.runtime.driver.active.get_current_target().arch == 90


@cache
def multiprocessors() -> int:
    if triton.knobs.runtime.interpret:
        return 1
    driver = triton.runtime.driver.active
    return int(driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"])


class FitsSharedMemory:
    """Decorates a kernel, so that it gets fewer pipeline stages on a GPU that cannot hold all of them.

    The number of stages changes no result.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*arguments: Any, num_stages: int, **options: Any) -> None:
            try:
                self._kernel[grid](*arguments, num_stages=num_stages, **options)
            except OutOfResources:
                if num_stages == 1:
                    raise
                launch(*arguments, num_stages=num_stages - 1, **options)

        return launch


@cache
def is_hopper_or_later() -> bool:
    return bool(cuda_capability_geq(9))


class DependentLaunch:
    """Decorates a kernel, so that its programs start while the kernel before it in the stream still runs.

    This is CUDA's programmatic dependent launch (PDL). A decode step has hundreds of short kernels, and PDL
    makes it 1 to 2% faster. The kernel must call `wait_for_previous_kernel()` before it writes anything,
    or reads what another kernel wrote.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._kernel[grid], launch_pdl=is_hopper_or_later())


@triton.jit
def wait_for_previous_kernel() -> None:
    """Let the next kernel's programs start, and wait until the previous kernel's results are visible."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def as_pointer(address: tl.tensor, dtype: tl.constexpr) -> Any:
    """Turn an address, which must be a multiple of 16, into a pointer that allows vector loads."""
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)
