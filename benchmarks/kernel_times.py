"""Sums the time of each kernel in a step's trace, for sampling and for training.

python -m benchmarks.kernel_times TRACE
"""

import gzip
import re
import sys
from collections import defaultdict
from pathlib import Path

import msgspec

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_BOILERPLATE = re.compile(
    r"void |at::native::|\(anonymous namespace\)::|c10::|std::|(vectorized_)?elementwise_"
)


class _Event(msgspec.Struct, gc=False):
    """An event of a trace, with its times in microseconds."""

    name: str = ""
    cat: str = ""
    ts: float = 0.0
    dur: float = 0.0


class _Trace(msgspec.Struct, rename="camel"):
    trace_events: list[_Event]


def top_kernels(trace: Path, count: int = 12) -> list[str]:
    """Return a table's lines. A CPU's trace has no kernels, so torch's operators, which nest, stand in."""
    events = msgspec.json.decode(gzip.decompress(trace.read_bytes()), type=_Trace).trace_events
    kernels = [event for event in events if event.cat in _ON_GPU]
    kernels = kernels or [event for event in events if event.cat == "cpu_op"]
    lines = []
    for phase in ("sample", "train"):
        spans = [event for event in events if event.cat == "phase" and event.name == phase]
        times = defaultdict(list)
        for span in spans:
            for kernel in kernels:
                if span.ts <= kernel.ts < span.ts + span.dur:
                    times[kernel.name].append(kernel.dur)
        busy, calls = sum(map(sum, times.values())), sum(map(len, times.values()))
        lasted = sum(span.dur for span in spans)
        lines.append(f"{phase}: {lasted / 1000:.0f} ms, with {busy / 1000:.0f} ms in {calls} kernels")
        for name in sorted(times, key=lambda name: -sum(times[name]))[:count]:
            total, calls = sum(times[name]), len(times[name])
            short_name = _BOILERPLATE.sub("", name)[:44]
            lines.append(f"{total / 1000:5.0f} ms {calls:6} x {total / calls:6.1f} us {short_name}")
    return lines


if __name__ == "__main__":
    print("\n".join(top_kernels(Path(sys.argv[1]), count=40)))
