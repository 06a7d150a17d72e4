"""The native sampler against transformers, and against itself in other company."""

import asyncio
import functools
import gc
import weakref
from collections import Counter

import numpy as np
import pytest
import torch

from rlctl.config.schema.sampling import Sampling
from rlctl.engine import devices
from rlctl.engine.common.trajectory import Key, Request
from rlctl.engine.inference.native import sampler as sampler_module
from rlctl.engine.inference.native.decode_graphs import DecodeGraphs, StepKind
from rlctl.engine.inference.native.model_runner import ModelRunner
from rlctl.engine.inference.native.page_allocator import PageAllocator, PoolKind
from rlctl.engine.inference.native.scheduler import Scheduler
from rlctl.engine.kernels import matmul, vocabulary
from rlctl.engine.kernels.vocabulary import RowSampling
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.rollout.dispatch import Dispatcher
from tests.support.local import ACCELERATORS, LocalGroup, loaded_worker, sample_all, stage
from tests.support.models import ARCHITECTURES, NATIVE, VOCABULARY, load_plain, make_model
from tests.support.recipes import write_recipe
from tests.support.reference import chosen, distributions, logprobs_and_entropy
from tests.support.sampling import as_bits, requests

STOPS = [1, *range(VOCABULARY - 15, VOCABULARY)]


@pytest.fixture(scope="module")
def folder_of(model_of, tmp_path_factory):
    @functools.cache
    def folder(architecture, accelerator="cpu", **rollout):
        tables = {
            "rollout": {"max_response_tokens": 150, **rollout},
            "resources": {"accelerator": accelerator},
        }
        return stage(write_recipe(tmp_path_factory.mktemp("sampler"), model_of(architecture), **tables))

    return folder


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_completions_and_logprobs_match_transformers(architecture, model_of, folder_of):
    worker, plain = loaded_worker(folder_of(architecture)), load_plain(model_of(architecture))
    greedy = requests([1, 9, 63, 64, 70], temperature=0.0, max_tokens=16)
    warm = requests([5, 60, 129], 2, temperature=0.7, max_tokens=16)
    completions = sample_all(worker, greedy + warm)

    for request, completion in zip(greedy + warm, completions, strict=True):
        pair = [(request.prompt, completion.tokens)]
        with torch.no_grad():
            expected = distributions(plain, pair, request.sampling.temperature or 1)
        if not request.sampling.temperature:
            assert completion.tokens == expected.argmax(1).tolist()
        np.testing.assert_allclose(completion.logprobs, chosen(expected, pair), atol=1e-4)
        np.testing.assert_allclose(completion.entropy, -(expected.exp() * expected).sum(1), atol=1e-4)
        assert completion.finish == ("stop" if completion.tokens[-1] in STOPS else "length")
        assert completion.finish == "stop" or len(completion.tokens) == request.max_tokens
        assert not set(completion.tokens[:-1]) & set(STOPS)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", NATIVE)
def test_logprobs_on_a_gpu_match_transformers_within_bfloat16(architecture, model_of, folder_of):
    batch = requests([1, 9, 63, 64, 70, 129], 4, temperature=0.7)
    completions = sample_all(loaded_worker(folder_of(architecture, "gpu")), batch)
    pairs = [
        (request.prompt, completion.tokens) for request, completion in zip(batch, completions, strict=True)
    ]
    with torch.no_grad():
        logprobs, _, mask = logprobs_and_entropy(load_plain(model_of(architecture)), pairs, 0.7)
    difference = (
        np.concatenate([completion.logprobs for completion in completions]) - logprobs[mask.bool()].numpy()
    )
    assert np.abs(difference).mean() < 0.03


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("architecture", NATIVE)
def test_a_completion_does_not_depend_on_its_batch_mates(architecture, accelerator, folder_of):
    folder, batch = folder_of(architecture, accelerator), requests([2, 30, 61, 64, 120], 7, max_tokens=12)
    worker = loaded_worker(folder, batch_size=64)
    together = as_bits(sample_all(worker, batch))
    assert len({len(tokens) for tokens, *_ in together}) > 5

    assert [as_bits(sample_all(worker, [request]))[0] for request in batch[::6]] == together[::6]
    assert as_bits(sample_all(worker, batch[::-1]))[::-1] == together
    assert as_bits(sample_all(loaded_worker(folder, batch_size=5), batch)) == together


@pytest.fixture(scope="module")
def long_completions(tmp_path_factory):
    """A run folder, requests that outgrow their spare pages, and their completions from an ample cache."""

    @functools.cache
    def sample(architecture, accelerator):
        path = tmp_path_factory.mktemp("long")
        tables = {"rollout": {"max_response_tokens": 150}, "resources": {"accelerator": accelerator}}
        folder = stage(write_recipe(path, make_model(path / "model", architecture, stops=0), **tables))
        batch = requests([8, 16], max_tokens=20) + requests([62], 4, max_tokens=72)
        batch += requests([113], 3, max_tokens=84) + requests([64], 2, max_tokens=1)
        if accelerator == "gpu":
            batch += requests([3, 62, 100], 4, max_tokens=150)
        completions = as_bits(sample_all(loaded_worker(folder), batch))
        assert {finish for *_, finish in completions[:9]} == {"stop", "length"}
        return folder, batch, completions

    return sample


@pytest.mark.parametrize(
    ("accelerator", "decode_steps"), [("cpu", 1), ("cpu", 8), pytest.param("gpu", 8, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5", "gpt_oss"])
def test_when_the_cache_is_full_completions_wait_or_are_recomputed_and_come_out_the_same(
    architecture, accelerator, decode_steps, long_completions, monkeypatch
):
    """With 8 decode steps a launch, the CPU stands in for a device that runs ahead of the host."""
    folder, batch, unconstrained = long_completions(architecture, accelerator)
    prefill, redone = ModelRunner.prefill, []

    def counting(self, groups):
        redone.extend(seq.id for group in groups for seq in group if seq.tokens)
        return prefill(self, groups)

    monkeypatch.setattr(ModelRunner, "prefill", counting)
    monkeypatch.setattr(devices.Device, "is_async", decode_steps > 1)
    monkeypatch.setattr(devices.Device, "decode_steps", decode_steps)
    for pages in (4, 8) if architecture == "qwen3" else (8,):  # the longest sequence takes 4
        monkeypatch.setattr(sampler_module, "size_pools", lambda pools, *_, n=pages: dict.fromkeys(pools, n))
        assert as_bits(sample_all(loaded_worker(folder), batch)) == unconstrained
    assert redone


def test_after_short_completions_the_cache_has_room_for_more_recurrent_states(folder_of, monkeypatch):
    monkeypatch.setattr(devices.Device, "spare_memory", lambda self: 2**19)
    worker, states = loaded_worker(folder_of("qwen3_5"), batch_size=8), []
    sampler = worker.inference.generator.sampler("policy")
    for _ in range(2):
        sample_all(worker, requests([5], 8, max_tokens=2))
        states.append(len(sampler._cache.tensors[0][1]) - 1)
        sampler.release()
    # A state has 5,632 bytes and a page 32,768. A sequence of 120 tokens needs 3 pages, and one of 7 needs 2.
    assert states == [2**19 // (5632 + 3 * 32768), 2**19 // (5632 + 2 * 32768)]


def test_a_dropped_sampler_frees_its_kv_cache_without_the_garbage_collector(folder_of):
    worker = loaded_worker(folder_of("qwen3"))
    sample_all(worker, requests([5], max_tokens=3))
    cache = weakref.ref(worker.inference.generator.sampler("policy")._cache)
    gc.disable()
    try:
        worker.inference.generator.drop_samplers()
        assert cache() is None
    finally:
        gc.enable()


def test_a_group_fits_in_a_cache_that_holds_its_prompt_once(folder_of, monkeypatch):
    worker, prefill, admitted = loaded_worker(folder_of("qwen3")), ModelRunner.prefill, []
    monkeypatch.setattr(devices.Device, "spare_memory", lambda self: (3 + 2 * 4) * 2**16)
    monkeypatch.setattr(
        ModelRunner, "prefill", lambda self, groups: admitted.extend(groups) or prefill(self, groups)
    )
    sample_all(worker, requests([3 * 64 + 1], 4))
    assert list(map(len, admitted)) == [4]


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_moe", "gpt_oss"])
def test_on_a_gpu_decoding_waits_for_nothing_but_the_previous_launch(architecture, folder_of):
    folder = folder_of(architecture, "gpu", speculation="ngram")  # `auto` would capture more graphs later
    worker, batch = loaded_worker(folder, batch_size=64), requests([9, 70], 20)
    expected = as_bits(sample_all(worker, batch))  # this allocates the cache, and captures the CUDA graphs
    torch.cuda.set_sync_debug_mode("error")  # for any wait on the whole stream
    try:
        assert as_bits(sample_all(worker, batch)) == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_cuda_graph_is_captured_while_an_old_one_is_garbage():
    ones = torch.ones(4, device="cuda")
    old = [devices.Cuda(exact=True).capture_graph(lambda: ones + 1)]
    gc.collect()

    def step():
        if torch.cuda.is_current_stream_capturing():
            (cycle := [old.pop()]).append(cycle)
            del cycle
            assert [[] for _ in range(10**5)]  # enough to set the collector off
        return ones * 3

    assert devices.Cuda(exact=True).capture_graph(step)().tolist() == [3] * 4


@pytest.mark.gpu
def test_a_new_sampler_captures_its_graphs_after_all_earlier_graphs_were_freed():
    device, matrix = devices.Cuda(exact=True), torch.ones(600, 600, device="cuda")
    for _ in range(2):
        result = device.capture_graph(lambda: matrix @ matrix)()  # this outlives its graph
        gc.collect()
        assert result.unique().tolist() == [600]


def test_fixed_tiles_keep_completions_independent_on_a_library_whose_rows_are_not(folder_of, monkeypatch):
    linear = torch.nn.functional.linear
    monkeypatch.setattr(matmul.F, "linear", lambda rows, *rest: linear(rows, *rest) + 1e-7 * len(rows))
    worker, batch = loaded_worker(folder_of("qwen3"), batch_size=64), requests([2, 30, 61], 8, max_tokens=8)
    assert as_bits(sample_all(worker, batch))[:1] == as_bits(sample_all(worker, batch[:1]))


def test_the_probe_notices_another_order_of_summing_that_bfloat16_would_hide(monkeypatch):
    def linear(rows, weight, bias):
        terms = rows[:, None].float() * weight.float()
        return sum((terms.flip(2) if len(rows) == odd_one else terms).unbind(2)).bfloat16()

    monkeypatch.setattr(matmul.F, "linear", linear)
    for odd_one in (None, 16):
        like = torch.zeros(1, dtype=torch.bfloat16)
        assert matmul.is_batch_invariant((64, 63, True), like) == (odd_one is None)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
def test_a_group_is_prefilled_once(architecture, folder_of, monkeypatch):
    worker, forwarded, hidden = loaded_worker(folder_of(architecture)), [], LanguageModel.forward_native

    def counting(self, tokens, *rest):
        forwarded.append(len(tokens))
        return hidden(self, tokens, *rest)

    monkeypatch.setattr(LanguageModel, "forward_native", counting)
    completions = sample_all(worker, requests([70, 20], 6))
    assert sum(forwarded) == 70 + 20 + sum(len(completion.tokens) - 1 for completion in completions)


def test_every_part_of_the_key_changes_the_completion(folder_of):
    first = Key(1, "train", 1)
    changes = {"seed": 2, "purpose": "evaluate", "step": 2, "round": 1, "prompt": 1, "sample": 1, "turn": 1}
    keys = [first, first, *(first._replace(**{name: value}) for name, value in changes.items())]
    completions = sample_all(
        loaded_worker(folder_of("qwen3")), [Request(key, [5, 6], 20, Sampling()) for key in keys]
    )
    assert completions[0].tokens == completions[1].tokens
    assert len({tuple(completion.tokens) for completion in completions}) == len(keys) - 1


def test_tokens_are_drawn_with_their_probabilities():
    logits = torch.tensor([0.5, 0.0, 0.3, 0.2]).log().expand(20_000, 4)
    uniforms = torch.from_numpy(Key(1, "train", 1).uniforms(20_000))
    counts = Counter(
        vocabulary.sample(
            logits, RowSampling.of([Sampling()] * 20_000, logits.device), uniforms
        ).tokens.tolist()
    )
    assert {token: count / 20_000 for token, count in counts.items()} == pytest.approx(
        {0: 0.5, 2: 0.3, 3: 0.2}, abs=0.01
    )


def test_sampler_and_trainer_apply_the_temperature_alike():
    logits = torch.tensor([[2.0, 0.0]])
    choice = vocabulary.sample(logits, RowSampling.of([Sampling(0.5)], logits.device), torch.tensor([0.1]))
    assert (choice.tokens.item(), round(choice.logprobs.item(), 4)) == (0, -0.0181)
    assert vocabulary.score(logits, choice.tokens, Sampling(0.5))[0] == choice.logprobs


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_cancelled_request_frees_its_place_and_disturbs_no_other(is_async, folder_of, monkeypatch):
    monkeypatch.setattr(devices.Device, "is_async", is_async)
    worker, batch = loaded_worker(folder_of("qwen3"), batch_size=4), requests([9, 30], 4)
    expected = as_bits(sample_all(worker, batch[4:]))
    # Each call then samples one token.
    monkeypatch.setattr("rlctl.engine.workers.inference_worker._SAMPLING_SLICE_SECONDS", 1e-4)
    dispatcher = Dispatcher(LocalGroup(worker))
    tasks = [asyncio.create_task(dispatcher.sample(request)) for request in batch]
    for _ in range(4):
        await asyncio.sleep(0)
    assert any([task.cancel() for task in tasks[:4]])  # noqa: C419 (all four must be cancelled)
    assert as_bits(await asyncio.gather(*tasks[4:])) == expected


def test_preempted_completions_are_recomputed_within_the_token_budget():
    scheduler = Scheduler(PageAllocator({PoolKind(): 100}), batch_size=8, prefill_tokens=250)
    scheduler.add(dict(enumerate(requests([10], 8, max_tokens=150))))
    for seq in scheduler._waiting.values():
        seq.launched = 100
    assert [[len(group) for group in scheduler.schedule_prefill()] for _ in range(5)] == [
        [2],
        [2],
        [2],
        [2],
        [],
    ]


def test_a_thinning_batch_takes_the_smallest_graph_that_is_no_slower_than_a_larger(monkeypatch):
    times = {16: 9.0, 32: 1.0, 48: 4.0, 64: 2.0, 96: 3.0}
    monkeypatch.setattr(devices.Device, "best_seconds", lambda self, step: step())
    graphs, kind = DecodeGraphs(devices.Device()), StepKind(width=1, truncates=False)
    graphs.capture(lambda rows, kind: times[rows], kind, batch_size=90)
    assert [graphs.smallest(size, kind)[0] for size in (90, 65, 64, 40, 32, 1)] == [96, 96, 64, 64, 32, 32]
