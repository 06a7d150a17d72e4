"""Several trainer ranks in plain processes, with no daemon and no Ray. The processes serve many runs.

With `resources.accelerator = "gpu"`, the ranks share one GPU and speak NCCL.
"""

import asyncio
import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.workers.group import TrainerGroup
from rlctl.engine.workers.roles import open_worker
from tests.support import local

_here = {}


def _open(plan, role, rank, rendezvous):
    _here.clear()
    gc.collect()  # NCCL waits for the CUDA graphs that have captured its collectives
    if dist.is_initialized():
        dist.destroy_process_group()
    if plan.recipe.resources.accelerator == "gpu":  # NCCL takes the ranks on one GPU for separate hosts
        os.environ.update(NCCL_HOSTID=f"{role}-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    _here["worker"] = open_worker(plan, role, rank, rendezvous, {})


def _call(method, *arguments):
    """`method` is a worker's, by name, or a function of the worker."""
    worker = _here["worker"]
    return getattr(worker, method)(*arguments) if isinstance(method, str) else method(worker, *arguments)


def _undo_patches():
    mock.patch.stopall()


class Ranks(TrainerGroup):
    devices = ()

    def __init__(self, size):
        self.size, self.devices = size, [""] * size
        # The ranks share one import of torch. Frozen, its objects are left out of every collection.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            [__name__, "torch.distributed.fsdp", "transformers.models.qwen3.modeling_qwen3"]
        )
        self._processes = [ProcessPoolExecutor(1, context, gc.freeze) for _ in range(size)]

    def open(self, plan, role="trainer"):
        rendezvous = Path(tempfile.mkdtemp(dir=Path(plan.model.folder).parent), "ranks")
        opened = [one.submit(_open, plan, role, rank, rendezvous) for rank, one in enumerate(self._processes)]
        self.calls = []
        [one.result(120) for one in opened]
        return self

    async def send(self, rank, call):
        self.calls.append((rank, call.name, call.args))
        result = self._processes[rank].submit(_call, local.run_call, call)
        return await asyncio.wait_for(asyncio.wrap_future(result), 120)

    def on_all(self, method, *arguments):
        return [one.result(120) for one in [one.submit(_call, method, *arguments) for one in self._processes]]

    def undo_patches(self):
        [one.submit(_undo_patches).result(120) for one in self._processes]

    def attempt(self, folder, **options):
        with (
            mock.patch.object(local, "open_worker", lambda plan, *_: plan),
            mock.patch.object(local, "LocalGroup", lambda plan, *_: self.open(plan)),
        ):
            return local.attempt(folder, **options)

    def stage(self, recipe, *overrides):
        return local.stage(recipe, f"resources.devices_per_node={self.size}", *overrides)

    def run(self, recipe, *overrides):
        return self.attempt(self.stage(recipe, *overrides))

    def close(self):
        for one in self._processes:
            for process in one._processes.values():
                process.kill()
            one.shutdown()


def weights_of(worker, stored):
    weights = worker.inference.sender.policy_weights(stored=stored)
    return {name: weight.float().numpy().copy() for name, weight in weights}


def peak_bytes_in_loading(worker, file_bytes):
    """The profiler counts a file that is only mapped as memory too. That is left out."""
    with torch.profiler.profile(profile_memory=True) as profile:
        worker.load_models(worker.tune())
    events = (one for one in profile.profiler.kineto_results.events() if one.name() == "[memory]")
    changes = [one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())]
    return max(accumulate(change for change in changes if abs(change) != file_bytes))


def values_held(worker):
    """In the parameters of all of this process's models. Of a sharded one, only its own rows count."""
    gc.collect()
    models = [one for one in gc.get_objects() if issubclass(type(one), LanguageModel)]
    return sum(getattr(one, "_local_tensor", one).numel() for model in models for one in model.parameters())
