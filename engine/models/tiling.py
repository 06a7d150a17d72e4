"""Finds which of a model's matmuls need fixed tiles, and caches the answer where the probe takes seconds."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlctl.engine.kernels.matmul import MatmulSize, Projection, batch_dependent
from rlctl.system import probe_cache

_SLOW_WEIGHTS = 2**20  # the probe of a matrix takes about 3,000 FLOPs for each of its weights
_VARIABLES = ("ATEN_", "DNNL_", "GOMP_", "KMP_", "LD_", "MKL_", "OMP_", "ONEDNN_", "OPENBLAS_", "TORCH_")
_CPU_INFO = Path("/proc/cpuinfo")
_CHANGING_LINES = ("cpu mhz", "bogomips")


def sizes_to_tile(projections: Sequence[Projection], like: Tensor) -> set[MatmulSize]:
    """Probe in the dtype and on the device of `like`. On an accelerator that takes milliseconds."""
    sizes = sorted({projection.size for projection in projections})
    is_slow = like.is_cpu and any(inputs * outputs >= _SLOW_WEIGHTS for inputs, outputs, _ in sizes)
    if not is_slow or not os.access(_CPU_INFO, os.R_OK):
        return batch_dependent(projections, like)
    causes = [sizes, str(like.dtype), _cpu_arithmetic()]
    tiled = probe_cache.cached_probe("matmul", causes, lambda: sorted(batch_dependent(projections, like)))
    return {(inputs, outputs, has_bias) for inputs, outputs, has_bias in tiled}


def _cpu_arithmetic() -> list[object]:
    """Return everything by which the CPU's libraries choose their kernels."""
    first_core = _CPU_INFO.read_text().partition("\n\n")[0].lower().splitlines()
    onednn: Any = torch.backends.mkldnn
    return [
        [line for line in first_core if not line.startswith(_CHANGING_LINES)],
        [os.cpu_count(), len(os.sched_getaffinity(0)), torch.get_num_threads()],
        [torch.backends.cpu.get_cpu_capability(), onednn.enabled, onednn.matmul.fp32_precision],
        probe_cache.variables(*_VARIABLES),
    ]
