"""QLoRA, against transformers' and peft's own models over bitsandbytes."""

import functools
import importlib.util
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.jobs import export
from rlctl.engine.models import bnb
from rlctl.engine.models.batches import collate
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.workers.parts.loader import ModelLoader
from rlctl.run.events import Segment
from rlctl.run.plan import Plan
from tests.support import local, reference
from tests.support.local import ACCELERATORS
from tests.support.models import load_plain, make_tokenizer
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance
from tests.support.refusals import assert_names, refused

SETTINGS = {"nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "int8": {"load_in_8bit": True}}
SKIPPED = "model.layers.0.mlp.up_proj"
AS_UNSLOTH = SETTINGS["nf4"] | {
    "bnb_4bit_use_double_quant": True,
    "llm_int8_skip_modules": ["lm_head", SKIPPED, "model.layers.1.self_attn"],
}


def load_quantised(model, settings=None, dtype=torch.float32, device="cpu"):
    options = {"quantization_config": transformers.BitsAndBytesConfig(**settings)} if settings else {}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, device_map=device, **options
    )
    for layer in loaded.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # that kernel is for inference, and in bfloat16
            layer.support_avx512bf16_for_cpu = False
    return loaded


@pytest.fixture(scope="module")
def stored(model, tmp_path_factory):
    """The folder of a model that transformers has saved in a format of bitsandbytes."""

    @functools.cache
    def save(scheme):
        folder = tmp_path_factory.mktemp(scheme)
        settings = {"nf4": AS_UNSLOTH, "int8": SETTINGS["int8"], "fp4": {"load_in_4bit": True}}[scheme]
        load_quantised(model, settings).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        return folder

    return save


def qlora(folder, model, scheme="nf4", **tables):
    defaults = {
        "model_": {"quantization": scheme},
        "lora": {"rank": 4, "alpha": 12},
        "train": GRADIENT_IN_CHECKPOINT | {"steps": 2, "lr": 1e-2},
        "algorithm": {"kl_coef": 0.5, "kl_estimator": "k3", "kl_in": "loss"},
        "rollout": SHORT | {"true_on_policy": True},
        "checkpoint": {"every_steps": 1, "keep": 9},
    }
    return write_recipe(folder, model, **defaults | tables)


def exported(result, step, target, **options):
    export.run(str(result.folder.root), step, str(target), None, {}, **options)
    return target


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [("qwen2", "nf4"), ("qwen3", "int8"), ("qwen3_5", "nf4"), ("gpt2", "nf4"), ("qwen3", "auto")],
)
def test_a_step_and_its_exports_are_pefts_over_the_weights_that_transformers_quantises(
    architecture, scheme, model_of, stored, tmp_path
):
    model = stored("nf4") if scheme == "auto" else model_of(architecture)
    result = local.run(
        qlora(tmp_path, model, scheme), *["rollout.true_on_policy=auto"] * (architecture == "gpt2")
    )
    base = load_quantised(model, SETTINGS.get(scheme))
    is_quantised = [hasattr(layer, "source_cls") for layer in base.modules()]
    count = sum(
        layer.in_features * layer.out_features
        for layer, chosen in zip(base.modules(), is_quantised, strict=True)
        if chosen
    )
    assert_names(result.log, count)
    assert Plan.read(result.folder.plan).model.shape.quantisable == count
    if scheme == "int8":  # bitsandbytes' own layer would quantise the activations too
        base = base.dequantize()
    theirs = peft.PeftModel.from_pretrained(
        base, exported(result, 1, tmp_path / "adapter", adapter=True), is_trainable=True
    ).eval()

    samples = result.samples(2)
    gradients, kl = reference.adapter_step(theirs, samples)
    assert distance(result.tensors(2, "exp_avg"), gradients) < 1e-4
    assert result.metrics[2]["kl"] == pytest.approx(kl, rel=1e-3)
    assert result.metrics[2]["logprob_gap/max"] <= (1e-4 if architecture == "gpt2" else 0)

    merged = load_plain(exported(result, 1, tmp_path / "merged"))
    found, _, _ = reference.logprobs_and_entropy(merged, reference.pairs_of(samples))
    logprobs, _, _ = reference.logprobs_and_entropy(theirs, reference.pairs_of(samples))
    torch.testing.assert_close(found, logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("scheme", ["nf4", "int8"])
@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_in_bfloat16_there_is_no_gap_and_a_resume_is_bit_for_bit(accelerator, scheme, model, tmp_path):
    train = {"steps": 2, "lr": 1e-2, "gradient_checkpointing": scheme == "nf4"}
    folder = local.stage(
        qlora(tmp_path, model, scheme, train=train, resources={"accelerator": accelerator}),
        "model.dtype=bfloat16",
    )
    unbroken = local.attempt(local.copy_of(folder))
    local.attempt(folder, pause_after=1)
    resumed = local.attempt(folder)
    assert unbroken.metrics[2]["logprob_gap/max"] == 0 < unbroken.metrics[2]["kl"]
    assert resumed.samples(2) == unbroken.samples(2)
    assert distance(resumed.tensors(2), unbroken.tensors(2)) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["nf4", "int8"])
def test_a_gpu_holds_the_codes_that_transformers_makes_there(scheme, model, tmp_path):
    loader = ModelLoader(local.plan_of(qlora(tmp_path, model, scheme, resources={"accelerator": "gpu"})))
    theirs = dict(load_quantised(model, SETTINGS[scheme], torch.bfloat16, "cuda").named_parameters())
    assert len(loader.quantised_weights) == 14
    for name, weight in loader.quantised_weights.items():
        assert torch.equal(weight.codes, theirs[name].data)
        on_host = weight.to(torch.device("cpu")).dequantise()
        torch.testing.assert_close(weight.dequantise().cpu(), on_host)


def test_the_backward_pass_keeps_no_dequantised_weight(model, tmp_path):
    loader = ModelLoader(local.plan_of(qlora(tmp_path, model)))
    policy = loader.placement.unsharded(loader.meta_model(LanguageModel))
    loader.load_starting_weights(policy)
    dequantised, dequantise = [], bnb.QuantisedWeight.dequantise_into

    def recorded(self, out):
        dequantised.append(torch.multiprocessing.reductions.StorageWeakRef(out.untyped_storage()))
        return dequantise(self, out)

    trajectory = Trajectory(Key(0, "train", 0), [Segment("prompt", [5, 6]), Segment("model", [7])], "length")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bnb.QuantisedWeight, "dequantise_into", recorded)
        scores = policy(collate([trajectory], torch.device("cpu"), packed=True), Sampling())
    assert scores.logprobs.requires_grad
    assert [storage.expired() for storage in dequantised] == [True] * 14


@pytest.mark.parametrize(
    ("algorithm", "rollout"),
    [
        ({"type": "ppo"}, {"devices_per_node": 1, "true_on_policy": True}),
        ({"type": "sdpo", "teacher_rate": 0.5, "success_score": 0.5}, {"true_on_policy": True}),
        (
            {"type": "rft", "method": "dpo", "rounds": 2, "outcome_threshold": 0.5, "continue_from": "first"},
            {},
        ),
    ],
    ids=["ppo with a rollout worker", "sdpo", "rft"],
)
def test_other_copies_of_the_policy_share_the_quantised_weights_and_resume_bit_for_bit(
    algorithm, rollout, model, tmp_path, monkeypatch
):
    tables = {"algorithm": algorithm, "rollout": SHORT | rollout, "train": {"steps": 2, "lr": 1e-2}}
    folder = local.stage(qlora(tmp_path, model, checkpoint={}, **tables))
    built, build = [], ModelLoader.meta_model
    monkeypatch.setattr(ModelLoader, "meta_model", lambda *a: built.append(build(*a)) or built[-1])
    unbroken = local.attempt(local.copy_of(folder))
    copies = {id(layer.quantised.codes) for one in built for layer in one.quantised.values()}
    devices = 1 + rollout.get("devices_per_node", 0)
    assert len(built) > devices
    assert len(copies) == 14 * devices
    assert all(len(one.quantised) == 14 for one in built)
    assert unbroken.metrics[2].get("logprob_gap/max", 0) == 0 < unbroken.metrics[2]["grad_norm"]
    local.attempt(folder, pause_after=1)
    assert distance(local.attempt(folder).tensors(2), unbroken.tensors(2)) == 0


@pytest.mark.parametrize("scheme", ["int8", "fp4"])
def test_stored_weights_can_be_dequantised_for_full_fine_tuning(scheme, stored, tmp_path):
    recipe = write_recipe(tmp_path, stored(scheme), model_={"quantization": "none"})
    found = dict(ModelLoader(local.plan_of(recipe)).starting_weights.parameters())
    torch.testing.assert_close(found, dict(load_quantised(stored(scheme)).dequantize().named_parameters()))


@pytest.mark.parametrize(
    ("source", "overrides", "place", "named"),
    [
        ("qwen3", ["lora.rank=0"], "lora.rank", "quantised"),
        ("qwen3", ["rollout.engine=vllm"], "rollout.engine", "vllm"),
        ("qwen3", ['train.offload=["parameters"]'], "train.offload", "parameters"),
        ("qwen3_moe", [], "model.quantization", "experts"),
        ("int8", [], "model.quantization", "int8"),
        ("fp4", ["model.quantization=auto"], "model.quantization", "fp4"),
    ],
)
def test_what_cannot_stay_quantised_is_refused(source, overrides, place, named, model_of, stored, tmp_path):
    model = (model_of if source.startswith("qwen") else stored)(source)
    with refused(place, named):
        local.stage(qlora(tmp_path, model), *overrides)


def test_stored_scales_of_the_wrong_size_are_refused(stored, tmp_path):
    folder = shutil.copytree(stored("nf4"), tmp_path / "model")
    tensors, name = load_file(stored("nf4") / "model.safetensors"), "model.layers.0.mlp.down_proj.weight"
    save_file(tensors | {f"{name}.absmax": tensors[f"{name}.absmax"][1:]}, folder / "model.safetensors")
    with refused("model.path", name):
        local.stage(qlora(tmp_path, folder))


def test_without_bitsandbytes_the_extra_is_named(model, tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "bitsandbytes" else find(name, *a)
    )
    with refused("model.quantization", "rlctl[quantization]"):
        local.stage(qlora(tmp_path, model))
