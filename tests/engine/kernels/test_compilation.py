"""Triton's interpreter accepts code that its compiler refuses, so the kernels are also compiled here."""

import os
import subprocess
import sys

import pytest

from tests.support.models import make_model

H100, L40 = (90, 227 * 1024), (89, 99 * 1024)
QWEN = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.mark.parametrize(
    ("family", "sizes", "gpu", "particular"),
    [
        ("qwen3_5_moe", QWEN, H100, "_decode_rule_kernel"),
        ("gpt_oss", {"head_dim": 64}, L40, "_grouped_outer_kernel"),
    ],
)
def test_a_models_kernels_compile_for_a_gpu_and_fit_its_shared_memory(
    family, sizes, gpu, particular, tmp_path
):
    model = make_model(tmp_path / "model", family, hidden_size=256, **sizes)
    command = [sys.executable, "-m", "tests.support.compile_only", str(model), *map(str, gpu)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert {"_packed_kernel", "_decode_kernel", "_merge_kernel", "_sum_splits_kernel", particular} <= set(
        result.stdout.split()
    )
