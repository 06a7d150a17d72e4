"""Finding NPUs, placing a recipe on them, and the variables that its run keeps."""

import pytest

from rlctl.cli.machine_options import parse_devices
from rlctl.config.placement import place
from rlctl.config.recipe import Recipe
from rlctl.system import machine
from rlctl.system.environment import Environment
from rlctl.system.resources import Demand, DeviceNames, Load, Slots
from tests.support import npus
from tests.support.refusals import refused

GIB = 2**30


@pytest.fixture
def install(tmp_path, monkeypatch):
    for name in ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return lambda table: monkeypatch.setenv("PATH", npus.machine_with(table, tmp_path)["PATH"])


@pytest.mark.parametrize(
    ("table", "largest", "chips"),
    [
        (npus.ONE_CHIP_CARDS, 64, [("910B3", 0.87, 40 * GIB, 64 * GIB), ("910B4-1", 0, 3 * GIB, 32 * GIB)]),
        (npus.TWO_CHIP_CARDS, 64, [("910", n / 10, n * GIB, 64 * GIB) for n in (1, 2, 3, 4)]),
        (npus.WITHOUT_HBM, 21, [("310P3", 0.05, 2 * GIB, 21 * GIB), ("310P3", None, None, None)]),
        (npus.NAME_IN_ITS_OWN_CELL, 128, [("950PR", 1, 8 * GIB, 128 * GIB)]),
        ("dcmi module initialize failed. ret is -8005\n", 0, []),
    ],
    ids=["910B", "A3", "310P", "950", "no driver"],
)
def test_each_chip_is_an_npu_and_they_are_numbered_from_zero(table, largest, chips, install):
    install(table)
    assert machine.find_devices() == DeviceNames(npus=["0", "1", "2", "3"][: len(chips)])
    assert machine.memory_bytes("npu") == largest * GIB
    assert machine.measure_loads()[1:] == [
        Load(f"npu:{index}", f"Ascend {name}", *usage) for index, (name, *usage) in enumerate(chips)
    ]


@pytest.mark.parametrize(("visible", "found"), [("3, 1", ["1", "3"]), ("", []), ("2,2,10", ["2"])])
def test_only_the_visible_npus_are_found_and_in_rising_order(visible, found, install, monkeypatch):
    install(npus.TWO_CHIP_CARDS)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert machine.find_npus() == found


def test_devices_names_npus_unless_a_gpu_is_visible(install, monkeypatch):
    install(npus.TWO_CHIP_CARDS)
    assert parse_devices("3,0,3") == DeviceNames(npus=["0", "3"])
    assert parse_devices("") == DeviceNames()
    with refused("--devices", "NPU", 10, "0, 1, 2, 3"):
        parse_devices("10")
    monkeypatch.setattr(machine, "find_gpus", lambda: ["0", "1"])
    assert parse_devices("1,0") == DeviceNames(gpus=["1", "0"])


@pytest.mark.parametrize(
    ("asked", "nodes", "accelerator", "dtype", "each"),
    [
        ("auto", [Slots(8), Slots(8, 0, 4)], "npu", "bfloat16", Slots(2, 0, 2)),
        ("auto", [Slots(8, 0, 4), Slots(8, 2)], "gpu", "bfloat16", Slots(4, 2)),
        ("auto", [Slots(8)], "cpu", "float32", Slots(8)),
        ("npu", [Slots(8, 2)], "npu", "bfloat16", Slots(2, 0, 2)),
        ("cpu", [Slots(8, 0, 4)], "cpu", "float32", Slots(8)),
    ],
)
def test_auto_means_gpus_or_else_npus_or_else_the_cpu(asked, nodes, accelerator, dtype, each):
    table = {"model": {"path": "m"}, "data": {"train": "rows.jsonl"}, "reward": [{"type": "math"}]}
    recipe = Recipe.model_validate(table | {"resources": {"accelerator": asked, "devices_per_node": 2}})
    placed, demand = place(recipe, nodes)
    assert (placed.resources.accelerator, placed.model.dtype, demand) == (
        accelerator,
        dtype,
        Demand(each, 1, 2),
    )


def test_a_run_keeps_the_settings_of_cann_and_the_engines_but_no_devices_addresses_or_keys(monkeypatch):
    kept = ["ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "TOOLCHAIN_HOME", "ATB_HOME_PATH", "ASDOPS_LOG_LEVEL"]
    kept += [
        "HCCL_BUFFSIZE",
        "LCCL_DETERMINISTIC",
        "TASK_QUEUE_ENABLE",
        "VLLM_LOGGING_LEVEL",
        "SGLANG_SET_CPU_AFFINITY",
    ]
    dropped = ["ASCEND_RT_VISIBLE_DEVICES", "ASCEND_VISIBLE_DEVICES", "HCCL_IF_IP", "VLLM_HOST_IP"]
    dropped += ["VLLM_API_KEY", "SGLANG_ADMIN_TOKEN", "SGLANG_API_KEY"]
    for name in kept + dropped:
        monkeypatch.setenv(name, "from the shell")
    environment = Environment.capture({}, ["SGLANG_API_KEY"])
    assert {name for name, value in environment.variables.items() if value == "from the shell"} == set(kept)
    assert environment.secrets == {"SGLANG_API_KEY": "from the shell"}


@pytest.mark.parametrize(
    ("default", "rival"),
    [("PYTORCH_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"), ("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_IF_BASE_PORT")],
)
def test_a_default_gives_way_to_another_variable_for_the_same_thing(default, rival, monkeypatch):
    for name in (default, rival):
        monkeypatch.delenv(name, raising=False)
    assert default in Environment.capture({}, ()).variables
    assert default not in Environment.capture({rival: "x"}, ()).variables
    monkeypatch.setenv(rival, "x")
    assert default not in Environment.capture({}, ()).variables
