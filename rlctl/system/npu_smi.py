"""Reading the table of `npu-smi info`, which has no form for programs."""

import re

from rlctl.system.resources import NPU_PREFIX, Load

# Two rows to a chip. The first begins with its card's number and its name, in one cell or, on a 950, in two.
_CHIP = re.compile(r"^\| *\d+[ |]+([^\s|]+) *\|.*\n.*\|([^|\n]*)\| *$", re.MULTILINE)


def chips(table: str) -> list[Load]:
    """Each chip is an NPU, so some cards are two.

    CANN numbers the chips that it can open from 0, and `ASCEND_RT_VISIBLE_DEVICES` takes those numbers. The
    table's own are of cards and of physical chips: in a container with a part of a machine, they have gaps.
    """
    found = _CHIP.findall(table.partition("Process id")[0])
    return [_load(f"{NPU_PREFIX}{index}", name, figures) for index, (name, figures) in enumerate(found)]


def _load(device: str, name: str, figures: str) -> Load:
    """`figures` has the cores' use, then used and total MiB of each memory. Tensors live in the last."""
    busy, memory = re.match(r" *(\d+) ", figures), re.search(r"(\d+) */ *(\d+) *$", figures)
    used, total = (int(size) * 2**20 for size in memory.groups()) if memory else (None, None)
    return Load(
        device, f"Ascend {name.removeprefix('Ascend')}", int(busy[1]) / 100 if busy else None, used, total
    )
