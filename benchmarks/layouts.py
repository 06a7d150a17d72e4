"""A rank's peak memory under context and expert parallelism, against a single rank's.

The ranks share one GPU and speak NCCL over loopback, so this says nothing about speed. Each case is one SFT
step with a micro-batch for each of three sequences: a short one that allocates the gradients, a second short
one, and the measured sequence.

python -m benchmarks.layouts [CASE ...]
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.multiprocessing

from benchmarks import models
from benchmarks.harness import write_rows
from benchmarks.hooks import random_weights
from benchmarks.models import Architecture
from rlctl.config.load import recipe_file
from rlctl.config.placement import place
from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.jobs.check import check
from rlctl.engine.losses.supervised import SftLoss
from rlctl.engine.models import files
from rlctl.engine.workers.train_worker import TrainWorker
from rlctl.run.events import Segment
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.resources import Slots

RANKS, LONG, SHORT = 4, 65_536, 64
_CONTEXT, _EXPERTS = f"train.context_parallel={RANKS}", f"train.expert_parallel={RANKS}"
_MOE = models.QWEN3_30B_A3B | {"num_hidden_layers": 4}
# The ranks take turns on the GPU, and each moves only what fits NCCL's buffers in a turn.
_SHARED_GPU = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_BUFFSIZE": str(2**26),
    "NCCL_P2P_NET_CHUNKSIZE": str(2**23),
    "NCCL_SOCKET_NTHREADS": "2",
    "NCCL_NSOCKS_PERTHREAD": "1",
}
_RECIPE = """
    model.path = "model"
    algorithm.type = "sft"
    data.train = "rows.jsonl"
    train = { batch_size = 1, gradient_checkpointing = true, micro_batch_tokens = 64 }
"""


class Measurement(NamedTuple):
    """The memory is that of the rank that has the most, in GiB."""

    peak: float
    added: float
    """What the measured micro-batch adds to the memory that was allocated before it."""
    added_by_short: float
    """The same for a short sequence: the gathered weights and the buffers for their gradients."""
    loss: float
    grad_norm: float


def _sequence(tokens: int, vocabulary: int) -> Trajectory:
    ids = np.random.default_rng(tokens).integers(vocabulary, size=tokens + 1).tolist()
    arrays = {"weight": np.full(tokens, 1 / tokens, np.float32)}
    return Trajectory(
        Key(1, "train", 0), [Segment("prompt", ids[:1]), Segment("model", ids[1:])], "stop", arrays
    )


def _rank(rank: int, plan: Plan, rendezvous: Path, tokens: int, results: Any) -> None:
    os.environ.update(_SHARED_GPU, NCCL_HOSTID=f"rank-{rank}")
    random_weights.patch(files)
    worker = TrainWorker(plan, rank, rendezvous)
    worker.load_models(worker.tune())
    before: list[int] = []
    peaks: list[int] = []
    trainer = worker._policy.trainers["policy"]
    micro_batches = trainer._micro_batches

    def measured(splits: Any) -> Any:
        for micro_batch in micro_batches(splits):
            torch.cuda.synchronize()
            before.append(torch.cuda.memory_allocated())
            torch.cuda.reset_peak_memory_stats()
            yield micro_batch
            peaks.append(torch.cuda.max_memory_allocated())

    trainer._micro_batches = measured  # type: ignore[method-assign]
    sequences = [_sequence(length, plan.model.shape.vocabulary) for length in (SHORT - 2, SHORT - 1, tokens)]
    update = worker.train(sequences, SftLoss(), 0.0)
    _, by_short, added = np.subtract(peaks, before) / 2**30
    peak = torch.cuda.max_memory_allocated() / 2**30
    results.put(Measurement(peak, added, by_short, update.sums["loss"], update.grad_norm))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def measure(architecture: Architecture, tokens: int, ranks: int, *layout: str) -> Measurement:
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        root = Path(name)
        models.write_model(
            architecture | {"eos_token_id": 0, "max_position_embeddings": LONG}, root / "model"
        )
        write_rows(root / "rows.jsonl", [{"prompt": "w1", "completion": " w2"}])
        (root / "recipe.toml").write_text(_RECIPE)
        loaded = recipe_file.load(str(root / "recipe.toml"), [f"resources.devices_per_node={ranks}", *layout])
        folder = RunFolder(root / "run")
        folder.code.mkdir(parents=True)
        plan = check(*place(loaded, [Slots(cpus=2 * ranks, gpus=ranks)]), folder, [], here=False)
        results = torch.multiprocessing.get_context("forkserver").SimpleQueue()
        arguments = plan, root / "ranks", tokens, results
        torch.multiprocessing.start_processes(_rank, arguments, ranks, start_method="forkserver")
        return Measurement(*np.max([results.get() for _ in range(ranks)], 0))


def _compare(one: float, many: float) -> str:
    return f"{one:.2f} GiB on one rank, {many:.2f} on each of {RANKS} ({many / one:.1%})"


def activations(title: str, architecture: Architecture, *layout: str) -> None:
    one, many = measure(architecture, LONG, 1), measure(architecture, LONG, RANKS, *layout)
    alone, shared = (each.added - each.added_by_short for each in (one, many))
    print(
        f"{title}, {LONG:,} tokens, {' '.join(layout)}\n"
        f"  activations: {_compare(alone, shared)}\n"
        f"  with the weights' buffers: {_compare(one.added, many.added)}\n"
        f"  peak: {one.peak:.2f} and {many.peak:.2f} GiB; loss: {one.loss:.6f} and {many.loss:.6f}; "
        f"gradient norm: {one.grad_norm:.5f} and {many.grad_norm:.5f}",
        flush=True,
    )


def experts() -> None:
    """The experts' memory is the peak of a short step, less that of a model with half as many, times two."""

    def gib(ranks: int, *layout: str) -> float:
        whole, half = (measure(_MOE | {"num_experts": count}, SHORT, ranks, *layout) for count in (128, 64))
        return 2 * (whole.peak - half.peak)

    one, many = gib(1), gib(RANKS, _EXPERTS)
    print(
        f"Four layers of Qwen3-30B-A3B, {_EXPERTS}\n  experts: {_compare(one, many)}",
        flush=True,
    )


CASES = {
    "dense": lambda: activations("Qwen3-0.6B", models.qwen3(), _CONTEXT),
    "hybrid": lambda: activations("Qwen3.5-0.8B", models.QWEN3_5_0_8B, _CONTEXT),
    "moe": lambda: activations("Four layers of Qwen3-30B-A3B", _MOE, _CONTEXT, _EXPERTS),
    "experts": experts,
}

if __name__ == "__main__":
    torch.multiprocessing.set_forkserver_preload(
        ["benchmarks.models", "rlctl.engine.jobs.check", TrainWorker.__module__, "torch.distributed.fsdp"]
    )
    for case in sys.argv[1:] or CASES:
        CASES[case]()
