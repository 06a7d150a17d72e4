"""A worker's profiler traces and peak memory."""

from pathlib import Path

from rlctl.engine.devices import Device
from rlctl.engine.profiling.trace import PhaseSpan, Trace
from rlctl.engine.workers.rpc import Rpc


class Profiler:
    def __init__(self, device: Device, rank: int) -> None:
        self._device, self._rank = device, rank

    @Rpc(stateless=True)
    def take_peak_memory(self) -> int:
        """Return the most bytes in use on the device since the last call."""
        return self._device.take_peak_memory()

    @Rpc("tracing")
    def begin_trace(self) -> None:
        self._trace = Trace(self._device)

    @Rpc("tracing")
    def end_trace(self, folder: Path, step: int, phases: list[PhaseSpan]) -> Path:
        path = folder / f"step-{step}-trainer-{self._rank}.json.gz"
        self._trace.save(path, phases)
        del self._trace
        return path
