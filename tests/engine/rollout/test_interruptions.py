"""A weight sync interrupts the completions under way, which then go on with the new weights."""

import asyncio
import itertools
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlctl.engine.common.trajectory import Completion
from rlctl.engine.inference import fallback_sampler
from rlctl.engine.rollout.sampler_pool import SamplerPool
from rlctl.engine.workers import inference_worker
from rlctl.engine.workers.parts import generator
from rlctl.engine.workers.pools import Pool
from rlctl.engine.workers.roles import open_worker
from rlctl.run.events import Segment, VersionChange
from rlctl.run.plan import Plan
from tests.engine.inference.test_speculation import run_ahead
from tests.engine.rollout.test_pools import losing
from tests.support import local, reference
from tests.support.models import load_plain, make_model
from tests.support.plays import environment, tool_recipe
from tests.support.recipes import write_recipe
from tests.support.sampling import as_bits, requests, spanning_strings

AHEAD = {"devices_per_node": 1, "max_staleness_steps": 2}
EVERY_STEP = {"every_steps": 1, "keep": 9}
LOSS = """
def loss(logprobs, advantages, staleness_steps):
    return {"loss": -logprobs * advantages, "staleness": staleness_steps}
"""


def launches_per_call(monkeypatch, count):
    """The workers' clock counts the sampler's steps, so that no test depends on timing."""
    monkeypatch.setattr(generator, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr(inference_worker, "_SAMPLING_SLICE_SECONDS", count + 0.5)


def rollout_worker(folder, model, accelerator="cpu", **rollout):
    rollout = AHEAD | {"max_response_tokens": 40} | rollout
    recipe = write_recipe(folder, model, rollout=rollout, resources={"accelerator": accelerator})
    worker = open_worker(Plan.read(local.stage(recipe).plan), "policy", 0, None, {})
    worker.load_models(worker.tune())
    return worker


def resumed(worker, batch, parts):
    """Return the whole completions, and what was sampled after the interruption."""
    assert [(id, part.finish) for id, part in parts.items()] == [
        (id, "interrupted") for id in range(len(batch))
    ]
    rests = local.sample_all(worker, [replace(batch[id], resumed=part.tokens) for id, part in parts.items()])
    return [parts[id].followed_by(rest) for id, rest in enumerate(rests)], rests


@pytest.mark.parametrize("accelerator", local.ACCELERATORS)
@pytest.mark.parametrize("architecture", ["qwen3_5", "sliding_qwen3"])
def test_with_the_same_weights_an_interruption_changes_no_bit_and_a_group_still_shares_its_prompt(
    architecture, accelerator, tmp_path, monkeypatch
):
    if accelerator == "cpu":
        run_ahead(monkeypatch, 8)  # as a GPU does
    model = make_model(tmp_path / "model", architecture, stops=0, vocab_size=6000)  # so that none stops early
    worker = rollout_worker(tmp_path, model, accelerator, true_on_policy=True, speculation="ngram")
    batch = requests([20], samples=3, max_tokens=30)
    launches_per_call(monkeypatch, 3)
    # The n-gram table learns the first tokens. With all of them, drafts would end the batch in one launch.
    local.sample_all(worker, [replace(request, max_tokens=6) for request in batch])
    assert worker.sample(dict(enumerate(batch)), []) == {}
    parts = worker.sample({}, [], interrupt=True)
    lengths = [len(part.tokens) for part in parts.values()]
    joined, rests = resumed(worker, batch, parts)
    whole = local.sample_all(worker, batch)
    assert min(lengths) > 1 and as_bits(joined) == as_bits(whole)
    assert sum(rest.prefilled for rest in rests) == 20 + sum(lengths)

    # A turn may be resumed while the pages of an earlier turn of its episode are in the prefix cache.
    (first,) = local.sample_all(worker, [replace(batch[0], max_tokens=4, may_continue=True)])
    turn = replace(batch[0], resumed=first.tokens).continuation
    (rest,) = local.sample_all(worker, [replace(turn, resumed=whole[0].tokens[4:9])])
    assert rest.logprobs.tobytes() == whole[0].logprobs[9:].tobytes()


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"], ids=["native", "fallback"])
def test_a_stop_string_is_found_across_an_interruption(architecture, tmp_path):
    worker = rollout_worker(tmp_path, make_model(tmp_path / "model", architecture, stops=0))
    (request,) = requests([9], max_tokens=24)
    (whole,) = local.sample_all(worker, [request])
    request = replace(request, stop=spanning_strings([whole]))
    (stopped,) = local.sample_all(worker, [request])
    (rest,) = local.sample_all(worker, [replace(request, resumed=stopped.tokens[:-1])])
    assert (rest.tokens, rest.finish) == (stopped.tokens[-1:], "stop") and len(stopped.tokens) < 24


@pytest.mark.parametrize("accelerator", local.ACCELERATORS)
def test_the_fallback_is_interrupted_within_its_batch(accelerator, tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", "gpt2", stops=0)
    worker, batch = (
        rollout_worker(tmp_path, model, accelerator, max_batch_size=2),
        requests([5, 9, 7], max_tokens=8),
    )
    whole = local.sample_all(worker, batch)
    sampler, steps = worker.generator.sampler("policy"), []

    def wait_at_the_third_token():
        steps.append(None)
        while len(steps) == 3 and not sampler._interruption.is_wanted:
            time.sleep(0.001)

    monkeypatch.setattr(fallback_sampler, "note_progress", wait_at_the_third_token)
    launches_per_call(monkeypatch, 1)
    worker.sample(dict(enumerate(batch)), [])
    while len(steps) < 3:
        worker.sample({}, [])
    parts = worker.sample({}, [], interrupt=True)
    assert [len(part.tokens) for part in parts.values()] == [3, 3, 0]
    for found, expected in zip(resumed(worker, batch, parts)[0], whole, strict=True):
        assert (found.tokens[:3], len(found.tokens), found.finish) == (expected.tokens[:3], 8, "length")
        if accelerator == "cpu":  # in bfloat16, another batch may round to other tokens
            assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_sync_waits_for_no_completion_and_none_is_sampled_or_resumed_that_was_cancelled(
    tmp_path, monkeypatch
):
    worker, calls = rollout_worker(tmp_path, make_model(tmp_path / "model", stops=0)), []
    launches_per_call(monkeypatch, 1)
    workers = Pool(local.LocalPool(lambda _: worker, 1, lambda _, *call: calls.append(call)), print)

    async def scenario():
        async def send(ranks, version):
            assert not worker.generator.sampler("policy").busy
            if version.startswith("1."):
                tasks[1].cancel()

        pool = SamplerPool(workers, "policy", SimpleNamespace(send=send))
        tasks = [asyncio.create_task(pool.sample(request)) for request in requests([9], 3, max_tokens=12)]
        while len(calls) < 3:
            await asyncio.sleep(0)
        tasks[0].cancel()
        pool.mark_stale(1)
        await pool.sync_weights()
        assert not tasks[2].done()
        return await tasks[2]

    completion = asyncio.run(scenario())
    ((start, version),) = [(change.start, change.version) for change in completion.version_changes]
    assert (completion.version, version, len(completion.tokens)) == (0, 1, 12) and 0 < start < 12
    assert [request.key.sample for _, sent, *_ in calls for request in sent.values()] == [0, 1, 2, 2]


@pytest.mark.parametrize("is_synced", [False, True])
def test_a_probe_waits_for_no_other_completion(is_synced, tmp_path, monkeypatch):
    worker = rollout_worker(tmp_path, make_model(tmp_path / "model", stops=0), max_batch_size=1)
    launches_per_call(monkeypatch, 1)
    first, second, probe = requests([9], 3, max_tokens=12)
    expected = local.sample_all(worker, [first, second])

    async def scenario():
        pool = SamplerPool(Pool(local.LocalPool(lambda _: worker, 1), print), "policy")
        tasks = [asyncio.create_task(pool.sample(request)) for request in (first, second)]
        while not worker.generator.sampler("policy").busy:
            await asyncio.sleep(0)
        if not is_synced:
            pool.mark_stale(1)
        assert (await pool.probe(probe)).finish == "length" and not any(task.done() for task in tasks)
        return await asyncio.gather(*tasks)

    assert as_bits(asyncio.run(scenario())) == as_bits(expected)


def test_chunks_and_stop_strings_keep_each_tokens_version():
    def part(count, version, *changes):
        values = np.zeros(count, np.float32)
        changes = [VersionChange(*change) for change in changes]
        return Completion([7] * count, values, values, "length", version=version, version_changes=changes)

    joined = (
        part(0, 0).followed_by(part(3, 1, (2, 2))).followed_by(part(2, 2, (1, 3))).followed_by(part(1, 4))
    )
    changes = [VersionChange(2, 2), VersionChange(4, 3), VersionChange(5, 4)]
    assert joined.segment == Segment("model", [7] * 6, 1, changes)
    assert joined.stopped_at(4).segment == Segment("model", [7] * 4, 1, changes[:1])


def versions_of(sample):
    return [
        max([part.version, *(change.version for change in part.version_changes if change.start <= index)])
        for part in sample.segments
        if part.role == "model"
        for index in range(len(part.tokens))
    ]


def assert_true_to_their_versions(result, model, steps):
    """Each token has the log-probability that transformers gives it with its version's weights."""
    plains = [load_plain(model), *(reference.with_weights(model, result.tensors(n)) for n in range(1, steps))]
    for step in range(1, steps + 1):
        staleness = []
        for sample in result.samples(step):
            prompt, *rest = sample.segments
            pair = [(prompt.tokens, [token for part in rest for token in part.tokens])]
            sampled = [part.role == "model" for part in rest for _ in part.tokens]
            versions = versions_of(sample)
            with torch.no_grad():
                scored = {
                    n: reference.chosen(reference.distributions(plains[n], pair), pair) for n in {*versions}
                }
            expected = [scored[n][sampled][index].item() for index, n in enumerate(versions)]
            assert reference.array([sample], "sampler_logprob").tolist() == pytest.approx(expected, abs=1e-4)
            staleness += [step - 1 - version for version in versions]
        metrics = result.metrics[step]
        assert reference.array(result.samples(step), "staleness").tolist() == staleness
        assert metrics["staleness/mean"] == pytest.approx(np.mean(staleness))
        assert metrics["staleness/max"] == max(staleness) <= 2
        mixed = [len({*versions_of(sample)}) > 1 for sample in result.samples(step)]
        assert metrics["staleness/mixed_fraction"] == np.mean(mixed)
        assert metrics["logprob_gap/max"] == 0


def test_each_token_is_of_the_version_that_it_names_through_a_lost_worker_and_a_pause(tmp_path, monkeypatch):
    """The embedding fills a bucket, and the second worker is lost between two buckets of version 1."""
    model = make_model(tmp_path / "model", "llama", vocab_size=6000, stops=0)
    rollout = AHEAD | {"devices_per_node": 2, "bucket_mib": 1, "max_batch_size": 3, "true_on_policy": True}
    tables = {"data": {"eval": "rows.jsonl"}, "eval": {"every_steps": 2, "max_prompts": 2}}
    tables |= {"train": {"steps": 5, "lr": 3e-3}, "checkpoint": EVERY_STEP}
    (tmp_path / "plugin.py").write_text(LOSS)
    recipe = write_recipe(
        tmp_path,
        model,
        rollout=rollout | {"prompts_per_step": 2, "samples_per_prompt": 2, "max_response_tokens": 14},
        plugin={"path": "plugin.py", "loss": "loss"},
        **tables,
    )
    launches_per_call(monkeypatch, 1)
    folder, lose = local.stage(recipe), losing("load_bucket", {5})

    def before_call(method, *_):
        if (
            method == "train"
        ):  # however long the update and the checkpoint take, the completions stay under way
            launches_per_call(monkeypatch, 0)

    def before_pool_call(rank, method, *_):
        if method == "load_bucket":
            launches_per_call(monkeypatch, 1)
        lose(rank, method)

    paused = local.attempt(folder, 4, before_call=before_call, before_pool_call=before_pool_call)
    assert (paused.state, paused.log.count("sampler 1")) == ("paused", 1)
    assert_true_to_their_versions(paused, model, 4)
    assert paused.metrics[3]["staleness/mixed_fraction"] > 0
    assert paused.metrics[3]["plugin/staleness"] == pytest.approx(paused.metrics[3]["staleness/mean"])
    assert {n for sample in paused.samples(2, eval=True) for n in versions_of(sample)} == {2}
    launches_per_call(monkeypatch, 99)
    assert {n for sample in local.attempt(folder).samples(5) for n in versions_of(sample)} == {4}


def test_a_turn_of_an_episode_goes_on_under_the_new_weights(tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", "llama")
    rollout = AHEAD | {"prompts_per_step": 1, "samples_per_prompt": 2, "max_batch_size": 2}
    tables = {
        "reward": [{"type": "environment"}],
        "train": {"steps": 3, "lr": 3e-3},
        "checkpoint": EVERY_STEP,
    }
    recipe = tool_recipe(
        tmp_path, model, [environment(width=0)], rollout=rollout | {"true_on_policy": True}, **tables
    )
    launches_per_call(monkeypatch, 1)
    monkeypatch.setattr(inference_worker, "_EPISODE_SLICE_SECONDS", 1.5)

    def before_call(method, *_):
        if method == "train":  # the turns stay under way until the weight sync
            monkeypatch.setattr(inference_worker, "_EPISODE_SLICE_SECONDS", 0.5)

    def before_pool_call(_, method, *__):
        if method == "load_bucket":
            monkeypatch.setattr(inference_worker, "_EPISODE_SLICE_SECONDS", 1.5)

    result = local.attempt(local.stage(recipe), before_call=before_call, before_pool_call=before_pool_call)
    assert_true_to_their_versions(result, model, 3)
    turns = [part for step in (2, 3) for sample in result.samples(step) for part in sample.segments]
    assert any(part.version_changes for part in turns)


def test_a_worker_that_is_replaced_between_two_updates_gets_no_weights_until_the_step_ends(
    model, tmp_path, monkeypatch
):
    rollout = AHEAD | {"prompts_per_step": 1, "max_batch_size": 1, "true_on_policy": True}
    tables = {"train": {"steps": 2, "lr": 3e-3, "epochs_per_step": 12}, "checkpoint": EVERY_STEP}
    launches_per_call(monkeypatch, 1)
    calls, lose = [], losing("sample", {1}, rank=0)
    result = local.attempt(
        local.stage(write_recipe(tmp_path, model, rollout=rollout, **tables)),
        before_call=lambda method, *_: calls.append(method),
        before_pool_call=lambda *call: "train" in calls and lose(*call),
    )
    assert result.log.count("sampler 0") == 1
    assert calls[calls.index("train") :][:12] == ["train"] * 12
    assert_true_to_their_versions(result, model, 2)
