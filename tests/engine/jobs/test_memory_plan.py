"""What `check` says of memory, for models of real sizes on made-up machines. No weights are needed."""

import json
import re

import pytest

from rlctl.engine.models.auto_settings import choose_memory_settings
from rlctl.engine.models.memory_estimate import activation_bytes, matmul_cache_rows
from rlctl.system import machine
from rlctl.text.display import size
from tests.support import local
from tests.support.models import make_tokenizer
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names, refused

GB = 10**9
SETTING = r'([a-z_.]+) = (\[.*?\]|"\w+"|\d+\.\d+|\w+)'
_QWEN = {"vocab_size": 151_936, "num_attention_heads": 32, "head_dim": 128, "tie_word_embeddings": False}
DENSE = _QWEN | {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288}
DENSE |= {"num_hidden_layers": 36, "num_key_value_heads": 8}  # 8.19 billion parameters
MOE = _QWEN | {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768}
MOE |= {"num_hidden_layers": 48, "num_key_value_heads": 4, "num_experts": 128}  # 30.5 billion


@pytest.fixture
def plan_on(tmp_path, monkeypatch, any_server):
    def plan_on(gpu, host, *overrides, config=DENSE):
        make_tokenizer().save_pretrained(folder := tmp_path / "model")
        (folder / "config.json").write_text(json.dumps(config))
        monkeypatch.setattr(machine, "memory_bytes", lambda kind: GB * (host if kind == "cpu" else gpu))
        recipe = write_recipe(tmp_path, folder, resources={"accelerator": "gpu"})
        return local.plan_of(recipe, *overrides)

    monkeypatch.setattr("rlctl.engine.devices.torch_supports", lambda accelerator: True)
    monkeypatch.setattr("rlctl.engine.models.files.stored_shapes", lambda folder: {})
    monkeypatch.setattr("rlctl.engine.jobs.check.check_tensors", lambda model: None)
    return plan_on


def advice(plan_on, *arguments, **options):
    """The cause, the changes that are enough, and those that name a size that would still be lacking."""
    with refused("resources") as refusal:
        plan_on(*arguments, **options)
    enough, partial = {}, {}
    for change in refusal.value.fix.replace(". ", "; ").split("; "):
        shortfall = re.search(r"\(.*\d [kMGT]i?B.*\)", change)
        (partial if shortfall else enough).update(re.findall(SETTING, change))
    return refusal.value.cause, enough, partial


@pytest.mark.parametrize(
    ("overrides", "device", "host"),
    [
        ([], 8.19 * (2 + 4 + 4 + 8), 0),
        (["train.offload=optimizer"], 8.19 * (2 + 4 + 4), 8.19 * 8),
        (["train.master_dtype=bfloat16"], 8.19 * (2 + 2 + 8), 0),
        # Undoing the merge takes an eighth of the weights, and a copy of the adapter.
        (["lora.rank=16", "algorithm.kl_coef=0.1"], 8.19 * 2 * 9 / 8 + 0.0436 * 20, 8.19 * 2),
        # A sampler's copy, a share of the state, and two layers and both ends with their gradients.
        (["resources.devices_per_node=8"], 8.19 * 2 + 8.19 * 16 / 8 + 1.63 * 8, 0),
        (["resources.devices_per_node=8", "rollout.engine=vllm"], 8.19 * 16 / 8 + 1.63 * 8, 8.19 * 2 * 8),
    ],
)
def test_the_estimate_is_what_the_bytes_of_a_parameter_add_up_to(overrides, device, host, plan_on):
    plan = plan_on(200, 1000, *overrides)
    assert plan.memory_bytes / GB == pytest.approx(device, rel=0.01)
    assert plan.other_memory_bytes.get("host", 0) / GB == pytest.approx(host, rel=0.01)


def test_the_teachers_logits_count_where_they_are_saved(plan_on):
    plans = [plan_on(400, 1000, "algorithm.type=sdpo", f"algorithm.top_k={top_k}") for top_k in (0, 100)]
    for checkpointing, extra in ((False, 151_936 * 2), (True, 0)):
        whole, top = (activation_bytes(plan.model.shape, plan.recipe, checkpointing) for plan in plans)
        assert whole - top == extra


def test_matmuls_are_cached_only_if_a_whole_step_fits(model, tmp_path):
    rollout = {"prompts_per_step": 2, "samples_per_prompt": 4, "max_response_tokens": 100}
    plan = local.plan_of(write_recipe(tmp_path, model, rollout=rollout))
    step = 2 * (plan.longest_prompt_tokens + 400)
    # The packed weight takes 100 MB and a row 40 kB. The caches may have 15% of the memory.
    rows = [matmul_cache_rows(plan, [(5000, 5000)], int(memory * GB)) for memory in (0.8, 1, 10)]
    assert rows == [0, pytest.approx(1250, rel=0.02), 2 * step]


def test_each_change_that_is_called_enough_is_and_the_others_are_not(plan_on):
    cause, enough, partial = advice(plan_on, 80, 1000)
    assert_names(cause, "GPU", "trainer", size(80 * GB))
    assert enough == {
        "lora.rank": "16",
        "train.offload": '["optimizer", "parameters"]',
        "resources.devices_per_node": "4",
        "resources.nodes": "4",
    }
    assert partial == {"train.master_dtype": '"bfloat16"'}
    for key, value in enough.items():
        assert plan_on(80, 1000, f"{key}={value}").memory_bytes < 80 * GB


def test_an_adapter_that_is_too_large_for_its_experts_can_leave_them_out(plan_on):
    _, enough, _ = advice(plan_on, 80, 1000, "lora.rank=16", config=MOE)
    assert enough["lora.targets"] == '["q_proj", "k_proj", "v_proj", "o_proj"]'
    plan = plan_on(80, 1000, "lora.rank=16", f"lora.targets={enough['lora.targets']}", config=MOE)
    assert plan.memory_bytes < 80 * GB


def test_bfloat16_masters_are_not_advised_at_a_rate_that_they_would_round_away(plan_on):
    _, enough, partial = advice(plan_on, 120, 1000, "train.lr=1e-6")
    assert "train.master_dtype" not in enough | partial


def test_offloading_is_neither_advised_nor_allowed_on_a_host_with_no_room(plan_on):
    _, enough, partial = advice(plan_on, 80, 32)
    assert "train.offload" not in enough | partial and "lora.rank" in enough
    cause, _, _ = advice(plan_on, 80, 32, 'train.offload=["parameters", "optimizer"]')
    assert_names(cause, "host", size(32 * GB))
    notes = plan_on(80, 150, 'train.offload=["parameters", "optimizer"]').notes
    assert any("checkpoint.save" in note and size(150 * GB) in note for note in notes)


def test_a_server_needs_its_model_within_its_share_and_its_share_beside_the_trainer(plan_on):
    served = ["rollout.engine=vllm", "lora.rank=8", "resources.devices_per_node=2"]
    cause, enough, partial = advice(plan_on, 80, 1000, *served, config=MOE)
    assert_names(cause, "rollout.memory_share", "vllm")
    assert enough == {"rollout.tensor_parallel": "2", "rollout.devices_per_node": "1"}
    assert partial == {"rollout.memory_share": "0.55"}

    cause, enough, _ = advice(plan_on, 80, 1000, *served, "rollout.memory_share=0.9", config=MOE)
    assert_names(cause, "rollout.memory_share", "trainer")
    assert enough["train.offload"] == '["optimizer", "parameters"]'


def test_a_sampler_with_devices_of_its_own_needs_the_whole_model_there(plan_on):
    apart = ["rollout.devices_per_node=1", "resources.devices_per_node=8", "lora.rank=8"]
    assert plan_on(80, 1000, *apart, config=MOE).other_memory_bytes["rollout"] / GB == pytest.approx(61, 0.01)
    cause, enough, partial = advice(plan_on, 40, 1000, *apart, config=MOE)
    assert_names(cause, "rollout", size(40 * GB))
    assert (enough, partial) == ({}, {})


def test_qlora_is_advised_for_a_small_card_and_plans_for_such_a_card_on_any_other(plan_on):
    assert advice(plan_on, 16, 64, "lora.rank=16")[1]["model.quantization"] == '"nf4"'
    nf4, int8 = (plan_on(16, 64, "lora.rank=16", f"model.quantization={one}") for one in ("nf4", "int8"))
    linear = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    assert int8.memory_bytes - nf4.memory_bytes == linear * (8 - 4.5) / 8
    small, large = (choose_memory_settings(nf4, nf4.recipe, gib * 2**30) for gib in (16, 80))
    assert small == large
    assert small.gradient_checkpointing
