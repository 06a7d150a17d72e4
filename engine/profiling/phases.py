"""Names what a worker is doing, for traces and for the remedy when it runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlctl.engine import devices
from rlctl.engine.common.faults import OutOfMemory, out_of_memory
from rlctl.errors import RlctlError

_NOT_DETERMINISTIC = "does not have a deterministic implementation"


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Mark a phase, by its key in `faults.OOM_REMEDIES`. The innermost phase gets the blame for an OOM."""
    try:
        with torch.profiler.record_function(name):
            yield
    except OutOfMemory:
        raise
    except Exception as error:
        if devices.is_out_of_memory(error):
            raise out_of_memory(name, error) from error
        operation, complaint, _ = str(error).partition(_NOT_DETERMINISTIC)
        if complaint and not isinstance(error, RlctlError):
            fix = "Set train.deterministic = false. The run then does not resume bit for bit."
            raise RlctlError("train.deterministic", operation + complaint, fix) from error
        raise
