"""Triton's interpreter accepts code that its compiler refuses, so the kernels are also compiled here."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.models import make_model

H100_SHARED_MEMORY = 227 * 1024
QWEN = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.mark.parametrize(
    ("family", "sizes", "particular"),
    [("qwen3_5_moe", QWEN, "_recurrent_kernel"), ("gpt_oss", {"head_dim": 64}, "_grouped_outer_kernel")],
)
def test_a_models_kernels_compile_for_an_h100_and_fit_its_shared_memory(family, sizes, particular, tmp_path):
    model = make_model(tmp_path / "model", family, hidden_size=256, **sizes)
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    command = [sys.executable, "-m", "tests.support.hopper", str(model)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    shared_memory = json.loads(result.stdout.splitlines()[-1])
    assert {"_packed_kernel", "_decode_kernel", "_grad_kv_kernel", particular} <= shared_memory.keys()
    assert max(shared_memory.values()) <= H100_SHARED_MEMORY
