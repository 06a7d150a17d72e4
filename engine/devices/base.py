"""What the engine asks of a device, and how a CPU does it."""

import ctypes
import platform
import resource
import sys
import time
from collections.abc import Callable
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
    """A CPU. Other kinds override what differs."""

    accelerator = "cpu"
    collectives = "gloo"
    runs_ahead = False
    """Whether it works while the host goes on."""
    tokens_per_burst = 1
    logits_per_chunk = 2**25
    _traced: tuple[ProfilerActivity, ...] = (ProfilerActivity.CPU,)

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        if platform.libc_ver()[0] == "glibc":
            # Keep freed memory. Mapping each large tensor anew took a fifth of a step, in page faults.
            ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)

    def name(self) -> str:
        return f"CPU ({torch.get_num_threads()} threads)"

    def total_memory(self) -> int:
        return machine.memory_bytes("cpu")

    def spare_memory(self) -> int:
        """What the sampler's cache may take now."""
        return min(psutil.virtual_memory().available, self.total_memory()) // 4

    def free_memory(self) -> None:
        """Give what the allocator keeps in reserve back, for another process to use."""

    def take_peak_memory(self) -> int:
        """The most that was in use since the last call; on a CPU, since the process started."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        """Make a step cheap to repeat. It may be run in the process, and its results may share memory."""
        return step

    def seconds(self, step: Callable[[], object]) -> float:
        """The time of a step, at the best of three."""
        times = []
        for _ in range(3):
            self._wait()
            start = time.perf_counter()
            step()
            self._wait()
            times.append(time.perf_counter() - start)
        return min(times)

    def _wait(self) -> None:
        pass

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Begin copying small tensors to the host. The result waits for them, but not for later work."""
        return lambda: tensors

    def copier(self) -> Callable[[Tensor], Tensor]:
        """For another thread to copy large tensors to the host, as the work given so far leaves them."""
        return lambda tensor: tensor.clone(memory_format=torch.contiguous_format)

    def trace(self) -> Callable[[Path], None]:
        """Begin profiling. The result ends that, and writes a trace in Chrome's JSON format."""
        profiler = profile(activities=self._traced)
        profiler.start()

        def finish(path: Path) -> None:
            profiler.stop()
            profiler.export_chrome_trace(str(path))

        return finish
