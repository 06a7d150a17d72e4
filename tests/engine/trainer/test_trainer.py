"""A step's loss and gradient against the plain reference, however the work is cut."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rlctl.config.algorithms.grpo import GrpoSettings
from rlctl.config.schema.sampling import Sampling
from rlctl.config.schema.train import Train
from rlctl.engine import devices
from rlctl.engine.common.trajectory import Key, Request, Trajectory
from rlctl.engine.kernels import vocabulary
from rlctl.engine.losses.advantages import token_weights
from rlctl.engine.losses.policy import PolicyLoss
from rlctl.engine.models.batches import split_by_tokens
from rlctl.engine.models.language_model import LanguageModel, TokenScores
from rlctl.engine.trainer.placement import Placement
from rlctl.engine.trainer.trainer import Trainer
from rlctl.engine.trainer.weights import UnshardedWeights
from rlctl.run.events import Segment
from rlctl.run.plan import ModelShape, Plan
from tests.support import local, reference
from tests.support.cli import until
from tests.support.models import ARCHITECTURES, EOS, NATIVE, load_plain
from tests.support.recipes import write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance
from tests.support.refusals import assert_names


def expected_of(result, model, **options):
    samples = result.samples(1)
    sequences = [(sample.segments[0].tokens, sample.segments[1].tokens) for sample in samples]
    return reference.first_step(model, sequences, [sample.reward for sample in samples], 4, **options)


def assert_matches_reference(result, model, **options):
    loss, gradients = expected_of(result, model, **options)
    assert result.metrics[1]["loss"] == pytest.approx(loss, abs=1e-5)
    assert distance(result.tensors(1, "exp_avg"), gradients) < 1e-4
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    assert result.metrics[1]["grad_norm"] == pytest.approx(norm, rel=1e-3)
    assert result.metrics[1]["logprob_gap/max"] < 1e-4


def trajectory(prompt, *segments, **arrays):
    parts = [Segment("prompt", prompt), *(Segment(role, tokens) for role, tokens in segments)]
    return Trajectory(Key(1, "train", 1), parts, "stop").with_arrays(**arrays)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradient_equal_the_plain_reference(architecture, model_of, tmp_path):
    model = model_of(architecture)
    tables = {"rollout": {"temperature": 0.7}, "algorithm": {"entropy_coef": 0.05}}
    result = local.run(
        write_recipe(tmp_path, model, train=GRADIENT_IN_CHECKPOINT | {"micro_batch_tokens": 200}, **tables)
    )
    assert_matches_reference(result, model, temperature=0.7, entropy_coef=0.05)
    plan = Plan.read(result.folder.plan)
    assert plan.model.is_native == (architecture in NATIVE)
    assert_names(result.log, plan.model.path_reason)
    assert ("packed training" in result.log) == plan.model.is_native
    assert "logits" not in result.log


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [*NATIVE, "mixtral", "gpt2"])
def test_on_a_gpu_the_gradient_is_close_and_the_native_path_has_no_gap(architecture, model_of, tmp_path):
    model, train = model_of(architecture), GRADIENT_IN_CHECKPOINT | {"micro_batch_tokens": 200}
    result = local.run(write_recipe(tmp_path, model, train=train, resources={"accelerator": "gpu"}))
    # In bfloat16, a few tokens go to other experts.
    tolerance = 0.05 if architecture in NATIVE and "moe/entropy" not in result.metrics[1] else 0.25
    assert distance(result.tensors(1, "exp_avg"), expected_of(result, model)[1]) < tolerance
    assert result.metrics[1]["logprob_gap/mean"] <= (0 if architecture in NATIVE else 0.05)


@pytest.mark.parametrize(
    ("architecture", "aggregation", "train"),
    [
        ("qwen3", "token_mean", {"micro_batch_tokens": 1}),
        ("qwen3", "sequence_mean", {"micro_batch_tokens": 50}),
        ("qwen3", "sequence_sum", {"micro_batch_tokens": 100_000}),
        ("qwen3", "constant", {"micro_batch_tokens": 97, "gradient_checkpointing": True}),
        ("gpt2", "token_mean", {"micro_batch_tokens": 1}),
        ("gpt2", "sequence_mean", {"micro_batch_tokens": 100_000, "gradient_checkpointing": True}),
    ],
)
def test_the_gradient_does_not_depend_on_how_the_batch_is_cut(
    architecture, aggregation, train, model_of, tmp_path
):
    model = model_of(architecture)
    recipe = write_recipe(
        tmp_path, model, algorithm={"aggregation": aggregation}, train=GRADIENT_IN_CHECKPOINT | train
    )
    assert_matches_reference(local.run(recipe), model, aggregation=aggregation)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_logits_are_made_a_chunk_at_a_time_and_not_kept(architecture, model_of, tmp_path, monkeypatch):
    monkeypatch.setattr(devices.Device, "logits_per_chunk", 1)
    rows, score = [], vocabulary.score
    monkeypatch.setattr(
        vocabulary,
        "score",
        lambda logits, *rest, **options: rows.append(len(logits)) or score(logits, *rest, **options),
    )
    result = local.run(write_recipe(tmp_path, model_of(architecture), train=GRADIENT_IN_CHECKPOINT))
    assert_matches_reference(result, model_of(architecture))
    tokens = result.metrics[1]["trained_tokens"]
    assert max(rows) == 16 < tokens
    assert sum(rows) >= 2 * tokens - 16  # made again for the backward pass


def test_a_model_whose_head_cannot_be_run_apart_still_trains_correctly(model_of, tmp_path, monkeypatch):
    logits = LanguageModel.logits
    monkeypatch.setattr(
        LanguageModel, "logits", lambda self, rows: logits(self, rows) * (1 + self.separable_head)
    )
    result = local.run(write_recipe(tmp_path, model_of("gpt2"), train=GRADIENT_IN_CHECKPOINT))
    assert_names(result.log, "logits")
    assert_matches_reference(result, model_of("gpt2"))


def test_groups_of_equal_reward_are_not_forwarded_but_count_in_the_denominator(model, tmp_path):
    code = """
        def compute_score(data_source, solution_str, ground_truth, extra_info):
            return 0.1 if ground_truth == "1" else len(solution_str) % 5 + 0.01 * sum(solution_str.encode())
    """
    result = local.run(
        write_recipe(tmp_path, model, code, data={"shuffle": False}, train=GRADIENT_IN_CHECKPOINT)
    )
    assert result.metrics[1]["zero_variance_fraction"] == pytest.approx(1 / 3)
    assert result.metrics[1]["trained_tokens"] == sum(
        sample.response_tokens for sample in result.samples(1) if sample.row != 2
    )
    assert_matches_reference(result, model)


def test_token_mean_is_over_the_whole_mini_batch():
    short, long = token_weights("token_mean", [1, 3], 100)
    assert short * 4.0 + 3 * long * 0.0 == 1.0


def test_micro_batches_keep_to_the_budget_and_count_a_shared_prompt_once():
    first, second = [trajectory([1] * 10, ("model", [2] * 6))] * 3, [trajectory([3] * 40, ("model", [2]))]
    assert [len(part) for part in split_by_tokens(first + second + first, 25, packed=True)] == [3, 1, 3]
    parts = split_by_tokens(first + second + first, 150, packed=True, min_completion_tokens=64)
    assert [len(part) for part in parts] == [2, 1, 1, 2, 1]  # 10 + 63 + 63, then 73 and 103
    assert [len(part) for part in split_by_tokens(first + second + first, 30, packed=False)] == [
        2,
        1,
        1,
        2,
        1,
    ]


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_the_end_token_is_trained_on_though_it_is_the_pad_token_and_tool_output_is_not(
    architecture, model_of, tmp_path
):
    worker = local.loaded_worker(local.stage(write_recipe(tmp_path, model_of(architecture))))
    episodes = [
        trajectory([5, 6], ("model", [7, EOS]), ("tool", [8, 9]), ("model", [EOS])),
        trajectory([5, 6], ("model", [EOS])),
    ]
    expected, _, _ = reference.logprobs_and_entropy(
        load_plain(model_of(architecture)), [([5, 6], [7, EOS, 8, 9, EOS]), ([5, 6], [EOS])]
    )
    actual = worker.score(episodes, "policy", Sampling())
    np.testing.assert_allclose(actual[0], expected[0, [0, 1, 4]].detach(), atol=1e-5)
    np.testing.assert_allclose(actual[1], expected[1, :1].detach(), atol=1e-5)


@pytest.mark.parametrize("architecture", ["llama", "qwen3"], ids=["untied", "tied"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_after_an_update_the_sampler_equals_a_fresh_one_on_the_new_weights(
    architecture, dtype, model_of, tmp_path
):
    folder = local.stage(write_recipe(tmp_path, model_of(architecture)), f"model.dtype={dtype}")
    worker, batch = (
        local.loaded_worker(folder),
        [Request(Key(1, "train", 1), list(range(2, 72)), 8, Sampling())],
    )
    (before,) = local.sample_all(worker, batch)
    worker.train(
        [trajectory([5, 6], ("model", [7, 8]), advantage=1, weight=1)],
        PolicyLoss(GrpoSettings(correction="none"), Sampling()),
        1e-2,
    )
    (tmp_path / "saved").mkdir()
    worker.checkpoints.begin_save(tmp_path / "saved", True)
    until(worker.checkpoints.poll_save)
    fresh = local.loaded_worker(folder)
    fresh.restore(tmp_path / "saved")
    (after,), (expected,) = local.sample_all(worker, batch), local.sample_all(fresh, batch)
    assert after.logprobs.tolist() == expected.logprobs.tolist() != before.logprobs.tolist()


@pytest.mark.parametrize(("master_dtype", "expected"), [("float32", 0.999), ("bfloat16", 1.0)])
def test_small_updates_add_up_under_bfloat16_compute_only_in_float32_masters(master_dtype, expected):
    class OneWeight(torch.nn.Module):
        is_native, shape, projections = False, ModelShape(*[1] * 8), ()

        def __init__(self):
            super().__init__()
            self.hf = torch.nn.ParameterDict({"weight": torch.ones(1, device="meta")})
            self.base_parameters, self.fuse_projections = dict, dict

        def forward(self, batch, temperature, teacher):
            return TokenScores(self.hf["weight"].float(), torch.zeros(1), {}, [])

    placement = Placement(torch.device("cpu"), torch.bfloat16, getattr(torch, master_dtype))
    weights = UnshardedWeights(OneWeight(), placement, lambda model: model.hf["weight"].data.fill_(1))
    trainer, batch = (
        Trainer(weights, devices.Device(), Train(master_dtype=master_dtype), 100),
        [trajectory([1], ("model", [2]), advantage=-1, weight=1)],
    )
    for _ in range(100):
        trainer.train(batch, PolicyLoss(GrpoSettings(correction="none"), Sampling()), 1e-5)
    assert weights.masters["weight"].item() == pytest.approx(expected, abs=2e-5)
    assert weights.trained.hf["weight"].dtype == torch.bfloat16


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(model, tmp_path):
    worker = local.loaded_worker(local.stage(write_recipe(tmp_path, model)))
    episode = [trajectory([5, 6], ("model", [7, 8]), advantage=math.inf, weight=1)]
    (before,) = worker.score(episode, "policy", Sampling())
    update = worker.train(episode, PolicyLoss(GrpoSettings(correction="none"), Sampling()), 1e-2)
    assert not math.isfinite(update.grad_norm)
    assert worker.score(episode, "policy", Sampling())[0].tolist() == before.tolist()


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_fsdp_in_bfloat16_agrees_with_the_unsharded_trainer(accelerator, model, tmp_path, monkeypatch):
    """A group of one rank, which a single GPU can run."""
    train = GRADIENT_IN_CHECKPOINT | {"steps": 2, "micro_batch_tokens": 100, "gradient_checkpointing": True}
    tables = {
        "resources": {"accelerator": accelerator},
        "checkpoint": {"every_steps": 1},
        "algorithm": {"kl_coef": 0.1},
    }
    recipe = write_recipe(tmp_path, model, train=train, **tables)
    unsharded = local.run(recipe, "model.dtype=bfloat16")
    monkeypatch.setattr("rlctl.engine.models.memory_estimate.is_sharded", lambda recipe: True)
    collectives = devices.open_device(accelerator, 1).collectives
    dist.init_process_group(
        collectives, store=dist.FileStore(str(tmp_path / "ranks"), 1), rank=0, world_size=1
    )
    try:
        folder = local.stage(recipe, "model.dtype=bfloat16")
        first, second = local.attempt(folder, pause_after=1), local.attempt(folder)
    finally:
        dist.destroy_process_group()
    assert distance(first.tensors(1, "exp_avg"), unsharded.tensors(1, "exp_avg")) < 0.02
    assert second.metrics[2]["kl"] > 0
    assert second.metrics[2]["logprob_gap/max"] <= (0 if accelerator == "gpu" else 0.1)
