"""Parses the table of `npu-smi info`, which has no machine-readable output."""

import re

from rlctl.system.resources import NPU_PREFIX, Load

# Two rows to a chip. The first begins with its card's number and its name, in one cell or, on a 950, in two.
_CHIP = re.compile(r"^\| *\d+[ |]+([^\s|]+) *\|.*\n.*\|([^|\n]*)\| *$", re.MULTILINE)


def chips(table: str) -> list[Load]:
    """Return the load of each chip. A chip is an NPU, so some cards count as two.

    CANN numbers the chips that it can open from 0, and `ASCEND_RT_VISIBLE_DEVICES` takes those numbers. The
    table numbers cards and physical chips instead, which leaves gaps in a container with part of a machine.
    """
    rows = _CHIP.findall(table.partition("Process id")[0])
    return [_load(f"{NPU_PREFIX}{index}", name, usage) for index, (name, usage) in enumerate(rows)]


def _load(device: str, name: str, usage: str) -> Load:
    """`usage` has the utilization, then used and total MiB of each memory. Tensors are in the last memory."""
    percent = re.match(r" *(\d+) ", usage)
    busy = int(percent[1]) / 100 if percent else None
    memory = re.search(r"(\d+) */ *(\d+) *$", usage)
    used, total = (int(size) * 2**20 for size in memory.groups()) if memory else (None, None)
    return Load(device, f"Ascend {name.removeprefix('Ascend')}", busy, used, total)
