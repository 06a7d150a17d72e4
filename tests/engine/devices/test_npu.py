"""What can be tried of the NPU device without one: its errors, and its traces."""

import gzip
import json
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

from rlctl.engine import devices
from rlctl.engine.profiling.trace import PhaseSpan, Trace
from tests.support.npus import STAND_IN
from tests.support.refusals import assert_names, refused

TORCH_RELEASE = ".".join(torch.__version__.split(".")[:2])


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("NPU out of memory. Tried to allocate 2.00 GiB", "memory"),
        ("NPU function error: call aclnnMatmul failed, error code is 207001", "memory"),
        ("NPU function error: HBM MULTI BIT ECC ERROR, error code is 507054", "device"),
        ("NPU function error: AclrtSynchronizeDeviceWithTimeout, error code is 507015", "device"),
        ("ACL stream synchronize failed, error code:507035", "device"),
        ("ACL stream synchronize failed, error code:507048\nCommunication_Error_Timeout(EI0002)", "peer"),
        ("NPU function error: SUSPECT REMOTE ERROR, error code is 507057", "peer"),
        ("HCCL function error: HcclAllGather, error code is 9", "peer"),
        ("NPU function error: call aclnnAdd failed, error code is 161002", None),
        ("shape '[507015]' is invalid", None),
    ],
)
def test_an_error_of_torch_npu_is_told_by_its_words(text, kind):
    tests = {
        "memory": devices.is_out_of_memory,
        "device": devices.is_device_fault,
        "peer": devices.is_lost_peer,
    }
    assert [name for name, test in tests.items() if test(RuntimeError(text))] == [kind] * bool(kind)


@pytest.mark.parametrize(
    ("source", "values"),
    [
        (
            "raise ModuleNotFoundError(name='torch_npu')",
            ["torch-npu", TORCH_RELEASE],
        ),
        ("raise ImportError('libhccl.so: cannot open')", ["libhccl.so", "set_env.sh"]),
        ("import a_module_of_cann", ["a_module_of_cann", "set_env.sh"]),
    ],
)
def test_a_torch_npu_that_is_broken_is_explained(source, values, tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    with refused("resources.accelerator", *values) as refusal:
        devices.torch_supports("npu")
    assert ("set_env.sh" in refusal.value.fix) == ("set_env.sh" in values)


@pytest.mark.parametrize(("broken", "event"), [("", "aclnnMatmul"), ("1", "profiler")])
def test_a_trace_has_the_drivers_phases_also_when_the_profiler_fails(broken, event, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_TEST_NOTES", str(tmp_path / "notes"))
    monkeypatch.setenv("ASCEND_TEST_BROKEN_PROFILER", broken)
    for owner, name in ((devices.streams, "torch"), (torch.distributed, "init_process_group")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # to undo what the stand-in does
    monkeypatch.setitem(
        sys.modules, "torch_npu", SimpleNamespace(**runpy.run_path(STAND_IN / "torch_npu.py"))
    )
    Trace(devices.Npu(deterministic=False)).save(
        path := tmp_path / "trace.json.gz", [PhaseSpan("train", 1000, 9000)]
    )
    _, phase, own = json.loads(gzip.decompress(path.read_bytes()))
    assert (phase["name"], phase["ts"], phase["dur"]) == ("train", 1, 8)
    assert_names(own["name"], event)
