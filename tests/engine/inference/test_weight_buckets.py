"""Buckets of weights in the two shared buffers that every weight sync uses again."""

import threading
from types import SimpleNamespace

import pytest
import torch

from rlctl.engine.devices import PinnedMemory
from rlctl.engine.inference.servers.inside import rlctl_weights
from rlctl.engine.inference.weight_buckets import BucketReader, BucketWriter

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def weights_of(device="cpu"):
    """Several buckets of 8 KiB. One tensor is larger than that, and a float32 follows an odd bfloat16."""
    weights = {f"layer.{n}": torch.randn(30, 50) for n in range(4)}
    weights |= {"odd": torch.randn(3).bfloat16(), "scalar": torch.randn(()), "large": torch.randn(9000)}
    weights |= {"transposed": torch.randn(20, 70).T, "empty": torch.empty(0, 4)}
    return {name: weight.to(device) for name, weight in weights.items()}


def sync(writer, weights, load):
    """Load each bucket only after the next has been packed. Returns the buckets."""
    writer.begin(iter(weights.items()))
    buckets = [writer.pack(None, writes=True)]
    while buckets[-1]:
        buckets.append(writer.pack(None, writes=True))
        load(buckets[-2])
    return buckets[:-1]


def assert_arrives(writer, reader, device):
    weights = weights_of(device)
    found = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    buckets = sync(writer, weights, lambda bucket: reader.unpack(bucket, found))
    torch.testing.assert_close(found, weights, rtol=0, atol=0)
    return buckets


@pytest.mark.parametrize("device", DEVICES)
def test_every_sync_after_the_first_goes_through_the_same_two_buffers(device):
    writer, reader = BucketWriter(2**13, torch.device(device)), BucketReader(torch.device(device))
    assert len(assert_arrives(writer, reader, device)) == 6
    files = [{one.path.stat().st_ino for one in assert_arrives(writer, reader, device)} for _ in range(2)]
    assert len(files[0]) == 2 and files[0] == files[1]


@pytest.mark.parametrize("device", DEVICES)
def test_a_reader_follows_a_new_writer_whose_buffer_has_the_old_path(device):
    reader = BucketReader(torch.device(device))
    (first,) = assert_arrives(BucketWriter(2**20, torch.device(device)), reader, device)
    (second,) = assert_arrives(BucketWriter(2**20, torch.device(device)), reader, device)
    assert first.path == second.path


def test_a_lower_bucket_size_shrinks_the_buffers():
    writer, reader = BucketWriter(2**20, torch.device("cpu")), BucketReader(torch.device("cpu"))
    (whole,) = assert_arrives(writer, reader, "cpu")
    size = whole.path.stat().st_size
    writer.max_bytes = 2**13
    assert_arrives(writer, reader, "cpu")
    assert all(bucket.path.stat().st_size < size for bucket in assert_arrives(writer, reader, "cpu"))


def test_vllm_may_keep_tensors_while_later_buckets_overwrite_the_buffers():
    weights, kept = weights_of(), {}
    model = SimpleNamespace(load_weights=kept.update)
    writer = BucketWriter(2**13, torch.device("cpu"))
    sync(writer, weights, lambda bucket: rlctl_weights.load(model, str(bucket.path)))
    torch.testing.assert_close(kept, weights, rtol=0, atol=0)


@pytest.mark.parametrize("error", [0, 1])
def test_memory_is_registered_in_another_thread_and_unregistered_only_after_success(error, monkeypatch):
    threads, unregistered, memory = [], [], torch.zeros(8, dtype=torch.uint8)
    runtime = SimpleNamespace(
        cudaHostRegister=lambda *_: threads.append(threading.current_thread()) or error,
        cudaHostUnregister=unregistered.append,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    pinned = PinnedMemory(memory, torch.device("cuda"))
    assert unregistered == [] and threads[0] is not threading.current_thread()
    del pinned
    assert unregistered == ([] if error else [memory.data_ptr()])


@pytest.mark.gpu
def test_a_refused_registration_leaves_the_gpu_usable(capsys):
    memory, device = torch.ones(2**20, dtype=torch.uint8), torch.device("cuda")
    target = torch.zeros_like(memory, device=device)
    pinned = PinnedMemory(memory, device)
    assert pinned.bytes.is_pinned()
    refused = PinnedMemory(memory, device)  # CUDA registers a range only once
    assert "cudaHostRegister failed" in capsys.readouterr().err
    refused.copy(target, memory)
    assert target.sum() == 2**20
