"""Which errors are an OOM, and which phase gets the blame and the remedy."""

import errno

import pytest
import torch
from torch.distributed import DistBackendError

from rlctl.engine import devices
from rlctl.engine.common.faults import OutOfMemory
from rlctl.engine.inference import weight_buckets
from rlctl.engine.trainer.trainer import Trainer
from rlctl.engine.trainer.weights import UnshardedWeights
from rlctl.run.edits import AppliedEdits
from tests.support import local
from tests.support.algorithms import recipe_of
from tests.support.recipes import SHORT, write_recipe

NCCL = (
    "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error (run with NCCL_DEBUG=INFO for details), "
    "NCCL version 2.27.3\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)
CAPTURE = "CUDA error: operation failed due to a previous error during capture"


def raised_over(earlier, error):
    error.__context__ = earlier
    return error


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (DistBackendError(NCCL + "Cuda failure 2 'out of memory'"), "memory"),
        (DistBackendError(NCCL + "Cuda failure 'out of memory'"), "memory"),
        (DistBackendError(NCCL + "Failed to CUDA calloc 6291456 bytes"), "memory"),
        (DistBackendError("ncclRemoteError: socketProgress: Connection closed by remote peer"), "peer"),
        (torch.AcceleratorError("CUDA error: out of memory"), "memory"),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), "device"),
        (RuntimeError("CUDA driver error: out of memory"), "memory"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "memory"),
        (RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 101376"), None),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
            "memory",
        ),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "memory"),
        (raised_over(torch.OutOfMemoryError(), torch.AcceleratorError(CAPTURE)), "memory"),
        (raised_over(ValueError(), torch.AcceleratorError(CAPTURE)), "device"),
        (RuntimeError("HCCL function error: HcclAllReduce, error code is 24"), "memory"),
        (RuntimeError("HCCL function error: HcclAllGather\nEL0004: Failed to allocate memory."), "memory"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "memory"),
        (OSError(errno.ENOSPC, "No space left on device"), None),
    ],
)
def test_an_error_is_of_at_most_one_kind(error, kind):
    tests = {
        "memory": devices.is_out_of_memory,
        "device": devices.is_device_fault,
        "peer": devices.is_lost_peer,
    }
    assert [name for name, test in tests.items() if test(error)] == ([kind] if kind else [])


def exhaust(*_, **__):
    torch.empty(2**50, dtype=torch.uint8)


def until_given_up(folder):
    """Returns the last error, and the edits that were tried before it."""
    with pytest.raises(OutOfMemory) as failure:
        for _ in range(9):
            assert local.attempt(folder).end.cause == "out_of_memory"
    return failure.value, [edit.values for edit in AppliedEdits.read(folder.applied_edits).edits]


@pytest.mark.parametrize(
    ("owner", "name"), [(weight_buckets.BucketWriter, "pack"), (weight_buckets.BucketReader, "unpack")]
)
def test_an_oom_in_weight_sync_lowers_the_bucket_and_no_other_budget(
    owner, name, model, tmp_path, monkeypatch
):
    folder = local.stage(write_recipe(tmp_path, model), "rollout.devices_per_node=1")
    sizes, begin = [], weight_buckets.BucketWriter.begin
    monkeypatch.setattr(
        weight_buckets.BucketWriter,
        "begin",
        lambda self, weights: sizes.append(self.max_bytes) or begin(self, weights),
    )
    monkeypatch.setattr(owner, name, exhaust)
    error, edits = until_given_up(folder)
    assert error.place == "weight sync" and "rollout.bucket_mib" in error.fix
    assert edits == [{"rollout.bucket_mib": 128}, {"rollout.bucket_mib": 32}]
    assert sizes == [2**29, 2**27, 2**25]


def test_an_oom_in_scoring_lowers_the_token_budget_and_leaves_checkpointing_off(model, tmp_path, monkeypatch):
    recipe = write_recipe(
        tmp_path, model, rollout=SHORT, algorithm={"kl_coef": 0.1}, train={"micro_batch_tokens": 100}
    )
    monkeypatch.setattr(Trainer, "score", exhaust)
    error, edits = until_given_up(local.stage(recipe))
    assert error.place == "scoring"
    assert {key for edit in edits for key in edit} == {"train.micro_batch_tokens"}


@pytest.mark.parametrize(
    ("algorithm", "owner", "name"), [("sdpo", Trainer, "update_ema"), ("ppo", UnshardedWeights, "publish")]
)
def test_an_oom_in_copying_weights_lowers_nothing(algorithm, owner, name, model_of, tmp_path, monkeypatch):
    folder = local.stage(recipe_of(algorithm, tmp_path, model_of, rollout=SHORT))
    monkeypatch.setattr(owner, name, exhaust)
    error, edits = until_given_up(folder)
    assert (error.place, edits) == ("copying weights", [])
