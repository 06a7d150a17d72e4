"""Joins torch's default process group, with timeouts that let a rank wait for a slow peer."""

from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

TIMEOUT = timedelta(days=7)
"""How long a rank waits for its peers. A peer may load or compute for any length of time, and only the daemon
can tell that from a hang: it ends an attempt in which no process has progressed for `recovery.hang_minutes`.
HCCL takes its timeouts from variables instead, which `rlctl.system.node_environment` sets."""


def join_process_group(backend: str, rendezvous: Path, rank: int, ranks: int) -> None:
    """Meet the other ranks through the file `rendezvous`, which needs no port.

    Every group that is made later, by `new_group` or by a `DeviceMesh`, has the same timeout.
    """
    store = dist.FileStore(str(rendezvous), ranks) if ranks > 1 else dist.HashStore()  # type: ignore[attr-defined]
    # NCCL and HCCL connect at a group's first collective, where they wait for this store: 300 s by default.
    store.set_timeout(TIMEOUT)
    # A new group takes torch's default and not its parent's timeout, and `DeviceMesh` has no argument for it.
    vars(dist.distributed_c10d).update(default_pg_timeout=TIMEOUT, default_pg_nccl_timeout=TIMEOUT)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=TIMEOUT)
