"""The timeouts of a process group, of its store, and of the groups that are made from it."""

from datetime import timedelta

import torch
import torch.distributed as dist

from rlctl.engine.workers.process_group import join_process_group


def test_the_store_and_every_group_wait_for_a_slow_peer_for_more_than_a_day(tmp_path):
    if dist.is_initialized():  # another test's worker leaves its group behind
        dist.destroy_process_group()
    join_process_group("gloo", tmp_path / "ranks", rank=0, ranks=1)
    try:
        groups = dist.group.WORLD, dist.new_group([0])  # a DeviceMesh makes its groups in this way
        timeouts = [group._get_backend(torch.device("cpu")).options._timeout for group in groups]
        timeouts.append(dist.group.WORLD.get_group_store().timeout)
    finally:
        dist.destroy_process_group()
    assert min(timeouts) > timedelta(days=1)
