"""`rollout.true_on_policy`: the gap is exactly 0, or the run says why not."""

import math

import pytest
import torch

from benchmarks.chaos import workloads
from rlctl.config.recipe import Recipe
from rlctl.engine import devices
from rlctl.engine.inference.native.model_runner import ModelRunner
from rlctl.engine.kernels import matmul, vocabulary
from rlctl.engine.models import exactness
from rlctl.engine.workers.train_worker import TrainWorker
from rlctl.run import events
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.local import ACCELERATORS
from tests.support.models import make_model
from tests.support.recipes import SHORT, write_recipe, write_rows
from tests.support.refusals import assert_names, refused

BRIEF = "train.steps=1", "rollout.max_response_tokens=8"


def gaps(result):
    assert result.state == "succeeded", result.end.reason
    return [values["logprob_gap/max"] for step, values in result.metrics.items() if step]


def verdict(result):
    """The line of the log that says whether the run is exactly on-policy, and if not, why."""
    (line,) = (line for line in result.log.splitlines() if "on-policy" in line)
    return line


def is_called_exact(result):
    """Whether a trainer of this run reports that its sampler gives the same bits."""
    worker = TrainWorker(Plan.read(result.folder.plan), 0, None)
    loaded = worker.load_models(worker.tune())
    assert verdict(result) in loaded.lines
    return loaded.exact


def exact_recipe(folder, model, accelerator="cpu"):
    rollout = {"true_on_policy": True, "max_response_tokens": 70, "samples_per_prompt": 3}
    return write_recipe(
        folder, model, rollout=rollout, train={"steps": 2}, resources={"accelerator": accelerator}
    )


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3", "rollout.temperature=0.7"),
        ("llama", "rollout.temperature=1.9 train.micro_batch_tokens=1 rollout.max_batch_size=5"),
        ("qwen2", "rollout.temperature=0.3 train.gradient_checkpointing=true train.updates_per_step=3"),
        ("qwen3", "model.dtype=bfloat16 train.micro_batch_tokens=150 algorithm.kl_coef=0.1"),
    ],
)
def test_the_gap_is_zero_at_every_step(architecture, settings, accelerator, model_of, tmp_path):
    result = local.run(exact_recipe(tmp_path, model_of(architecture), accelerator), *settings.split())
    assert gaps(result) == [0.0] * 2
    assert all(values["grad_norm"] > 0 for values in result.metrics.values())
    assert is_called_exact(result)


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_the_gap_is_zero_when_completions_are_preempted_and_recomputed(accelerator, tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", stops=0, vocab_size=5003)  # so that completions run to the limit
    page_bytes = 2**16 if accelerator == "cpu" else 2**15
    for kind in (devices.Device, devices.Cuda):
        monkeypatch.setattr(kind, "spare_memory", lambda self: 6 * page_bytes)
    prefill, recomputed = ModelRunner.prefill, []

    def noting(self, groups):
        recomputed.extend(seq for group in groups for seq in group if seq.tokens)
        return prefill(self, groups)

    monkeypatch.setattr(ModelRunner, "prefill", noting)
    recipe = exact_recipe(tmp_path, model, accelerator)
    # The prompt nearly fills a page, so each completion needs two more.
    write_rows(tmp_path / "rows.jsonl", [{"question": "?" * 44, "answer": "1"}])
    result = local.run(recipe, "train.steps=1", "rollout.prompts_per_step=1")
    assert gaps(result) == [0.0] and recomputed


def test_the_gap_is_zero_with_several_threads_and_wide_layers(tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", hidden_size=320, intermediate_size=1111, vocab_size=5003, stops=0)
    threads, set_threads = torch.get_num_threads(), torch.set_num_threads
    monkeypatch.setattr(torch, "set_num_threads", lambda _: set_threads(3))
    try:
        assert gaps(local.run(exact_recipe(tmp_path, model), *BRIEF)) == [0.0]
    finally:
        set_threads(threads)


@pytest.mark.gpu
def test_a_vocabulary_of_odd_size_is_exactly_on_policy(tmp_path):
    workload = workloads.make("grpo", tmp_path / "run", steps=30, workers=1)  # its model has 63 tokens
    assert set(gaps(local.run(workload.recipe, "resources.accelerator=gpu"))) == {0.0}


@pytest.mark.gpu
def test_the_fastest_kernels_of_a_gpu_are_close(model, tmp_path):
    result = local.run(exact_recipe(tmp_path, model, "gpu"), "rollout.true_on_policy=false")
    assert max(gaps(result)) < 0.1
    assert_names(verdict(result), "rollout.true_on_policy", "false")


def test_on_a_library_whose_rows_depend_on_the_batch_true_pays_for_tiles_and_auto_does_not(
    model, tmp_path, monkeypatch
):
    linear = torch.nn.functional.linear
    monkeypatch.setattr(matmul.F, "linear", lambda rows, *rest: linear(rows, *rest) + 1e-6 * len(rows))
    monkeypatch.setattr(exactness, "_MAX_AUTO_OVERHEAD", 1)
    recipe = exact_recipe(tmp_path, model)
    assert gaps(local.run(recipe, *BRIEF)) == [0.0]
    relaxed = local.run(recipe, *BRIEF, "rollout.true_on_policy=auto")
    assert gaps(relaxed)[0] > 0
    assert_names(verdict(relaxed), "rollout.true_on_policy = true")
    assert not relaxed.of_kind(events.GuardFired)


def test_auto_is_on_where_attention_is_a_small_part_of_the_work(tmp_path):
    model = make_model(tmp_path / "model", intermediate_size=4096, num_attention_heads=2)
    recipe = write_recipe(tmp_path, model)
    short, long = local.run(recipe), local.run(recipe, "rollout.max_response_tokens=400")
    assert gaps(short) == [0.0] and is_called_exact(short)
    assert 0 < gaps(long)[0] < 1e-4
    assert_names(verdict(long), "8%", "rollout.true_on_policy = true")


def test_true_is_refused_with_the_reason_where_it_cannot_hold(model_of, tmp_path):
    with refused("rollout.true_on_policy", "gemma2"):
        local.stage(exact_recipe(tmp_path, model_of("capped_gemma2")))
    plan = local.plan_of(exact_recipe(tmp_path, model_of("qwen3")))
    on_a_gpu = Recipe.model_validate(plan.recipe_table | {"resources": {"accelerator": "gpu"}})
    assert_names(exactness.why_exact_is_impossible(plan.model, on_a_gpu), "bfloat16", "float32")


@pytest.mark.parametrize("factor", [1.001, math.nan])
def test_a_trainer_that_differs_from_the_sampler_fails_the_run(factor, model, tmp_path, monkeypatch):
    score = vocabulary.score
    monkeypatch.setattr(
        vocabulary, "score", lambda logits, *rest, **options: score(logits * factor, *rest, **options)
    )
    result = local.run(exact_recipe(tmp_path, model), "rollout.max_response_tokens=8")
    assert (result.state, list(result.metrics)) == ("failed", [1])
    assert ("true_on_policy", "stop") in [
        (fired.guard, fired.action) for fired in result.of_kind(events.GuardFired)
    ]


def test_under_auto_a_gap_is_a_warning(model, tmp_path, monkeypatch):
    score = vocabulary.score
    monkeypatch.setattr(
        vocabulary, "score", lambda logits, *rest, **options: score(logits * 1.001, *rest, **options)
    )
    monkeypatch.setattr(exactness, "_MAX_AUTO_OVERHEAD", 1)
    result = local.run(write_recipe(tmp_path, model, rollout=SHORT))
    assert result.state == "succeeded"
    (fired,) = result.of_kind(events.GuardFired)
    assert (fired.guard, fired.action) == ("true_on_policy", "warn")
    assert_names(result.log, "true_on_policy", "logprob_gap/max")


@pytest.mark.parametrize(("action", "state"), [("off", "succeeded"), ("pause", "paused")])
def test_what_a_gap_does_can_be_changed_by_the_guards_name(action, state, model, tmp_path, monkeypatch):
    score = vocabulary.score
    monkeypatch.setattr(
        vocabulary, "score", lambda logits, *rest, **options: score(logits * 1.001, *rest, **options)
    )
    recipe = write_recipe(
        tmp_path, model, rollout=SHORT, guard=[{"name": "true_on_policy", "action": action}]
    )
    assert local.run(recipe, "rollout.true_on_policy=true").state == state
    assert not local.run(recipe, "rollout.true_on_policy=false").of_kind(events.GuardFired)
