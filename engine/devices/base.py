"""The interface of a device, implemented for a CPU."""

import contextlib
import ctypes
import platform
import resource
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from rlctl.system import machine

T = TypeVar("T")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


class Device:
    """A CPU. The accelerators override what differs."""

    accelerator = "cpu"
    collectives = "gloo"
    is_async = False
    """Whether kernels run asynchronously to the host."""
    decode_steps = 1
    """How many decode steps the sampler launches before it reads their tokens."""
    logits_per_chunk = 2**25
    flops_per_byte = 4.0
    """Roughly the FLOPs of a matmul that take as long as reading a byte of memory."""
    layer_overhead_bytes = 1e7
    """Roughly the bytes that can be read in the time that a layer's kernels take to start."""
    _traced: tuple[ProfilerActivity, ...] = (ProfilerActivity.CPU,)

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        if platform.libc_ver()[0] == "glibc":
            # Keep freed memory. Mapping each large tensor anew took a fifth of a step, in page faults.
            ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)

    def make_current(self) -> None:
        """Make this the calling thread's device."""

    def name(self) -> str:
        return f"CPU ({torch.get_num_threads()} threads)"

    def total_memory(self) -> int:
        return machine.memory_bytes("cpu")

    def spare_memory(self) -> int:
        """Return the bytes that the KV cache may take now."""
        return min(psutil.virtual_memory().available, self.total_memory()) // 4

    def free_memory(self) -> None:
        """Release the allocator's cached memory, for another process to use."""

    def take_peak_memory(self) -> int:
        """Return the peak bytes in use since the last call, or on a CPU since the process started."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def capture_graph(self, step: Callable[[], T]) -> Callable[[], T]:
        """Return a function that replays `step`. Capturing may run `step`, and replays may share memory."""
        return step

    def best_seconds(self, step: Callable[[], object]) -> float:
        """Time a step three times, and return the shortest time."""
        times = []
        for _ in range(3):
            self._synchronize()
            start = time.perf_counter()
            step()
            self._synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    def _synchronize(self) -> None:
        pass

    def unordered_scatter(self) -> AbstractContextManager[None]:
        """Return a context in which a scatter may write in any order, and so need not sort its indices."""
        return contextlib.nullcontext()

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Start copying small tensors to the host. The returned function waits for these copies only."""
        return lambda: tensors

    def copier(self) -> Callable[[Tensor], Tensor]:
        """Return a function with which another thread copies large tensors to the host.

        The copies see the results of all the work that has been launched so far.
        """
        return lambda tensor: tensor.clone(memory_format=torch.contiguous_format)

    def trace(self) -> Callable[[Path], None]:
        """Start profiling. The returned function stops it, and writes a trace in Chrome's JSON format."""
        profiler = profile(activities=self._traced)
        profiler.start()

        def finish(path: Path) -> None:
            profiler.stop()
            profiler.export_chrome_trace(str(path))

        return finish
