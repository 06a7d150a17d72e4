"""Each family on the native kernels, through whole runs. `test_trainer.py` checks each family's gradient."""

import pytest
import torch

from rlctl.engine import devices
from rlctl.run.plan import Plan
from tests.support import local, reference
from tests.support.local import ACCELERATORS
from tests.support.models import FAMILIES, load_plain, make_model
from tests.support.plays import environment, tool_recipe
from tests.support.recipes import write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance

EXACT = {"true_on_policy": True, "prompts_per_step": 2, "samples_per_prompt": 3}
each_accelerator = pytest.mark.parametrize("accelerator", ACCELERATORS)


@each_accelerator
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "settings",
    [
        "train.micro_batch_tokens=90 rollout.max_batch_size=4",
        "lora.rank=2 train.gradient_checkpointing=true model.dtype=bfloat16 algorithm.kl_coef=0.1",
    ],
    ids=["full", "lora"],
)
def test_a_run_has_no_gap_after_updates_and_resumes_bit_for_bit(
    family, settings, accelerator, model_of, tmp_path
):
    tables = {"train": {"steps": 2, "lr": 1e-2}, "resources": {"accelerator": accelerator}}
    recipe = write_recipe(tmp_path, model_of(family), rollout=EXACT, checkpoint={"every_steps": 1}, **tables)
    folder = local.stage(recipe, *settings.split())
    assert Plan.read(folder.plan).model.is_native
    unbroken = local.attempt(local.copy_of(folder))
    assert [unbroken.metrics[step]["logprob_gap/max"] for step in (1, 2)] == [0.0, 0.0]
    assert distance(unbroken.tensors(2), unbroken.tensors(1)) > 0

    local.crash(folder, after=2)
    resumed = local.attempt(folder)
    assert list(resumed.metrics) == [2]
    assert distance(resumed.tensors(2), unbroken.tensors(2)) == 0


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_moe", {"head_dim": 256, "num_attention_heads": 4}),
        ("gemma3", {"sliding_window": 70, "head_dim": 256, "num_key_value_heads": 1}),
        ("gpt_oss", {"sliding_window": 64}),
        ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": True, "use_sliding_window": True}),
    ],
)
@each_accelerator
def test_long_completions_have_the_gradient_of_transformers_and_no_gap(
    family, changes, accelerator, tmp_path
):
    """The completions cross several pages and chunks, and leave whole pages behind a window."""
    model = make_model(
        tmp_path / "model", family, stops=0, vocab_size=2000, **{"sliding_window": 1} | changes
    )
    rollout = EXACT | {"prompts_per_step": 1, "max_response_tokens": 150}
    tables = {"train": GRADIENT_IN_CHECKPOINT, "resources": {"accelerator": accelerator}}
    result = local.run(write_recipe(tmp_path, model, rollout=rollout, **tables))
    assert result.metrics[1]["logprob_gap/max"] == 0 and result.metrics[1]["response_tokens/max"] == 150

    samples = result.samples(1)
    _, expected = reference.first_step(model, reference.pairs_of(samples), [one.reward for one in samples], 3)
    assert distance(result.tensors(1, "exp_avg"), expected) < (1e-4 if accelerator == "cpu" else 0.3)


@each_accelerator
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3", "gpt_oss"])
def test_an_episode_keeps_its_cache_between_turns_and_is_the_same_if_it_cannot(
    family, accelerator, tmp_path, monkeypatch
):
    """As on a GPU, a turn is decoded for several steps past its stop token before the host sees that."""
    monkeypatch.setattr(devices.Device, "is_async", True)
    monkeypatch.setattr(devices.Device, "decode_steps", 8)
    model, world = make_model(tmp_path / "model", family, stops=85), [environment(turns=4, width=30)]
    recipe = tool_recipe(tmp_path, model, world, rollout=EXACT, resources={"accelerator": accelerator})
    cached = local.run(recipe)
    samples, prefilled = cached.samples(1), cached.metrics[1]["prefill_tokens"]
    between = sum(1 + len(part.tokens) for one in samples for part in one.segments if part.role == "tool")
    assert between < prefilled <= between + sum(len(one.segments[0].tokens) for one in samples)

    for kind in (devices.Device, devices.Cuda):
        monkeypatch.setattr(kind, "spare_memory", lambda self: 0)
    tight = local.run(recipe)
    assert tight.metrics[1]["prefill_tokens"] > prefilled and tight.samples(1) == samples
    assert tight.metrics[1]["logprob_gap/max"] == cached.metrics[1]["logprob_gap/max"] == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_teacher_has_the_logprobs_of_transformers(family, model_of, tmp_path):
    model = make_model(tmp_path / "student", family, initializer_range=0.05)
    tables = {"algorithm": {"type": "distill"}, "teacher": [{"path": str(model_of(family))}]}
    samples = local.run(write_recipe(tmp_path, model, rollout=EXACT, **tables)).samples(1)
    pairs = reference.pairs_of(samples)
    expected = reference.chosen(reference.distributions(load_plain(model_of(family)), pairs), pairs)
    assert torch.allclose(reference.array(samples, "teacher_logprob"), expected, atol=1e-4)
