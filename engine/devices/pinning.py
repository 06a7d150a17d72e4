"""Page-locks host memory that torch did not allocate, so that a GPU copies to and from it by DMA."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor


class PinnedMemory:
    """Keeps a host tensor of bytes page-locked for as long as this object lives.

    On a CPU or an NPU, or if CUDA refuses, the memory stays pageable, and copies are synchronous.
    """

    def __init__(self, memory: Tensor, device: torch.device) -> None:
        self.bytes = memory
        self._is_pinned = device.type == "cuda" and _register(memory)
        if self._is_pinned:
            # The finalizer holds the tensor, so the memory is unmapped only after it is unregistered. CUDA
            # would otherwise copy to the old pages when another mapping gets the same address.
            weakref.finalize(self, _unregister, memory).atexit = False

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Start a copy to or from a view of this memory."""
        target.copy_(source, non_blocking=self._is_pinned)

    def wait_for_copies(self) -> None:
        if self._is_pinned:
            torch.cuda.current_stream().synchronize()


def _register(memory: Tensor) -> bool:
    # A failed call stays its thread's last CUDA error, which torch would raise at that thread's next kernel
    # launch. torch has no binding that clears the error, so the call gets a thread of its own.
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(torch.cuda.cudart().cudaHostRegister, memory.data_ptr(), memory.nbytes, 0)
    error = int(call.result())
    if error:
        print(f"cudaHostRegister failed with error {error}, so weight sync is slower", file=sys.stderr)
    return not error


def _unregister(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
