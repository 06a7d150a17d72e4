"""Speculative decoding in the native sampler changes no bit, and drafts what its method says."""

import itertools
from dataclasses import replace

import msgspec
import pytest
import torch

from rlctl.engine import devices
from rlctl.engine.inference.native import sampler as sampler_module
from rlctl.engine.inference.native.decode_rows import CONTEXT, NO_TOKEN, DecodeRows
from rlctl.engine.inference.native.speculation.ngram import NgramTable
from rlctl.engine.inference.native.speculation.step_cost import StepCost
from rlctl.engine.jobs import layout as layout_job
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.eagle3 import greedy_drafts, make_eagle3
from tests.support.local import ACCELERATORS, loaded_worker, sample_all
from tests.support.models import load_plain, make_model
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names, refused
from tests.support.sampling import as_bits, requests

DEVICES = [("cpu", 1), ("cpu", 8), pytest.param("gpu", 8, marks=pytest.mark.gpu)]


@pytest.fixture
def worker_for(tmp_path):
    numbers = itertools.count()

    def build(model, accelerator="cpu", **rollout):
        (folder := tmp_path / f"run-{next(numbers)}").mkdir()
        tables = {
            "rollout": {"max_response_tokens": 150, **rollout},
            "resources": {"accelerator": accelerator},
        }
        return loaded_worker(local.stage(write_recipe(folder, model, **tables)))

    return build


def run_ahead(monkeypatch, decode_steps):
    """With several steps a launch, the CPU stands in for a device that runs ahead of the host."""
    monkeypatch.setattr(devices.Device, "is_async", decode_steps > 1)
    monkeypatch.setattr(devices.Device, "decode_steps", decode_steps)


def two_turns(worker, batch):
    """A completion that stops is followed by another turn, which starts from the cached pages."""
    first = sample_all(worker, [replace(request, may_continue=True) for request in batch])
    following = [
        replace(
            request,
            key=request.key._replace(turn=1),
            prompt=[*request.prompt, *turn.tokens, 5],
            max_tokens=20,
        )
        for request, turn in zip(batch, first, strict=True)
        if turn.finish == "stop"
    ]
    return first + sample_all(worker, following)


def draft_totals(completions):
    return [sum(counts) for counts in zip(*(completion.drafts for completion in completions), strict=True)]


@pytest.mark.parametrize(("accelerator", "decode_steps"), DEVICES)
@pytest.mark.parametrize("architecture", ["qwen3", "gpt_oss"])
def test_right_and_wrong_drafts_leave_every_bit_as_it_was(
    architecture, accelerator, decode_steps, worker_for, tmp_path, monkeypatch
):
    """The first pass teaches the drafter the completions, so the later passes accept long runs of drafts."""
    model = make_model(tmp_path / "model", architecture, stops=2)
    batch = requests([2, 61, 100], 3, max_tokens=70) + requests([64], 1, max_tokens=2)
    expected = two_turns(worker_for(model, accelerator, speculation="none"), batch)
    assert {completion.finish for completion in expected[:9]} == {"stop", "length"}
    assert draft_totals(expected) == [0, 0]

    run_ahead(monkeypatch, decode_steps)
    worker = worker_for(model, accelerator, speculation="ngram", draft_tokens=5)
    first, repeated = two_turns(worker, batch), two_turns(worker, batch)
    assert repeated[-1].prefilled == 2
    worker.inference.generator.release()
    monkeypatch.setattr(sampler_module, "size_pools", lambda pools, *_: dict.fromkeys(pools, 8))
    preempted = two_turns(worker, batch)
    assert as_bits(first) == as_bits(repeated) == as_bits(preempted) == as_bits(expected)
    tokens = sum(len(completion.tokens) for completion in expected)
    assert draft_totals(first)[1] < draft_totals(first)[0] / 4
    assert 0.6 * tokens < draft_totals(preempted)[1] < draft_totals(preempted)[0]


@pytest.mark.parametrize(("accelerator", "decode_steps"), DEVICES)
def test_by_default_drafts_start_once_they_would_be_accepted(
    accelerator, decode_steps, worker_for, tmp_path, monkeypatch
):
    run_ahead(monkeypatch, decode_steps)
    worker = worker_for(make_model(tmp_path / "model", stops=0), accelerator)
    batch = requests([20], 2, temperature=3.0, max_tokens=150)
    unpredictable, repeated = sample_all(worker, batch), sample_all(worker, batch)
    assert as_bits(repeated) == as_bits(unpredictable)
    assert draft_totals(unpredictable) == [0, 0]
    assert draft_totals(repeated)[1] > 50


def test_drafts_come_from_the_group_but_not_from_another_group(worker_for, tmp_path):
    worker = worker_for(make_model(tmp_path / "model", stops=0), speculation="ngram")
    (request,) = requests([20], temperature=0.0, max_tokens=21)

    def accepted(**key):
        (completion,) = sample_all(worker, [replace(request, key=request.key._replace(**key))])
        return completion.drafts.accepted

    alone = accepted()
    # The prefill and the first step give a token each, and then 19 tokens take 5 steps.
    assert accepted(prompt=99) == alone < accepted(sample=1) == 14


@pytest.fixture
def drafts_made(monkeypatch):
    """The drafts of the first row after each step, with the number of tokens that the step gave."""
    made, set_drafts = [], DecodeRows.set_drafts

    def noting(self, drafts):
        made.append((int(self.cursors[0]), drafts[0].tolist()))
        set_drafts(self, drafts)

    monkeypatch.setattr(DecodeRows, "set_drafts", noting)
    return made


def test_a_draft_continues_the_prompt_from_where_it_has_the_latest_token(worker_for, drafts_made, tmp_path):
    worker = worker_for(make_model(tmp_path / "model", stops=0), speculation="ngram")
    (request,) = requests([1], max_tokens=3)
    (completion,) = sample_all(worker, [replace(request, prompt=list(range(250, 1, -1)))])
    latest = completion.tokens[1]
    assert 5 <= latest <= 250
    assert drafts_made[0] == (1, [latest - 1, latest - 2, latest - 3])


def test_the_longest_known_n_gram_decides_the_draft():
    table, group = NgramTable(devices.Device(), vocabulary=100, tokens=10_000), torch.tensor(2**40)

    def hashes(*tokens):
        return table.hashes(torch.tensor([NO_TOKEN] * CONTEXT + list(tokens))[-CONTEXT:], group)

    table.insert(hashes(1, 2, 3, 4), torch.tensor(50))
    table.insert(hashes(9, 3, 4), torch.tensor(60))
    table.insert(hashes(4), torch.tensor(0))
    contexts = [(7, 1, 2, 3, 4), (7, 3, 4), (7, 4), (4, 7)]
    assert [table.predict(hashes(*context)).item() for context in contexts] == [50, 60, 0, NO_TOKEN]


@pytest.mark.parametrize(
    ("lengths", "hit_rate", "drafts"),
    [
        ([100] * 2, 0.05, 0),
        ([100] * 2, 0.3, 7),  # 16 tokens take no longer than 2
        ([100] * 100, 0.3, 0),  # 1.3 times the tokens would take 1.48 times as long
        ([5000] * 100, 0.3, 1),  # reading the keys takes most of the time
        ([5000] * 100, 0.95, 7),
        ([5000] * 200, 0.95, 3),
        ([5000] * 600, 0.95, 0),
    ],
)
def test_the_number_of_drafts_follows_what_they_cost_and_give(lengths, hit_rate, drafts):
    assert StepCost(fixed=100, per_token=1, per_key=0.001).best_drafts(lengths, hit_rate) == drafts


@pytest.mark.parametrize("layout", ["specforge", "speculators"])
def test_eagle3_drafts_as_its_plain_forward_pass_does(layout, worker_for, drafts_made, tmp_path):
    model = make_model(tmp_path / "model", stops=0)
    weights = make_eagle3(tmp_path / "draft", model, layout)
    worker = worker_for(model, speculation="eagle3", draft_model=str(tmp_path / "draft"))
    (request,) = requests([58], temperature=0.0, max_tokens=14)
    (completion,) = sample_all(worker, [request])
    length, plain = 1, load_plain(model)
    for kept, drafts in drafts_made[:8]:
        length += kept
        assert drafts == greedy_drafts(weights, plain, request.prompt + completion.tokens[:length], 3)
    assert length >= 9


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_a_run_has_the_same_samples_and_updates_with_any_speculation(accelerator, tmp_path):
    """The policy is nearly uniform, so even a random draft model is right at times."""
    model = make_model(tmp_path / "model", stops=1, initializer_range=0.02)
    make_eagle3(tmp_path / "draft", model)
    recipe = write_recipe(
        tmp_path,
        model,
        rollout={"true_on_policy": True, "max_response_tokens": 40, "samples_per_prompt": 3},
        train={"steps": 2},
        resources={"accelerator": accelerator},
    )
    plain = local.run(recipe, "rollout.speculation=none")
    assert "speculation/acceptance" not in plain.metrics[2]
    for method in (
        ["rollout.speculation=ngram"],
        ["rollout.speculation=eagle3", f"rollout.draft_model={tmp_path}/draft"],
    ):
        result = local.run(recipe, *method)
        assert result.samples(2) == plain.samples(2)
        assert result.metrics[2]["grad_norm"] == plain.metrics[2]["grad_norm"] > 0
        assert result.metrics[2]["logprob_gap/max"] == 0
        assert 0 <= result.metrics[2]["speculation/acceptance"] < 1
    assert result.metrics[2]["speculation/acceptance"] > 0


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": 4096}, ["hidden size", "4096"]),
        ({"vocab_size": 32000}, ["vocabulary", "32000"]),
        ({"hidden_act": "relu"}, ["activation", "relu"]),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, ["dynamic RoPE"]),
        ({"num_hidden_layers": 28}, ["28 layers"]),
        ({"hidden_size": "wide"}, ["config.json"]),
    ],
)
def test_a_draft_model_for_another_policy_is_refused(changes, words, model, tmp_path):
    make_eagle3(tmp_path / "draft", model, **changes)
    with refused("rollout.draft_model", *words):
        local.stage(
            write_recipe(tmp_path, model, rollout={"speculation": "eagle3", "draft_model": "./draft"})
        )


def test_another_layout_keeps_a_draft_model_that_is_gone_from_where_the_recipe_names_it(model, tmp_path):
    make_eagle3(tmp_path / "draft", model)
    parent = local.stage(
        write_recipe(tmp_path, model, rollout={"speculation": "eagle3", "draft_model": "./draft"})
    )
    restored = str((tmp_path / "draft").rename(tmp_path / "from-the-mirror"))
    plan = msgspec.structs.replace(Plan.read(parent.plan), draft_model=restored)
    parent.plan.write_bytes(msgspec.json.encode(plan))
    layout_job.run(str(parent.root), plan.recipe_table, msgspec.to_builtins(plan.demand), "me", here=False)
    assert Plan.read(RunFolder(parent.layout_trial).plan).draft_model == restored


def test_a_draft_model_whose_weights_are_cut_short_is_refused(model, worker_for, tmp_path):
    make_eagle3(tmp_path / "draft", model)
    path = tmp_path / "draft/pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:1000])
    with refused("rollout.draft_model", "weights"):
        sample_all(worker_for(model, speculation="eagle3", draft_model=str(path.parent)), requests([5]))


def test_a_model_with_a_recurrent_state_takes_no_drafts_and_the_check_says_so(model_of, tmp_path):
    folder = local.stage(write_recipe(tmp_path, model_of("qwen3_5"), rollout={"speculation": "ngram"}))
    assert_names("\n".join(Plan.read(folder.plan).notes), "rollout.speculation", "recurrent state")
    worker, batch = loaded_worker(folder), requests([20], 2, max_tokens=8)
    assert draft_totals(sample_all(worker, batch) + sample_all(worker, batch)) == [0, 0]


@pytest.mark.parametrize(("accelerator", "decode_steps"), DEVICES[1:])
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5"])
def test_a_completion_in_chunks_has_the_same_bits_and_is_prefilled_once(
    architecture, accelerator, decode_steps, worker_for, tmp_path, monkeypatch
):
    """The completions are parallel calls of one episode, and their chunks end in the middle of launches."""
    run_ahead(monkeypatch, decode_steps)
    model = make_model(tmp_path / "model", architecture, stops=0)
    worker = worker_for(model, accelerator, speculation="ngram" if architecture == "gpt_oss" else "none")
    batch = requests([2, 61], 1, max_tokens=24)
    batch = [replace(request, key=batch[0].key._replace(turn=turn)) for turn, request in enumerate(batch)]
    whole = sample_all(worker, batch)
    done = [0, 0]
    for sizes in ((1, 9), (12, 2), (11, 13)):
        chunk_requests = [
            replace(
                request,
                prompt=request.prompt + full.tokens[:start],
                max_tokens=size,
                position=start,
                may_continue=True,
            )
            for request, full, start, size in zip(batch, whole, done, sizes, strict=True)
        ]
        for index, chunk in enumerate(sample_all(worker, chunk_requests)):
            part = slice(done[index], done[index] + sizes[index])
            assert chunk.tokens == whole[index].tokens[part]
            assert chunk.logprobs.tobytes() == whole[index].logprobs[part].tobytes()
            assert chunk.prefilled == (1 if done[index] else len(batch[index].prompt))
            done[index] = part.stop
