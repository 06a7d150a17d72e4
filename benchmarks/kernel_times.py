"""Sums the time of each kernel in a step's trace, for sampling and for training.

python -m benchmarks.kernel_times TRACE
"""

import gzip
import heapq
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_END = "the end of the phase"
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


def _added_times(kernels: list[_Event], span: _Event) -> Iterator[tuple[str, float, float]]:
    """Yield each kernel's name, how long the GPU was idle before the kernel, and the time that it adds.

    A kernel can start early and wait for the kernel before it. That wait is not counted.
    """
    end = span.ts
    for kernel in kernels:
        if span.ts <= kernel.ts < span.ts + span.dur:
            start = max(end, kernel.ts)
            yield kernel.name, start - end, max(0.0, kernel.ts + kernel.dur - start)
            end = max(end, kernel.ts + kernel.dur)
    yield _END, max(0.0, span.ts + span.dur - end), 0.0


def _short(name: str) -> str:
    return _BOILERPLATE.sub("", name)[:44]


def top_kernels(trace: Path, count: int = 12) -> list[str]:
    """Return a table's lines. A CPU's trace has no kernels, so torch's operators stand in."""
    events = msgspec.json.decode(gzip.decompress(trace.read_bytes()), type=_Trace).trace_events
    kernels = [event for event in events if event.cat in _ON_GPU]
    kernels = kernels or [event for event in events if event.cat == "cpu_op"]
    kernels.sort(key=lambda kernel: kernel.ts)
    lines = []
    for phase in ("sample", "train"):
        spans = [event for event in events if event.cat == "phase" and event.name == phase]
        times, gaps = defaultdict(list), []
        for span in spans:
            for name, idle, added in _added_times(kernels, span):
                gaps.append((idle, name))
                if name != _END:
                    times[name].append(added)
        busy, lasted = sum(map(sum, times.values())), sum(span.dur for span in spans)
        launches = sum(map(len, times.values()))
        lines.append(f"{phase}: {lasted / 1000:.0f} ms, with {busy / 1000:.0f} ms in {launches} kernels")
        for name in sorted(times, key=lambda name: -sum(times[name]))[:count]:
            total, calls = sum(times[name]), len(times[name])
            lines.append(f"{total / 1000:5.0f} ms {calls:6} x {total / calls:6.1f} us {_short(name)}")
        for idle, name in heapq.nlargest(count // 4, gaps):
            lines.append(f"{idle / 1000:5.0f} ms idle before {_short(name)}")
    return lines


if __name__ == "__main__":
    print("\n".join(top_kernels(Path(sys.argv[1]), count=40)))
