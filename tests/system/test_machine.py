"""Finding GPUs, against a script that answers as nvidia-smi does."""

import pytest

from rlctl.system import machine
from rlctl.system.resources import Load

ANSWERS = """#!/bin/sh
case "$*" in
  "--query-gpu=index --format=csv,noheader,nounits") printf '0\\n1\\n2\\n' ;;
  "--query-gpu=memory.total --format=csv,noheader,nounits") printf '24564\\n81559\\n[N/A]\\n' ;;
  "--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total,name --format=csv,noheader,nounits")
    printf '0, GPU-a, 87, 1024, 81559, NVIDIA H100, 80GB\\n1, GPU-b, [N/A], 0, [N/A], Other\\n' ;;
  *) exit 2 ;;
esac
"""


@pytest.mark.parametrize(
    ("visible", "found"),
    [(None, ["0", "1", "2"]), ("2, 0", ["2", "0"]), ("", []), ("-1", []), ("GPU-1f2e", ["GPU-1f2e"])],
)
def test_only_the_visible_gpus_are_found(visible, found, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(ANSWERS)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.find_gpus() == found
    assert machine.memory_bytes("gpu") == 81559 * 2**20
    assert machine.measure_loads()[1:] == [
        Load("0", "NVIDIA H100, 80GB", 0.87, 2**30, 81559 * 2**20, "GPU-a"),
        Load("1", "Other", None, 0, None, "GPU-b"),
    ]


def test_a_machine_without_nvidia_smi_has_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert machine.find_gpus() == []
