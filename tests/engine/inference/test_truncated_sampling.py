"""Runs with `top_k`, `top_p` and `min_p`, and evaluation with sampling settings of its own."""

import pytest
import torch
import transformers

from rlctl.engine import devices
from rlctl.engine.jobs import export
from tests.support import local, reference
from tests.support.local import ACCELERATORS, loaded_worker, sample_all
from tests.support.models import load_plain, make_model
from tests.support.recipes import write_recipe
from tests.support.refusals import refused
from tests.support.sampling import as_bits, requests

SETTINGS = {"temperature": 0.8, "top_k": 30, "top_p": 0.8, "min_p": 0.2}


def expected_logprobs(model, samples, **settings):
    pairs = reference.pairs_of(samples)
    return reference.chosen(reference.truncated(reference.distributions(model, pairs), **settings), pairs)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_a_step_samples_and_trains_on_the_distribution_of_transformers(architecture, model_of, tmp_path):
    model = model_of(architecture)
    result = local.run(
        write_recipe(tmp_path, model, rollout=SETTINGS, train=reference.GRADIENT_IN_CHECKPOINT)
    )
    plain, samples = load_plain(model), result.samples(1)
    expected = expected_logprobs(plain, samples, **SETTINGS)
    assert torch.allclose(reference.array(samples, "sampler_logprob"), expected, atol=1e-4)
    advantages = [sample.advantage for sample in samples for _ in sample.segments[1].tokens]
    gradients = reference.gradients(plain, -(torch.tensor(advantages) * expected).mean())
    assert reference.distance(result.tensors(1, "exp_avg"), gradients) < 1e-4


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3", "rollout.top_p=0.9 train.updates_per_step=3 algorithm.kl_coef=0.1 train.lr=0.03"),
        ("qwen3_5_moe", "rollout.top_k=5 model.dtype=bfloat16 lora.rank=2"),
        ("llama", "rollout.min_p=0.3 algorithm.type=distill algorithm.divergence=forward_kl"),
    ],
)
def test_the_gap_is_zero_by_default(architecture, settings, accelerator, model_of, tmp_path):
    teachers = [{"path": str(model_of("qwen3"))}] if "distill" in settings else None
    tables = {"train": {"steps": 2}, "resources": {"accelerator": accelerator}, "teacher": teachers}
    result = local.run(write_recipe(tmp_path, model_of(architecture), **tables), *settings.split())
    for step in (result.metrics[1], result.metrics[2]):
        assert step["logprob_gap/max"] == 0 and step["skipped_updates"] == 0 and step["grad_norm"] > 0


def test_the_reference_model_is_truncated_alike_so_the_first_kl_is_zero(model, tmp_path):
    result = local.run(write_recipe(tmp_path, model, rollout=SETTINGS, algorithm={"kl_coef": 0.1}))
    assert result.metrics[1]["kl"] == 0


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_a_completion_is_the_same_beside_other_settings_and_with_drafts(
    accelerator, model, tmp_path, monkeypatch
):
    def worker(speculation):
        rollout = {"max_response_tokens": 20, "speculation": speculation}
        recipe = write_recipe(tmp_path, model, rollout=rollout, resources={"accelerator": accelerator})
        return loaded_worker(local.stage(recipe, into=tmp_path / speculation))

    batches = [requests([5], 3, max_tokens=20, **settings) for settings in ({}, {"top_k": 2}, SETTINGS)]
    plain = worker("none")
    alone = [completion for batch in batches for completion in sample_all(plain, batch)]
    monkeypatch.setattr(devices.Device, "is_async", True)
    monkeypatch.setattr(devices.Device, "decode_steps", 4)
    drafting, mixed = worker("ngram"), [request for batch in batches for request in batch]
    sample_all(drafting, mixed)
    together = sample_all(drafting, mixed)
    assert as_bits(together) == as_bits(alone)
    assert sum(completion.drafts.accepted for completion in together) > 0


def test_evaluation_has_its_own_settings_and_takes_the_rest_from_rollout(tmp_path):
    model = make_model(tmp_path / "model", stops=0)
    tables = {
        "data": {"eval": "rows.jsonl"},
        "rollout": SETTINGS | {"max_response_tokens": 4},
        "eval": {"top_k": 8, "top_p": 1.0, "min_p": 0.0, "max_response_tokens": 70, "max_prompts": 2},
    }
    recipe = write_recipe(tmp_path, model, **tables)
    result = local.run(recipe)
    samples = result.samples(0, eval=True)
    expected = expected_logprobs(load_plain(model), samples, temperature=0.8, top_k=8)
    assert torch.allclose(reference.array(samples, "sampler_logprob"), expected, atol=1e-4)
    assert result.metrics[0]["eval/response_tokens/max"] == 70
    assert result.metrics[1]["response_tokens/max"] == 4
    with refused("eval.max_response_tokens", 600, 512):
        local.stage(recipe, "eval.max_response_tokens=600")


def test_a_run_resumes_bit_for_bit_and_its_export_samples_as_it_did(model, tmp_path):
    rollout = SETTINGS | {"stop": list("aeiou")}
    recipe = write_recipe(tmp_path, model, rollout=rollout, train={"steps": 2}, checkpoint={"every_steps": 1})
    folder = local.stage(recipe)
    unbroken = local.attempt(local.copy_of(folder))
    assert local.attempt(folder, pause_after=1).state == "paused"
    assert reference.distance(local.attempt(folder).tensors(2), unbroken.tensors(2)) == 0
    export.run(str(folder.root), 2, str(tmp_path / "export"), None, {})
    config = transformers.GenerationConfig.from_pretrained(tmp_path / "export")
    assert {key: getattr(config, key) for key in SETTINGS} == SETTINGS
