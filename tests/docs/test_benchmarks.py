"""The benchmarks that the manual gives as the method of its figures still load, and count what it says."""

import gzip
import importlib
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from benchmarks import floor, models
from benchmarks.harness import recipe_arguments
from benchmarks.kernel_times import top_kernels
from benchmarks.reference_step import against_floor
from benchmarks.workloads import WORKLOADS
from tests.docs.pages import DOCS

MODULES = set(re.findall(r"python -m (benchmarks\.\w+)", (DOCS / "reference/performance.md").read_text()))
NOTHING = floor.Sizes(dense_parameters=0, windows=(), query_width=1, kv_width=1)


@pytest.mark.parametrize("module", sorted(MODULES - {"benchmarks.chaos"}))  # test_chaos.py runs that package
def test_a_benchmark_imports(module):
    assert importlib.import_module(module).__doc__


def test_the_reference_workload_has_the_floor_that_the_manual_gives():
    workload = WORKLOADS["reference"]
    sizes, lengths = floor.Sizes.of(models.meta_model(workload.model)), workload.lengths()[0]
    assert round(floor.decoding_bytes(sizes, 100, lengths) / 1024 / 1e9, 1) == 16.6
    assert round(floor.training_flops(sizes, 100, lengths) / 1e15, 2) == 1.06


def test_the_floor_reads_a_hybrids_sizes_from_its_configuration():
    sizes = floor.Sizes.of(models.meta_model(models.QWEN3_6_35B_A3B))
    assert sizes.windows == (np.inf,) * 10
    assert sizes.state == 30 * 32 * 128 * 128
    assert sizes.expert_parameters == 40 * 3 * 2048 * 512
    assert round((sizes.dense_parameters + 8 * sizes.expert_parameters) / 1e9) == 3


@pytest.mark.parametrize("window", [30, 150, 350, np.inf])
def test_the_floor_counts_the_keys_in_the_window_and_a_prompts_keys_once_per_group(window):
    prompt, lengths = 100, [200, 300]
    keys = {
        (position, key, sample if key >= prompt else "shared")
        for sample, length in enumerate(lengths)
        for position in range(prompt, prompt + length)
        for key in range(position)
        if position - key <= window
    }
    counted = floor.decoding_bytes(replace(NOTHING, windows=(window,)), prompt, np.array([lengths]))
    assert counted == pytest.approx(len(keys) * 2 * 2, rel=0.01)


@pytest.mark.parametrize(("entropy", "experts"), [(1.0, 3.75 + 2), (0.5, 3 + 2), (0.0, 2 + 2)])
def test_the_floor_counts_fewer_experts_when_the_load_is_uneven(entropy, experts):
    """Two tokens that each take 2 of M experts share 4 / M of them. The second step has a single token."""
    sizes = replace(NOTHING, expert_parameters=1, experts=16, active_experts=2)
    assert floor.decoding_bytes(sizes, 5, np.array([[1, 2]]), entropy) == pytest.approx(2 * experts)


def test_the_floor_reads_a_float32_state_once_a_token():
    assert floor.decoding_bytes(replace(NOTHING, state=10), 5, np.array([[3, 4]])) == 4 * 10 * 7


@pytest.mark.parametrize(("frozen", "flops"), [(False, 6), (True, 4)])
def test_the_floor_trains_only_the_active_experts(frozen, flops):
    sizes = replace(NOTHING, dense_parameters=100, expert_parameters=10, experts=16, active_experts=2)
    assert floor.training_flops(sizes, 5, np.array([[3, 4]]), frozen=frozen) == flops * 120 * 12


def test_the_floor_of_episodes_decodes_the_turns_and_prefills_the_rest_once():
    """Two episodes have a prompt of 10 tokens, a turn of 2, an observation of 4 and a turn of 2."""
    work = floor.episode_work(replace(NOTHING, dense_parameters=100), 30, 10, (1, 2), [2, 4, 2])
    assert work == (2 * 100 * 4, 2 * 70 * (10 + 2 * 4))
    # On average, a token of the turns has 1 and then 7 keys of its own, and an observation's token has 14.
    work = floor.episode_work(replace(NOTHING, windows=(np.inf,)), 0, 10, (1, 2), [2, 4, 2])
    assert work == (4 * (4 * 10 + 2 * (2 * 1 + 2 * 7)), 4 * (10 * 5 + 2 * 4 * 14))


@pytest.mark.parametrize(
    ("metrics", "complaint"),
    [
        ({"logprob_gap/tokens": 128, "grad_norm": 1.0}, "moe/entropy"),
        ({"logprob_gap/tokens": 127, "grad_norm": 1.0, "moe/entropy": 1.0}, "128 tokens"),
        ({"logprob_gap/tokens": 128, "grad_norm": 0.0, "moe/entropy": 1.0}, "gradient norm"),
    ],
)
def test_a_step_that_the_floor_cannot_describe_gets_no_ratio(metrics, complaint):
    line = against_floor(WORKLOADS["moe"].stand_in(), floor.Rates(1.0, 1.0), [{"step": 1} | metrics])
    assert line.keys() == {"error"}
    assert complaint in line["error"]


def test_kernels_are_summed_by_the_phase_in_which_they_start(tmp_path):
    events = [
        ("phase", "sample", 0, 10_000),
        ("phase", "train", 10_000, 20_000),
        ("kernel", "norm", 0, 1000),
        ("kernel", "matmul", 1000, 1000),
        ("kernel", "matmul", 1500, 3500),  # it starts early, and waits for the kernel before it
        ("cpu_op", "aten::mm", 0, 9000),
        ("kernel", "norm", 11_000, 7000),
    ]
    trace = {"traceEvents": [dict(zip(("cat", "name", "ts", "dur"), event, strict=True)) for event in events]}
    (tmp_path / "trace").write_bytes(gzip.compress(json.dumps(trace).encode()))
    assert [" ".join(line.split()) for line in top_kernels(tmp_path / "trace", count=4)] == [
        "sample: 10 ms, with 5 ms in 3 kernels",
        "4 ms 2 x 2000.0 us matmul",
        "1 ms 1 x 1000.0 us norm",
        "5 ms idle before the end of the phase",
        "train: 20 ms, with 7 ms in 1 kernels",
        "7 ms 1 x 7000.0 us norm",
        "12 ms idle before the end of the phase",
    ]


def test_a_workloads_run_gets_random_weights_and_scripted_lengths(rlctl, tmp_path):
    workload = replace(WORKLOADS["inexact"].stand_in(), steps=1, profiled_tokens=3)
    overrides = ["resources.accelerator=cpu", "checkpoint.save=weights", "train.lr=1e-9"]
    run = rlctl("submit", *recipe_arguments(tmp_path, workload.make(tmp_path), overrides)).stdout.strip()
    rlctl("wait", run)
    assert [step["response_tokens/mean"] for step in rlctl.json("metrics", run)] == [16, 3]
    (saved,) = Path(rlctl.json("show", run)["dir"]).glob("checkpoints/step-*2/*.safetensors")
    weights = load_file(saved)
    assert weights["model.embed_tokens.weight"].std() == pytest.approx(0.02, rel=0.01)
    assert weights["model.norm.weight"].tolist() == [1.0] * 64
