"""LoRA, against peft's own model."""

import json
from unittest import mock

import peft
import pytest
import torch
import transformers

from rlctl.config.load import recipe_file
from rlctl.config.placement import place
from rlctl.config.schema.lora import Lora
from rlctl.engine.jobs import export
from rlctl.engine.jobs.check import check
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.lora import Adapter
from rlctl.engine.models.meta_model import meta_model
from rlctl.engine.trainer import weights
from rlctl.engine.workers.parts.loader import ModelLoader
from rlctl.run import checkpoints, code
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, SourceRun
from rlctl.system.resources import Slots
from tests.support import local, reference
from tests.support.local import ACCELERATORS
from tests.support.models import load_plain
from tests.support.published import make_published
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance
from tests.support.refusals import assert_names, refused

LORA = {"rank": 4, "alpha": 12}
EACH_STEP = {"every_steps": 1, "keep": 9}


def exported(result, step, target, **options):
    export.run(str(result.folder.root), step, str(target), None, {}, **options)
    return target


def in_peft(model, adapter):
    return peft.PeftModel.from_pretrained(load_plain(model), adapter, is_trainable=True).eval()


def second_step(model, result, folder):
    """The gradient and the KL divergence that peft gives. In the first step, half the gradient is 0."""
    plain = in_peft(model, exported(result, 1, folder, adapter=True))
    return reference.adapter_step(plain, result.samples(2))


def two_steps(folder, model, lora=LORA, train=None, **tables):
    train = GRADIENT_IN_CHECKPOINT | {"steps": 2, "lr": 1e-2, "micro_batch_tokens": 150} | (train or {})
    algorithm = {"kl_coef": 0.5, "kl_estimator": "k3", "kl_in": "loss"}
    return write_recipe(
        folder, model, lora=lora, train=train, algorithm=algorithm, checkpoint=EACH_STEP, **tables
    )


@pytest.mark.parametrize(
    ("architecture", "targets", "train"),
    [
        ("qwen3", [], {}),
        ("qwen2", ["v_proj", "up_proj"], {"gradient_checkpointing": True}),
        ("gpt2", [], {"gradient_checkpointing": True}),
        ("qwen3_moe", [], {}),
        ("qwen3_5_moe", [], {"gradient_checkpointing": True}),
        ("gpt_oss", [], {}),
    ],
)
def test_the_gradient_and_the_reference_are_pefts(architecture, targets, train, model_of, tmp_path):
    model = model_of(architecture)
    result = local.run(two_steps(tmp_path, model, LORA | {"targets": targets}, train))
    gradients, kl = second_step(model, result, tmp_path / "adapter")
    assert distance(result.tensors(2, "exp_avg"), gradients) < 1e-4
    assert result.metrics[2]["kl"] == pytest.approx(kl, rel=1e-3)
    assert result.metrics[1]["kl"] == 0 < 1e-3 < kl
    assert result.metrics[2]["logprob_gap/max"] < 1e-4
    assert result.tensors(2).keys() == gradients.keys()
    assert_names(result.log, sum(map(torch.numel, gradients.values())))

    merged = in_peft(model, exported(result, 2, tmp_path / "second", adapter=True)).merge_and_unload()
    actual = load_plain(exported(result, 2, tmp_path / "merged")).state_dict()
    assert (
        distance(actual, merged.state_dict()) < 1e-6 < 1e-2 < distance(actual, load_plain(model).state_dict())
    )


@pytest.mark.parametrize(
    "offload", [[], ["parameters", "optimizer", "activations"]], ids=["kept", "offloaded"]
)
@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_in_bfloat16_there_is_no_gap_and_a_resume_is_bit_for_bit(accelerator, offload, model, tmp_path):
    recipe = two_steps(
        tmp_path,
        model,
        train={"steps": 3, "offload": offload, "deterministic": True},
        rollout=SHORT | {"true_on_policy": True},
        resources={"accelerator": accelerator},
    )
    unbroken, folder = (
        local.run(recipe, "model.dtype=bfloat16"),
        local.stage(recipe, "model.dtype=bfloat16"),
    )
    assert [unbroken.metrics[step]["logprob_gap/max"] for step in (1, 2, 3)] == [0, 0, 0]
    assert (
        distance(unbroken.tensors(2, "exp_avg"), second_step(model, unbroken, tmp_path / "adapter")[0]) < 0.1
    )
    local.attempt(folder, pause_after=2)
    resumed = local.attempt(folder)
    assert resumed.samples(3) == unbroken.samples(3)
    assert distance(resumed.tensors(3), unbroken.tensors(3)) == 0


@pytest.mark.parametrize(
    ("architecture", "offloaded"),
    [("qwen3_moe", []), ("qwen3_5_moe", []), ("gpt_oss", []), ("gpt_oss", ["parameters", "activations"])],
)
@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_adapted_experts_and_routers_have_no_gap(accelerator, architecture, offloaded, model_of, tmp_path):
    recipe = two_steps(
        tmp_path,
        model_of(architecture),
        train={"offload": offloaded},
        rollout=SHORT | {"true_on_policy": True},
        resources={"accelerator": accelerator},
    )
    result = local.run(recipe, "model.dtype=bfloat16")
    assert result.metrics[2]["logprob_gap/max"] == 0 < result.metrics[2]["kl"]
    factors = [factor for name, factor in result.tensors(1).items() if ".mlp." in name and "lora_B" in name]
    assert len(factors) >= 6
    assert all(factor.any() for factor in factors)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_a_merge_is_undone_bit_for_bit_and_only_a_large_update_needs_the_host(
    accelerator, dtype, model_of, tmp_path, monkeypatch
):
    recipe = write_recipe(tmp_path, model_of("gpt_oss"), lora=LORA, resources={"accelerator": accelerator})
    loader = ModelLoader(local.plan_of(recipe, f"model.dtype={dtype}"))
    model = loader.meta_model(LanguageModel, loader.recipe.lora)
    held = weights.UnshardedWeights(model, loader.placement, loader.load_starting_weights)
    live = {name: weight.detach() for name, weight in model.base_parameters().items()}
    base = {name: weight.clone() for name, weight in live.items()}
    on_host = mock.Mock(wraps=weights.offload.on_host)
    monkeypatch.setattr(weights.offload, "on_host", on_host)
    monkeypatch.setattr(weights, "_PINNED_BYTES", 1024)
    torch.manual_seed(0)
    for size, uses_host in [(3e-4, False), (1.0, True), (3e-4, True)]:
        for name, master in held.masters.items():
            if "lora_B" in name:
                master.data.normal_(std=size)
        merged = {name: weight.clone() for name, weight in held.merged_parameters(held.masters)}
        held.sampling(True)
        assert distance(live, merged) == 0 < distance(live, base)
        assert distance(dict(held.merged_parameters(held.masters)), merged) == 0
        held.sampling(False)
        assert distance(live, base) == 0
        assert on_host.called == uses_host


SHARED_EXPERT = [f"shared_expert.{name}_proj.weight" for name in ("gate", "up", "down")]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize(
    ("architecture", "targets", "expected"),
    [
        ("qwen3_moe", [], [*EXPERTS, "gate.weight"]),
        ("qwen3_5_moe", [], [*EXPERTS, "gate.weight", *SHARED_EXPERT, "shared_expert_gate.weight"]),
        ("gpt_oss", [], [*EXPERTS, "router.weight"]),
        ("qwen3_moe", ["experts.gate_up_proj", "gate"], ["experts.gate_up_proj", "gate.weight"]),
        ("qwen3_5_moe", ["gate_proj", "up_proj", "down_proj"], [*EXPERTS, *SHARED_EXPERT]),
        ("qwen3_5_moe", ["shared_expert.gate_proj", "in_proj_qkv"], SHARED_EXPERT[:1]),
        ("gpt_oss", ["router", "down_proj"], ["router.weight", "experts.down_proj"]),
    ],
)
def test_targets_reach_the_experts_and_the_router(architecture, targets, expected, model_of):
    adapter = Adapter(
        meta_model(model_of(architecture), False), Lora(rank=4, targets=targets), is_native=True
    )
    assert {name.partition(".mlp.")[2] for name in adapter.targets if ".mlp." in name} == set(expected)
    assert not any("conv1d" in name for name in adapter.targets)


@pytest.mark.parametrize(("target", "word"), [("gate_proj", "up_proj"), ("conv1d", "in_proj_qkv")])
def test_half_of_a_fused_expert_or_a_convolution_is_refused(target, word, model_of):
    with refused("lora.targets", word):
        Adapter(meta_model(model_of("qwen3_5_moe"), False), Lora(rank=4, targets=[target]), is_native=True)


def test_the_model_is_held_once_and_in_the_compute_dtype(model, tmp_path, monkeypatch):
    built, build = [], LanguageModel.__init__
    monkeypatch.setattr(
        LanguageModel, "__init__", lambda self, *a, **k: built.append(self) or build(self, *a, **k)
    )
    result = local.run(two_steps(tmp_path, model, rollout=SHORT), "model.dtype=bfloat16")
    assert result.metrics[2]["kl"] > 0
    assert [{tensor.dtype for tensor in each.parameters()} for each in built] == [{torch.bfloat16}]
    assert {tensor.dtype for tensor in result.tensors(2).values()} == {torch.float32}


def test_the_adapter_starts_as_the_seed_says(model, tmp_path):
    recipe = write_recipe(tmp_path, model, lora=LORA, rollout=SHORT, train={"lr": 0.0})
    first, again, other = (local.run(recipe, f"seed={seed}").tensors(1) for seed in (1, 1, 2))
    assert distance(first, again) == 0 < 1 < distance(first, other)
    query, key = (first[f"model.layers.0.self_attn.{name}_proj.lora_A.default.weight"] for name in "qk")
    assert not torch.equal(query, key)
    assert 0.9 / 48**0.5 < query.abs().max() <= 1 / 48**0.5  # peft's bound


def test_a_sampler_with_a_device_of_its_own_gets_the_trainers_bits(model, tmp_path):
    recipe = two_steps(tmp_path, model, rollout={"true_on_policy": True, "devices_per_node": 1})
    second = local.run(recipe, "model.dtype=bfloat16").metrics[2]
    assert second["logprob_gap/max"] == 0 < second["kl"]


@pytest.mark.parametrize(
    "algorithm",
    [
        {"type": "ppo"},
        {"type": "sdpo", "teacher_rate": 0.5},
        {"type": "rft", "method": "dpo", "rounds": 2, "outcome_threshold": 0.5, "continue_from": "first"},
    ],
    ids=lambda algorithm: algorithm["type"],
)
def test_algorithms_that_keep_other_models_resume_bit_for_bit(algorithm, model, tmp_path):
    tables = {"train": {"steps": 2, "lr": 1e-2}, "rollout": {"max_response_tokens": 8}}
    recipe = write_recipe(tmp_path, model, lora=LORA, algorithm=algorithm, **tables)
    overrides = ["algorithm.success_score=0.5"] * (algorithm["type"] == "sdpo")
    unbroken, folder = local.run(recipe, *overrides), local.stage(recipe, *overrides)
    local.attempt(folder, pause_after=1)
    resumed = local.attempt(folder)
    assert resumed.metrics[2]["loss"] == unbroken.metrics[2]["loss"]
    assert distance(resumed.tensors(2), unbroken.tensors(2)) == 0 < unbroken.metrics[2]["grad_norm"]
    manifest = checkpoints.read_manifest(CheckpointFolder(folder.checkpoints).path(2))
    assert (
        max(digest.size for digest in manifest.files.values())
        < (model / "model.safetensors").stat().st_size / 3
    )


@pytest.mark.parametrize(
    ("targets", "values"),
    [
        (["nothing"], ["peft", "nothing"]),
        (["q_proj", "v_porj"], ["v_porj"]),
        (["lm_head"], ["lm_head", "linear"]),
        (["embed_tokens"], ["embed_tokens", "linear"]),
        (["input_layernorm"], ["peft", "RMSNorm"]),
    ],
)
def test_targets_that_cannot_be_adapted_are_refused(targets, values, model, tmp_path):
    with refused("lora.targets", *values, "down_proj", "gate_proj", "k_proj"):
        local.stage(write_recipe(tmp_path, model, lora=LORA | {"targets": targets}))


def test_keys_with_no_rank_get_a_note_and_leave_no_adapter_to_export(model, tmp_path):
    result = local.run(write_recipe(tmp_path, model, lora={"alpha": 8}))
    (note,) = Plan.read(result.folder.plan).notes
    assert_names(note, "lora.alpha", "lora.rank")
    with refused("--adapter"):
        exported(result, 1, tmp_path / "out", adapter=True)
    assert transformers.AutoModelForCausalLM.from_pretrained(exported(result, 1, tmp_path / "out"))


def as_if_from_the_first_release(folder, **lora):
    """0.1.0 ran these families on the fallback, and built Gemma 3 with its vision tower."""
    plan = json.loads(folder.plan.read_text())
    plan["model"]["tuned"] = False
    del plan["model"]["shape"]["layer_shapes"]
    plan["recipe"]["lora"] |= lora
    folder.plan.write_text(json.dumps(plan))
    return folder


def test_a_run_that_began_on_the_fallback_keeps_its_adapter_and_a_new_run_from_it_is_native(
    model_of, tmp_path
):
    model = model_of("qwen3_5_moe")
    folder = as_if_from_the_first_release(local.stage(two_steps(tmp_path, model)))
    local.attempt(folder, pause_after=1)
    result = local.attempt(folder)
    assert not any("experts." in name for name in result.tensors(2))
    merged = in_peft(model, exported(result, 2, tmp_path / "adapter", adapter=True)).merge_and_unload()
    assert (
        distance(load_plain(exported(result, 2, tmp_path / "merged")).state_dict(), merged.state_dict())
        < 1e-6
    )

    recipe, demand = place(recipe_file.load(str(write_recipe(tmp_path, "run:old")), ()), [Slots(cpus=1)])
    (child := RunFolder(tmp_path / "child")).root.mkdir()
    code.unpack(code.collect([recipe.model_dump()]), recipe.model_dump(), child.code)
    assert check(recipe, demand, child, [], source=SourceRun("old", str(folder.root), "")).model.is_native


def test_a_stored_target_in_a_vision_tower_does_not_stop_a_run_or_its_export(tmp_path):
    recipe = two_steps(tmp_path, make_published(tmp_path / "model", "gemma3"), LORA | {"targets": ["q_proj"]})
    result = local.attempt(as_if_from_the_first_release(local.stage(recipe), targets=["q_proj", "fc1"]))
    assert (exported(result, 2, tmp_path / "merged") / "config.json").exists()
    with refused("lora.targets", "fc1"):
        local.stage(recipe, 'lora.targets=["q_proj", "fc1"]')
