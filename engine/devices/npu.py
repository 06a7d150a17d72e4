"""An Ascend NPU, through torch_npu. It runs torch's kernels one by one, with no graphs."""

import importlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rlctl.engine.devices.streams import Accelerator
from rlctl.errors import BadInput, describe


def import_torch_npu() -> Any:
    """Import torch_npu, which adds the device `npu`, the module `torch.npu` and the `hccl` backend."""
    try:
        return importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        release = ".".join(torch.__version__.split(".")[:2])
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            cause = "is not installed"
            fix = f"Install torch-npu {release}, to match torch"
        else:
            cause = f"does not load ({describe(error)[:300]})"
            fix = f"Source CANN's set_env.sh before rlctl, with a CPU build of torch and torch-npu {release}"
        raise BadInput(
            "resources.accelerator", f"an NPU needs torch_npu, which {cause}", f'{fix}, or set it to "cpu".'
        ) from None


class Npu(Accelerator):
    accelerator = "npu"
    collectives = "cpu:gloo,npu:hccl"

    def __init__(self, deterministic: bool) -> None:
        if deterministic:
            os.environ.setdefault("HCCL_DETERMINISTIC", "true")
        self._torch_npu = import_torch_npu()
        super().__init__("npu")
        # Packed batches keep changing shape, and older cards would compile each operator for each shape.
        self._module.set_compile_mode(jit_compile=False)
        # Checkpoints and weight sync need row-major tensors, not the chip's own tiled format.
        self._module.config.allow_internal_format = False

    def trace(self) -> Callable[[Path], None]:
        """Use torch_npu's profiler, since torch's sees no NPU. Its raw data goes to a temporary folder."""
        npu_profiler = self._torch_npu.profiler
        raw = tempfile.TemporaryDirectory(prefix="rlctl-trace-")
        profiler = npu_profiler.profile(
            activities=[npu_profiler.ProfilerActivity.CPU, npu_profiler.ProfilerActivity.NPU],
            on_trace_ready=npu_profiler.tensorboard_trace_handler(raw.name, analyse_flag=False),
        )
        profiler.start()

        def finish(path: Path) -> None:
            with raw:
                profiler.stop()
                profiler.export_chrome_trace(str(path))
            if not path.exists():  # the profiler only prints its errors, and a trace is not worth a run
                name = "torch_npu's profiler failed: see what this trainer printed"
                event = {"ph": "i", "s": "g", "name": name, "pid": 0, "ts": time.time_ns() // 1000}
                path.write_text(json.dumps([event]))

        return finish
