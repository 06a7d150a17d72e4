"""Sampling ahead of training."""

from itertools import chain, count

import numpy as np
import pytest
import torch

from rlctl.engine.common.trajectory import Key
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.inference.native.sampler import NativeSampler
from rlctl.engine.inference.weight_buckets import BucketReader
from rlctl.engine.rollout.episodes import environment_seed
from rlctl.engine.workers import inference_worker
from rlctl.rewards.types import Truth
from tests.engine.driver import test_edits
from tests.support import local, reference
from tests.support.models import load_plain
from tests.support.plays import environment, tool_recipe
from tests.support.recipes import write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance

AHEAD = {"devices_per_node": 1, "max_staleness_steps": 2}
ROWS = [{"question": f"{n}", "answer": str(n)} for n in range(40)]


def recipe_of(folder, model, steps=6, algorithm=None, rollout=None, **tables):
    train = GRADIENT_IN_CHECKPOINT | {"steps": steps, "lr": 3e-3}
    tables |= {
        "checkpoint": {"every_steps": 1, "keep": 20},
        "rollout": AHEAD | (rollout or {}),
        "train": train,
    }
    algorithm = {"correction": "truncate", "correction_high": 1.2} | (algorithm or {})
    return write_recipe(folder, model, rows=ROWS, algorithm=algorithm, **tables)


def versions(result, step):
    return {
        part.version for sample in result.samples(step) for part in sample.segments if part.role == "model"
    }


def rows(result, steps):
    return [[sample.row for sample in result.samples(step)] for step in steps]


@pytest.fixture(scope="module", autouse=True)
def nothing_is_under_way():
    """A worker finishes all that it has in one call, so no weight sync interrupts a completion."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inference_worker, "_SAMPLING_SLICE_SECONDS", 1e3)
        patch.setattr(inference_worker, "_EPISODE_SLICE_SECONDS", 1e3)
        yield


@pytest.fixture(scope="module")
def recipe(model, tmp_path_factory):
    return recipe_of(tmp_path_factory.mktemp("ahead"), model)


@pytest.fixture(scope="module")
def ahead(recipe):
    return local.run(recipe)


def at_version(result, model, version):
    plain = load_plain(model)
    if version:
        plain.load_state_dict(result.tensors(version), strict=False)
    return plain


def test_completions_are_as_stale_as_allowed_and_are_of_the_version_that_they_name(ahead, recipe, model):
    steps = range(1, 7)
    assert [versions(ahead, step) for step in steps] == [{0}, {0}, {0}, {1}, {2}, {3}]
    assert [ahead.metrics[step]["staleness/max"] for step in steps] == [0, 1, 2, 2, 2, 2]
    assert max(ahead.metrics[step]["logprob_gap/max"] for step in steps) < 1e-4
    in_turn = local.run(recipe, "rollout.max_staleness_steps=0", "rollout.max_response_tokens=2")
    assert rows(ahead, steps) == rows(in_turn, steps)
    samples = ahead.samples(6)
    logprobs, _, mask = reference.logprobs_and_entropy(
        at_version(ahead, model, 3), reference.pairs_of(samples)
    )
    recorded = np.concatenate([np.frombuffer(sample.arrays["sampler_logprob"], "<f4") for sample in samples])
    assert recorded == pytest.approx(logprobs[mask.bool()].tolist(), abs=1e-4)


def test_the_gradient_weighs_each_stale_token_by_its_capped_ratio(ahead, model):
    samples, now = ahead.samples(5), at_version(ahead, model, 4)
    pairs, groups = (
        reference.pairs_of(samples),
        torch.tensor([sample.reward for sample in samples]).view(-1, 4),
    )
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    logprobs, _, mask = reference.logprobs_and_entropy(now, pairs)
    then, _, _ = reference.logprobs_and_entropy(at_version(ahead, model, 2), pairs)
    ratios = (logprobs - then).detach().exp()
    assert ratios.max() > 1.2 > 0.8 > ratios.min()
    gaps = ratios.log().abs()[mask.bool()]
    reported = [ahead.metrics[5][f"logprob_gap/stale_{name}"] for name in ("max", "mean", "tokens")]
    assert reported == pytest.approx([gaps.max().item(), gaps.mean().item(), len(gaps)], abs=1e-4)
    (-(ratios.clamp(max=1.2) * advantages.view(-1, 1) * logprobs * mask).sum() / mask.sum()).backward()
    expected = {name: one.grad for name, one in now.named_parameters()}
    assert distance(ahead.tensors(5, "exp_avg"), expected) < 1e-3


def test_later_steps_are_asked_for_before_this_one_is_trained_and_none_past_the_end(recipe):
    order = []

    def asked(rank, method, requests=(), *_):
        keys = [request.key for request in (requests.values() if method == "sample" else ())]
        order.extend(key.step for key in keys if key.purpose == "train")

    def trained(method, *_):
        order.extend(["train"] * (method == "train"))

    folder = local.stage(recipe, "train.steps=4", "rollout.max_response_tokens=2")
    local.attempt(folder, before_call=trained, before_pool_call=asked)
    assert max(order[: order.index("train")]) == 3
    assert sorted(step for step in order if step != "train") == [n for n in (1, 2, 3, 4) for _ in range(12)]


def test_a_run_resumed_at_step_3_samples_from_version_3_and_skips_no_row(ahead, recipe):
    folder = local.stage(recipe, "rollout.max_response_tokens=3")
    assert local.attempt(folder, pause_after=3).state == "paused"
    resumed = local.attempt(folder)
    assert resumed.state == "succeeded"
    assert [versions(resumed, step) for step in (4, 5, 6)] == [{3}] * 3
    assert rows(resumed, (4, 5, 6)) == rows(ahead, (4, 5, 6))


def test_evaluation_uses_the_newest_weights_and_resampling_takes_fresh_rows(model, tmp_path):
    code = "def compute_score(**row): return int(row['ground_truth']) % 2 * len(row['solution_str'])"
    tables = {"data": {"eval": "rows.jsonl", "shuffle": False}, "eval": {"every_steps": 2, "max_prompts": 2}}
    recipe = recipe_of(tmp_path, model, 4, {"resample_rounds": 1}, reward_code=code, **tables)
    result = local.run(recipe, "rollout.max_response_tokens=6")
    assert {part.version for sample in result.samples(2, eval=True) for part in sample.segments[1:]} == {2}
    drawn = [row for step in rows(result, range(1, 5)) for row in step[::4]]
    assert len(drawn) == len(set(drawn)) == 24
    assert max(result.metrics[step]["staleness/max"] for step in range(1, 5)) == 2


def test_an_episodes_later_turns_may_be_of_newer_weights_and_each_names_its_own(model, tmp_path):
    tables = {"reward": [{"type": "environment"}], "train": {"steps": 2, "lr": 3e-3}}
    tables |= {"algorithm": {"correction": "mask"}, "checkpoint": {"every_steps": 1, "keep": 9}}
    rollout = AHEAD | {"max_staleness_steps": 1, "prompts_per_step": 1, "samples_per_prompt": 2}
    recipe = tool_recipe(tmp_path, model, [environment(width=0)], rollout=rollout, **tables)
    # The second step's episodes wait after their first turn, until the first step has been trained.
    wait = "while self.late and not os.path.exists(self.log): time.sleep(0.01)\n        self.heard.append("
    late = environment_seed(Prompt(1, [], Truth(None, None, {})), Key(1, "train", 2))
    code = (tmp_path / "tools.py").read_text().replace("self.heard.append(", wait)
    (tmp_path / "tools.py").write_text(
        code.replace("self.heard = []", f"self.heard, self.late = [], seed == {late}").replace(
            "def close", "def unused"
        )
    )
    folder = local.stage(recipe, f"tool.0.kwargs.log={tmp_path / 'trained'}")
    result = local.attempt(folder, after_step=lambda _: (tmp_path / "trained").touch())

    first = result.samples(2)[0]
    assert [part.version for part in first.segments if part.role == "model"] == [0, 1, 1]
    assert result.metrics[2]["staleness/max"] == 1
    *before, last = (part.tokens for part in first.segments)
    logprobs = reference.distributions(at_version(result, model, 1), [([*chain(*before)], last)])
    recorded = np.frombuffer(first.arrays["sampler_logprob"], "<f4")[-len(last) :]
    assert recorded == pytest.approx(logprobs[range(len(last)), last].tolist(), abs=1e-4)


def edited_after_step_1(folder, values, **hooks):
    def after_step(step):
        if step == 1:
            test_edits.order(folder, values)

    return local.attempt(folder, after_step=after_step, **hooks)


def test_a_new_temperature_applies_to_what_was_sampled_ahead_too(ahead, recipe, model):
    folder = local.stage(recipe, "rollout.max_response_tokens=3")
    result = edited_after_step_1(folder, {"rollout.temperature": 0.5})
    assert versions(result, 2) == {1}
    assert result.metrics[2]["logprob_gap/max"] < 1e-4
    assert rows(result, range(1, 7)) == rows(ahead, range(1, 7))


def test_a_new_batch_size_loses_no_completion_that_is_under_way(model, tmp_path, monkeypatch):
    monkeypatch.setattr(inference_worker, "_SAMPLING_SLICE_SECONDS", 1e-3)  # so that a batch outlasts a step
    recipe = recipe_of(tmp_path, model, 4, rollout={"max_batch_size": 2, "max_response_tokens": 4})
    sizes, calls, build = [], count(), NativeSampler.__init__

    def watch(*_):
        assert next(calls) < 20_000, "the driver waits for completions that nobody is writing"

    def note(self, model, drafter, info, device, tuning, *rest):
        sizes.append(tuning.batch_size)
        build(self, model, drafter, info, device, tuning, *rest)

    monkeypatch.setattr(NativeSampler, "__init__", note)
    result = edited_after_step_1(local.stage(recipe), {"rollout.max_batch_size": 3}, before_pool_call=watch)
    assert (result.state, sizes) == ("succeeded", [2, 3])
    assert [len(result.samples(step)) for step in range(1, 5)] == [12] * 4


def test_a_step_that_trains_on_nothing_still_shows_a_weight_sync_that_went_wrong(
    model, tmp_path, monkeypatch
):
    unpack = BucketReader.unpack

    def corrupt(self, bucket, parameters):
        unpack(self, bucket, parameters)
        parameters["model.norm.weight"].data *= 2

    monkeypatch.setattr(BucketReader, "unpack", corrupt)
    algorithm = {"type": "ppo", "critic_warmup_steps": 2}
    result = local.run(recipe_of(tmp_path, model, 3, algorithm, {"max_response_tokens": 3}))
    assert "trained_tokens" not in result.metrics[2]
    assert result.metrics[2]["staleness/mean"] == 1 and result.metrics[2]["logprob_gap/max"] > 0.1
