"""An NVIDIA GPU."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar
from weakref import WeakSet

import torch
from torch.profiler import ProfilerActivity

from rlctl.engine.devices.streams import Accelerator
from rlctl.engine.devices.triton_cache import choose_triton_cache

T = TypeVar("T")


class Cuda(Accelerator):
    accelerator = "gpu"
    collectives = "cpu:gloo,cuda:nccl"
    decode_steps = 8  # a completion may be decoded for twice as many steps, less one, past its end
    _traced = (ProfilerActivity.CPU, ProfilerActivity.CUDA)

    def __init__(self, exact: bool) -> None:
        super().__init__("cuda")
        choose_triton_cache()
        # Without split-K, matmuls were seen to be batch-invariant. `kernels/matmul.py` checks that they are.
        torch.backends.cuda.preferred_blas_library("cublaslt")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (not exact, not exact)
        # With cuDNN's attention, transformers' `generate` has been seen to take minutes longer.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    @contextmanager
    def unordered_scatter(self) -> Iterator[None]:
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(False)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(was_deterministic)

    def capture_graph(self, step: Callable[[], T]) -> Callable[[], T]:
        step()  # compiles the kernels, which cannot happen during capture
        graph = torch.cuda.CUDAGraph()
        # The graphs share a memory pool. torch refuses a pool whose graphs have all been freed.
        sibling = next(iter(self._graphs), None)
        pool = None if sibling is None else sibling.pool()
        gc.disable()  # freeing an old CUDA graph now would invalidate the capture
        try:
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                result = step()
        finally:
            gc.enable()
        self._graphs.add(graph)

        def replay() -> T:
            graph.replay()
            return result

        return replay
