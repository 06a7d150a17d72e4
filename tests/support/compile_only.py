"""Compiles the Triton kernels that a model launches for a GPU, on a machine that has no GPU.

Run as `python -m tests.support.compile_only FOLDER CAPABILITY SHARED_MEMORY`. No kernel runs.
Prints each kernel's name, and fails as a launch would if a kernel needs more shared memory.
"""

import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Key, Request, Trajectory
from rlctl.engine.devices import Device
from rlctl.engine.inference.native.sampler import NativeSampler
from rlctl.engine.inference.native.speculation.drafter import Drafter
from rlctl.engine.kernels import triton_matmul, triton_truncation
from rlctl.engine.kernels.triton_divergence import ScoresAndDivergence
from rlctl.engine.kernels.triton_target import is_hopper
from rlctl.engine.kernels.triton_vocabulary import Scores
from rlctl.engine.models import language_model
from rlctl.engine.models.batches import collate
from rlctl.engine.models.files import load_tokenizer
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.models.model_info import read_model_info
from rlctl.engine.trainer.placement import Placement
from rlctl.run.events import Segment


def compile_only(capability, shared_memory):
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.utils.get_device_properties.return_value = {"multiprocessor_count": 132}
    triton.runtime.driver.set_active(driver)
    launch = triton.JITFunction.run

    def compile_kernel(kernel, *arguments, warmup, **options):
        compiled = launch(kernel, *arguments, warmup=True, **options)
        if compiled.metadata.shared > shared_memory:
            raise OutOfResources(compiled.metadata.shared, shared_memory, f"shared memory in {compiled.name}")
        print(compiled.name)
        for tensor in filter(torch.is_tensor, arguments):
            tensor.data.zero_()  # an output may serve as an index

    triton.JITFunction.run = compile_kernel


def train_and_sample(folder):
    info, device = read_model_info(folder, None, load_tokenizer(folder)), Device()
    with mock.patch.object(language_model, "runs_triton", return_value=True):
        model = language_model.LanguageModel(info, device, "bfloat16", exact=True)
    Placement(device.torch, torch.bfloat16, torch.bfloat16).unsharded(model)
    key, segments = Key(1, "train", 1), [Segment("prompt", [2, 3]), Segment("model", [4] * 600)]
    batch = collate([Trajectory(key, segments, "length")], device.torch, packed=True)
    model(batch, Sampling()).logprobs.sum().backward()

    device.best_seconds = lambda step: 1.0  # with its positions zeroed, a trial step would advance
    sampler = NativeSampler(model, Drafter(), info, device, MemorySettings(256, False, 1), 64, 1, 1.0)
    sampler.add({0: Request(key, [2, 3], 2, Sampling(0.0))})
    while sampler.busy:
        sampler.step()


def distill():
    """A model takes these kernels only for tensors that are on a GPU."""
    logits = torch.zeros(2, 128, dtype=torch.bfloat16, requires_grad=True)
    scores = ScoresAndDivergence.apply(logits, logits.detach(), torch.arange(2), 1.0, 1.0, 101, 0.5, False)
    scores[2].sum().backward()


def truncate():
    """A model takes these kernels only for tensors that are on a GPU."""
    logits = torch.zeros(2, 5000, dtype=torch.bfloat16, requires_grad=True)
    cutoffs = triton_truncation.lowest_kept_logits(logits, torch.ones(2, 4))
    Scores.apply(logits, torch.arange(2), torch.ones(2), False, cutoffs)[0].sum().backward()


if __name__ == "__main__":
    compile_only(int(sys.argv[2]), int(sys.argv[3]))
    train_and_sample(Path(sys.argv[1]))
    if is_hopper():  # a model takes this kernel only for tensors that are on a GPU
        matrix = torch.zeros(16, 256, dtype=torch.bfloat16)
        triton_matmul.linear(matrix, matrix, matrix[0], triton_matmul.TILES[-1])
        distill()
        truncate()
