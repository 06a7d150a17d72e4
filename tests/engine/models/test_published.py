"""Each family's checkpoint loads as it is published, and an export has the layout of that checkpoint."""

import functools
import json
import shutil
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Key, Request
from rlctl.engine.inference.servers.config import server_config
from rlctl.engine.inference.servers.vllm import Vllm
from rlctl.engine.jobs import export
from rlctl.engine.models import files, mxfp4
from rlctl.engine.models.weight_source import Overlay, WeightSource
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.published import PUBLISHED, make_published, serve_as_hub, tensors_by_file
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names, refused

TOKENS = torch.arange(2, 30)[None]
NOT_TEXT = ("mtp.", "model.visual.", "vision_tower.", "multi_modal_projector.")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(lambda family: make_published(tmp_path_factory.mktemp(family), family))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def load(folder, kind=None):
    """Load a model with transformers alone, by default with the class that its configuration names."""
    config = config_of(folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    if "quantization_config" in config:
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    kind = kind or getattr(transformers, config["architectures"][0])
    model, report = kind.from_pretrained(folder, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.float().eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def train(folder, model, **tables):
    rows = [{"prompt": f"{number}", "response": f"is {number}"} for number in range(4)]
    sft = {"algorithm": {"type": "sft"}, "rollout": None, "reward": None}
    settings = {"lr": 1e-2, "batch_size": 4, "weight_decay": 0.5}
    return local.run(write_recipe(folder, model, rows=rows, train=settings, **sft, **tables))


def exported(result, target, dtype=None, step=1, **options):
    export.run(str(result.folder.root), step, str(target), dtype, {}, **options)
    return target


def dequantised(folder):
    """Return each tensor with its file. transformers converts the MXFP4 weights."""
    found = {
        name: (file, tensor)
        for file, tensors in tensors_by_file(folder).items()
        for name, tensor in tensors.items()
    }
    for name in [key.removesuffix("_blocks") for key in found if key.endswith("_blocks")]:
        (file, blocks), (_, scales) = found.pop(f"{name}_blocks"), found.pop(f"{name}_scales")
        found[name] = file, convert_moe_packed_tensors(blocks, scales)
    return found


def changed_tensors(folder, original):
    """Assert that an export has the original's layout, and return the names of the tensors that differ."""
    before, after = dequantised(original), dequantised(folder)
    layouts = [
        {name: (file, tensor.shape, tensor.dtype) for name, (file, tensor) in found.items()}
        for found in (before, after)
    ]
    assert layouts[0] == layouts[1]
    assert not any(name.endswith("_blocks") for name in files.stored_shapes(folder))
    expected = {key: value for key, value in config_of(original).items() if key != "quantization_config"}
    assert config_of(folder) in (expected, expected | {"dtype": "bfloat16"})
    return {name for name in before if not torch.equal(before[name][1], after[name][1])}


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_published_model_has_the_log_probabilities_that_transformers_gives_it(family, published, tmp_path):
    folder = published(family)
    worker = local.loaded_worker(local.stage(write_recipe(tmp_path, folder)))
    prompt = TOKENS[0].tolist()
    (completion,) = local.sample_all(worker, [Request(Key(1, "train", 1), prompt, 12, Sampling())])
    with torch.no_grad():
        expected = load(folder)(input_ids=torch.tensor([prompt + completion.tokens])).logits[0]
    expected = expected[len(prompt) - 1 : -1].log_softmax(1)[range(len(completion.tokens)), completion.tokens]
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", PUBLISHED)
def test_the_export_of_a_full_fine_tune_differs_only_in_the_text_models_values(family, published, tmp_path):
    original = published(family)
    result = train(tmp_path, original)
    assert not changed_tensors(exported(result, tmp_path / "start", "bfloat16", step=0), original)
    changed = changed_tensors(exported(result, tmp_path / "out", "bfloat16"), original)
    assert changed == {name for name in dequantised(original) if not name.startswith(NOT_TEXT)}

    trained = load(original, transformers.AutoModelForCausalLM)
    assert not trained.load_state_dict(result.tensors(1), strict=False).unexpected_keys
    assert (logits(trained) - logits(load(original))).abs().max() > 0.1
    actual = logits(load(exported(result, tmp_path / "float32", "float32")))
    torch.testing.assert_close(actual, logits(trained), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_lora_exports_merged_in_the_originals_layout_and_as_an_adapter_for_peft(
    family, published, tmp_path
):
    original = published(family)
    result = train(tmp_path, original, lora={"rank": 4})
    changed = changed_tensors(exported(result, tmp_path / "out", "bfloat16"), original)
    untouched = ("norm", "embed_tokens", "lm_head", "bias", "A_log", "conv1d", "sinks", *NOT_TEXT)
    assert changed and not [name for name in changed if any(part in name for part in untouched)]

    merged = logits(load(exported(result, tmp_path / "merged", "float32")))
    assert (merged - logits(load(original))).abs().max() > 0.05
    adapter = exported(result, tmp_path / "adapter", adapter=True)
    for base in (load(original), load(original, transformers.AutoModelForCausalLM)):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(base, adapter).eval()
        torch.testing.assert_close(logits(adapted), merged, atol=1e-3, rtol=0)


def test_an_export_gets_its_weights_a_file_at_a_time_and_so_holds_few_files(published, tmp_path):
    original = published("mistral")
    result = train(tmp_path, original)
    plan, found = Plan.read(result.folder.plan), dequantised(original)
    checkpoint = Overlay(CheckpointFolder(result.folder.checkpoints).path(1), plan.recipe.lora, True)
    for overlays in ([], [checkpoint]):
        order = [found[name][0] for name, _ in WeightSource(plan.model, overlays).parameters()]
        assert order == sorted(file for file, _ in found.values())


def test_a_run_neither_holds_nor_adapts_gemmas_vision_tower(published, tmp_path):
    original = published("gemma3")
    result = train(tmp_path, original, lora={"rank": 4, "targets": ["q_proj"]})
    text = [tensor for name, (_, tensor) in dequantised(original).items() if not name.startswith(NOT_TEXT)]
    assert Plan.read(result.folder.plan).model.shape.parameters == sum(tensor.numel() for tensor in text)
    adapted = peft.PeftModel.from_pretrained(load(original), exported(result, tmp_path / "a", adapter=True))
    factors = [name for name, _ in adapted.named_parameters() if "lora_" in name]
    assert len(factors) == 4 and all("language_model" in name for name in factors)


def test_mxfp4_is_dequantised_as_transformers_does_for_every_byte_and_scale():
    blocks = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).expand(2, 126, 16, 16)
    scales = torch.arange(1, 253, dtype=torch.uint8).view(2, 126, 1).expand(2, 126, 16)
    actual = mxfp4.dequantise(blocks, scales)
    assert torch.equal(actual.view(torch.int16), convert_moe_packed_tensors(blocks, scales).view(torch.int16))
    # The byte 0x9B holds -1.5 and then -0.5, and the scale 129 is 4.
    assert actual[1, 2 * 0x9B : 2 * 0x9B + 2, 2].tolist() == [-6, -2]


def test_mxfp4_blocks_without_their_scales_are_refused(published, tmp_path):
    folder = shutil.copytree(published("gpt_oss"), tmp_path / "model")
    for file, tensors in tensors_by_file(published("gpt_oss")).items():
        kept = {name: tensor for name, tensor in tensors.items() if "down_proj_scales" not in name}
        save_file(kept, folder / file)
    with refused("model.path", "experts.down_proj", "missing"):
        local.stage(write_recipe(tmp_path, folder))


@pytest.mark.parametrize(
    ("family", "method"), [("qwen3_5", "fp8"), ("qwen3_moe", "mxfp4"), ("gpt_oss", "awq")]
)
def test_any_other_quantisation_is_refused_by_name(family, method, published, tmp_path):
    folder = shutil.copytree(published(family), tmp_path / "model")
    config = config_of(folder) | {"quantization_config": {"quant_method": method}}
    (folder / "config.json").write_text(json.dumps(config))
    with refused("model.path", method, "unquantised"):
        local.stage(write_recipe(tmp_path, folder))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_server_cannot_sample_an_mxfp4_policy(engine, published, tmp_path, any_server):
    with refused("rollout.engine", "MXFP4", engine, "native"):
        local.stage(write_recipe(tmp_path, published("gpt_oss"), rollout={"engine": engine}))


def test_vllm_is_told_to_read_the_same_copy_of_mistral_as_the_trainer(published, tmp_path, any_server):
    plan = local.plan_of(write_recipe(tmp_path, published("mistral"), rollout={"engine": "vllm"}))
    command = Vllm(server_config(plan, plan.recipe, "policy", tmp_path), None).command()
    assert {"--config-format=hf", "--load-format=hf"} <= set(command)


def test_the_export_of_gpt_oss_says_that_it_is_unquantised_and_can_be_served(published, tmp_path, any_server):
    folder = exported(train(tmp_path, published("gpt_oss")), tmp_path / "out")
    assert_names((folder / "README.md").read_text(), "MXFP4", "not quantised")
    plan = local.plan_of(write_recipe(tmp_path, folder, rollout={"engine": "vllm"}))
    assert plan.model.architecture == "GptOssForCausalLM"


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_weights_in_other_formats_are_neither_downloaded_nor_hashed(family, published, tmp_path, monkeypatch):
    original = published(family)
    serve_as_hub(original, tmp_path / ("0" * 40), monkeypatch)
    model = local.plan_of(write_recipe(tmp_path, "org/model")).model
    downloaded = {str(path.relative_to(model.folder)) for path in Path(model.folder).rglob("*")}
    assert downloaded >= tensors_by_file(original).keys()
    assert not downloaded & {"consolidated.safetensors", "original", "metal"}
    assert model.fingerprint == local.plan_of(write_recipe(tmp_path, original)).model.fingerprint


def test_a_multimodal_configurations_own_stop_tokens_count(published, tmp_path):
    folder = shutil.copytree(published("gemma3"), tmp_path / "model")
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "config.json").write_text(json.dumps(config_of(folder) | {"eos_token_id": [1, 106]}))
    assert local.plan_of(write_recipe(tmp_path, folder)).model.stop_tokens == [1, 106]
