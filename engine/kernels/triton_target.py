"""Adapts launches to the GPU at hand. The launch configurations are tuned for an H100."""

from collections.abc import Callable
from functools import cache
from typing import Any

import triton
from triton.runtime.errors import OutOfResources


@cache
def is_hopper() -> bool:
    return not triton.knobs.runtime.interpret and triton.runtime.driver.active.get_current_target().arch == 90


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
