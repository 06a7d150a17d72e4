"""A run whose `model.path` is a peft adapter or a LoRA run, against peft's own model."""

import json
import shutil

import huggingface_hub
import peft
import pytest
import torch

from rlctl.config.load import recipe_file
from rlctl.config.placement import place
from rlctl.engine.jobs import export
from rlctl.engine.jobs.check import check
from rlctl.run import checkpoints, code, events
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, SourceRun
from rlctl.system.resources import Slots
from tests.support import local, reference
from tests.support.models import TEMPLATE, load_plain, make_tokenizer
from tests.support.published import serve_as_hub
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance
from tests.support.refusals import assert_names, refused

PATTERNS = {
    "use_rslora": True,
    "lora_alpha": 2.5,
    "lora_dropout": 0.1,
    "target_modules": r".*(\.1\..*[qv]_proj|down_proj)",
    "rank_pattern": {"v_proj": 2},
    "alpha_pattern": {r"0\.mlp\.down_proj": 7},
}


def save_adapter(model, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        **{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    )
    peft.get_peft_model(load_plain(model), config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return save_adapter(model, tmp_path_factory.mktemp("adapter"))


def with_base(adapter, folder, name):
    shutil.copytree(adapter, folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": name}))
    return folder


def in_peft(model, adapter):
    return peft.PeftModel.from_pretrained(load_plain(model), adapter, is_trainable=True).eval()


def exported(result, step, target, **options):
    export.run(str(result.folder.root), step, str(target), None, {}, **options)
    return target


def logprobs_of(model, samples):
    logprobs, _, mask = reference.logprobs_and_entropy(model, reference.pairs_of(samples))
    return logprobs[mask.bool()]


def recipe_for(folder, path, **tables):
    defaults = {
        "train": GRADIENT_IN_CHECKPOINT | {"steps": 2, "lr": 1e-2},
        "algorithm": {"kl_coef": 0.5, "kl_estimator": "k3", "kl_in": "loss"},
        "rollout": SHORT,
        "checkpoint": {"every_steps": 1, "keep": 9},
    }
    return write_recipe(folder, path, **defaults | tables)


@pytest.mark.parametrize(
    ("architecture", "settings", "overrides"),
    [
        ("qwen3", PATTERNS, []),
        ("gpt2", {"fan_in_fan_out": True}, []),
        ("qwen3_moe", {}, ['train.offload=["parameters"]']),
    ],
    ids=["patterns", "fallback", "experts under FSDP"],
)
def test_an_adapter_trains_on_as_in_peft_and_is_its_own_reference(
    architecture, settings, overrides, model_of, tmp_path
):
    model = model_of(architecture)
    adapter = save_adapter(model, tmp_path / "adapter", **settings)
    result = local.run(recipe_for(tmp_path, adapter), *overrides)
    start, samples = in_peft(model, adapter), result.samples(1)
    logprobs = logprobs_of(start, samples)
    torch.testing.assert_close(reference.array(samples, "sampler_logprob"), logprobs, atol=1e-4, rtol=0)
    advantages = [sample.advantage for sample in samples for _ in sample.segments[1].tokens]
    gradients = reference.gradients(start.base_model.model, -(torch.tensor(advantages) * logprobs).mean())
    trained = {name: gradient for name, gradient in gradients.items() if ".lora_" in name}
    assert distance(result.tensors(1, "exp_avg"), trained) < 1e-4

    after = exported(result, 1, tmp_path / "after", adapter=True)
    assert peft.PeftConfig.from_pretrained(after).base_model_name_or_path == str(model)
    with torch.no_grad():
        logprobs = logprobs_of(in_peft(model, after), result.samples(2))
        difference = logprobs_of(start, result.samples(2)) - logprobs
        merged = logprobs_of(load_plain(exported(result, 1, tmp_path / "merged")), result.samples(2))
    torch.testing.assert_close(merged, logprobs, atol=1e-4, rtol=0)
    assert result.metrics[1]["kl"] == 0
    assert result.metrics[2]["kl"] == pytest.approx(
        (difference.exp() - difference - 1).mean().item(), rel=1e-3
    )


@pytest.mark.parametrize(
    "tables",
    [{}, {"algorithm": {"type": "sdpo", "teacher_rate": 0.0, "success_score": 0.5}}],
    ids=["grpo", "sdpo"],
)
def test_a_run_from_an_adapter_resumes_bit_for_bit_without_the_adapters_folder(tables, adapter, tmp_path):
    copy = shutil.copytree(adapter, tmp_path / "adapter")
    folder = local.stage(recipe_for(tmp_path, copy, **tables), "model.dtype=bfloat16")
    shutil.rmtree(copy)
    unbroken = local.attempt(local.copy_of(folder))
    local.attempt(folder, pause_after=1)
    assert (
        distance(local.attempt(folder).tensors(2), unbroken.tensors(2))
        == 0
        < unbroken.metrics[2]["grad_norm"]
    )


@pytest.mark.parametrize("rank", [0, 2])
def test_with_another_rank_the_adapter_is_merged_first(rank, adapter, model, tmp_path):
    result = local.run(write_recipe(tmp_path, adapter, lora={"rank": rank}, rollout=SHORT))
    samples = result.samples(1)
    expected = logprobs_of(in_peft(model, adapter), samples)
    torch.testing.assert_close(reference.array(samples, "sampler_logprob"), expected, atol=1e-4, rtol=0)
    assert {len(tensor) for name, tensor in result.tensors(1).items() if "lora_A" in name} == {rank} - {0}
    assert_names(Plan.read(result.folder.plan).notes[-1], "merged", "lora.rank", 4)
    with refused("--adapter"):
        exported(result, 1, tmp_path / "out", adapter=True)


def test_keys_without_a_rank_must_be_the_adapters(adapter, tmp_path):
    plan = local.plan_of(write_recipe(tmp_path, adapter, lora={"alpha": 8}))
    assert plan.recipe.lora.rank == 4
    assert not any("no effect" in note for note in plan.notes)
    with refused("lora.alpha", "16", "8"):
        local.stage(write_recipe(tmp_path, adapter, lora={"alpha": 16}))


def test_on_the_fallback_an_adapter_on_experts_needs_a_rank_for_a_new_adapter(model_of, tmp_path):
    recipe = write_recipe(tmp_path, save_adapter(model_of("mixtral"), tmp_path / "adapter"))
    with refused("model.path", "experts", "lora.rank"):
        local.stage(recipe)


def test_the_adapters_chat_template_is_used_and_its_dropout_gets_a_note(model, tmp_path):
    adapter = save_adapter(model, tmp_path / "adapter", lora_dropout=0.05)
    make_tokenizer(TEMPLATE.replace("[assistant]", "[tuned]")).save_pretrained(adapter)
    plan = local.plan_of(write_recipe(tmp_path, adapter))
    assert plan.prompt.endswith("[tuned]")
    assert_names("\n".join(plan.notes), "lora_dropout")


def test_a_base_model_is_found_above_the_adapter_or_by_the_key_base(adapter, model, tmp_path):
    shutil.copytree(model, tmp_path / "models" / "tiny")
    relative = with_base(adapter, tmp_path / "outputs" / "checkpoint-9", "./models/tiny")
    assert local.plan_of(write_recipe(tmp_path, relative)).model.folder == str(tmp_path / "models" / "tiny")
    recipe = write_recipe(tmp_path, with_base(adapter, tmp_path / "moved", "/gone/tiny"))
    with refused("model.path", "/gone/tiny", "model.base"):
        local.stage(recipe)
    assert local.plan_of(recipe, f"model.base={model}").model.folder == str(model)
    with refused("model.base", "adapter"):
        local.stage(write_recipe(tmp_path, model), f"model.base={model}")


def test_an_adapter_and_its_base_model_come_from_the_hub(adapter, model, tmp_path, monkeypatch):
    repositories = {"org/tuned": with_base(adapter, tmp_path / "tuned", "org/base"), "org/base": model}
    downloads = {}
    for name, original in repositories.items():
        serve_as_hub(original, tmp_path / name[4:].ljust(40, "0"), monkeypatch)
        downloads[name] = huggingface_hub.snapshot_download
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **rest: downloads[name](name, **rest)
    )
    result = local.run(write_recipe(tmp_path, "org/tuned", rollout=SHORT))
    config = peft.PeftConfig.from_pretrained(exported(result, 1, tmp_path / "out", adapter=True))
    assert (config.base_model_name_or_path, config.revision) == ("org/base", "base".ljust(40, "0"))


def child_of(parent, step, recipe_path):
    """Check a recipe whose model is a run, and give it that run's checkpoint, as the daemon does."""
    kind = Plan.read(parent.folder.plan).checkpoint_kind
    source = SourceRun("parent", str(parent.folder.root), "", kind.lora, kind.is_native, kind.quantization)
    recipe, demand = place(recipe_file.load(str(recipe_path), ()), [Slots(cpus=1)])
    (child := RunFolder(recipe_path.parent / "child")).root.mkdir()
    code.unpack(code.collect([recipe.model_dump()]), recipe.model_dump(), child.code)
    check(recipe, demand, child, [], source=source)
    stored = CheckpointFolder(parent.folder.checkpoints).path(step)
    checkpoints.link_checkpoint(stored, child.start, checkpoints.WEIGHTS)
    return child


@pytest.fixture(scope="module")
def qlora_run(model, tmp_path_factory):
    """A QLoRA run of one step, and its merged export as transformers runs it."""
    folder = tmp_path_factory.mktemp("qlora")
    tables = {"model_": {"quantization": "nf4"}, "lora": {"rank": 4}, "train": {"lr": 1e-2}}
    result = local.run(write_recipe(folder, model, rollout=SHORT, **tables))
    return result, load_plain(exported(result, 1, folder / "merged"))


@pytest.mark.parametrize(
    ("tables", "rank", "scheme"), [({}, 4, "nf4"), ({"lora": {"rank": 0}}, 0, "none")], ids=["on", "merged"]
)
def test_training_goes_on_from_the_very_model_of_a_qlora_run(tables, rank, scheme, qlora_run, tmp_path):
    parent, expected = qlora_run
    result = local.attempt(child_of(parent, 1, write_recipe(tmp_path, "run:parent", rollout=SHORT, **tables)))
    plan, samples = Plan.read(result.folder.plan), result.samples(1)
    assert (plan.recipe.lora.rank, plan.recipe.model.quantization) == (rank, scheme)
    assert not plan.checkpoints_need_start  # so a third run can start from this one
    found = reference.array(samples, "sampler_logprob")
    torch.testing.assert_close(found, logprobs_of(expected, samples), atol=1e-4, rtol=0)


def test_a_qlora_run_is_evaluated_with_its_weights_still_quantised(qlora_run, tmp_path):
    parent, expected = qlora_run
    tables = {"algorithm": {"type": "eval"}, "data": {"train": None, "eval": "rows.jsonl"}, "train": None}
    rollout = SHORT | {"prompts_per_step": None, "samples_per_prompt": None}
    result = local.attempt(
        child_of(parent, 1, write_recipe(tmp_path, "run:parent", rollout=rollout, **tables))
    )
    samples = [sample for batch in result.of_kind(events.Samples) for sample in batch.samples]
    assert Plan.read(result.folder.plan).quantization.scheme == "nf4"
    found = reference.array(samples, "sampler_logprob")
    torch.testing.assert_close(found, logprobs_of(expected, samples), atol=1e-4, rtol=0)
