"""What vLLM and SGLang answer, against transformers on the same weights.

Each test runs on the real server, and on what that was recorded to say. RECORD_SERVERS=1 records anew.
"""

import asyncio
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Key, Request, Trajectory
from rlctl.engine.inference.servers.server import Server
from rlctl.engine.losses.divergences import TopKl
from rlctl.engine.rollout.weight_sync import WeightSync
from rlctl.engine.workers.roles import open_worker
from rlctl.run.events import Segment
from rlctl.run.plan import Plan
from tests.support import local, reference, servers
from tests.support.models import load_plain, make_tokenizer
from tests.support.recipes import write_recipe
from tests.support.sampling import spanning_strings, until_stop

# Longer than a block of vLLM's prefix cache, and so repetitive that n-gram drafting finds tokens.
PROMPT = [0, *[10, 20, 30, 40, 50] * 30]
ROWS = [{"question": "x" * 160, "answer": "1"}]
LIMIT = 12


@pytest.fixture(
    params=[
        *(f"{engine}-recorded" for engine in servers.ENGINES),
        *(pytest.param(f"{engine}-real", marks=getattr(pytest.mark, engine)) for engine in servers.ENGINES),
    ]
)
def server(request, tmp_path):
    engine, kind = request.param.split("-")

    def of(name):
        recording = servers.RECORDED / f"{engine}-{name}.json.gz"
        python = servers.real(engine) if kind == "real" else servers.replaying(recording, tmp_path)
        record_to = recording if kind == "real" and os.environ.get("RECORD_SERVERS") else None
        return {"engine": engine, "python": str(python)}, record_to

    return SimpleNamespace(engine=engine, of=of)


def sync_weights(folder, replica, plain, label, transfer):
    """As a run does, from a trainer that has these weights."""
    plan = Plan.read(folder.plan)
    recipe = plan.recipe
    recipe.rollout.weight_transfer = transfer
    plain.save_pretrained(source := folder.root / label)
    trainer = open_worker(plan, "policy", 0, None, {})
    trainer.sender.policy_weights = lambda stored: iter(servers.stored_tensors(source))

    class InThread(local.LocalGroup):  # a replica has an event loop of its own
        async def send(self, rank, call):
            return await asyncio.to_thread(local.run_call, self.worker, call)

    scratch = folder.root / "scratch"
    weight_sync = WeightSync(InThread(trainer), InThread(replica), recipe, Path(plan.model.folder), scratch)
    asyncio.run(weight_sync.send([0], label))


def assert_samples_as(plain, replica, stop_tokens):
    replica.wake()
    requests = [Request(Key(1, "train", 1, sample=n), PROMPT, LIMIT, Sampling(0.7)) for n in range(5)]
    completions = local.sample_all(replica, requests)
    (greedy,) = local.sample_all(replica, [Request(Key(1, "evaluate", 1), PROMPT, LIMIT, Sampling(0.0))])
    assert len({tuple(completion.tokens) for completion in completions}) == 5
    for completion in (*completions, greedy):
        expected = reference.distributions(
            plain, [(PROMPT, completion.tokens)], 1.0 if completion is greedy else 0.7
        )
        assert completion.logprobs == pytest.approx(
            expected[range(len(expected)), completion.tokens].tolist(), abs=1e-4
        )
        assert not set(completion.tokens[:-1]) & set(stop_tokens)
        assert completion.finish == ("stop" if completion.tokens[-1] in stop_tokens else "length")
        assert completion.finish == "stop" or len(completion.tokens) == LIMIT
    assert greedy.tokens == expected.argmax(1).tolist()
    return completions


@pytest.mark.parametrize("architecture", ["qwen3", "llama"], ids=["tied", "untied"])
def test_completions_follow_new_weights_through_sleep_and_the_prefix_cache(server, architecture, tmp_path):
    keys, record_to = server.of(architecture)
    if speculates := (server.engine, architecture) == ("vllm", "llama"):
        keys |= {"speculation": "ngram", "engine_args": {"speculative_config": {"prompt_lookup_min": 1}}}
    model = servers.stable_model(tmp_path / "model", architecture, intermediate_size=2048)
    # A server would take these up, and sample from another distribution than the trainer's.
    config = (model / "generation_config.json").read_text()
    (model / "generation_config.json").write_text(
        config.replace("{", '{"do_sample": true, "top_k": 2, "repetition_penalty": 1.5,', 1)
    )
    folder = local.stage(write_recipe(tmp_path, model, rows=ROWS, rollout=keys | {"bucket_mib": 1}))
    plain, stops = load_plain(model), Plan.read(folder.plan).model.stop_tokens
    with servers.replica_of(folder, record_to=record_to) as replica:
        completions = assert_samples_as(plain, replica, stops)
        again = assert_samples_as(plain, replica, stops)
        assert [one.tokens[0] for one in again] == [one.tokens[0] for one in completions]  # by their seeds
        assert sum(one.prefilled for one in again) < len(PROMPT)
        for seed, transfer, sleeps in ((1, "memory", False), (2, "memory", True), (3, "storage", True)):
            if sleeps:
                replica.sleep()
            sync_weights(folder, replica, servers.with_weights(plain, seed), f"label-{seed}", transfer)
            completions += assert_samples_as(plain, replica, stops)
        assert {completion.finish for completion in completions} == {"stop", "length"}
        if speculates:
            drafted, accepted = replica.take_draft_counts()
            assert 0 <= accepted < drafted
            assert replica.take_draft_counts() == (0, 0)


def test_interrupted_completions_go_on_with_new_weights(server, tmp_path, monkeypatch):
    keys, record_to = server.of("interrupted")
    model = servers.stable_model(tmp_path / "model", "qwen3", stops=0)
    rollout = keys | {"max_response_tokens": 300, "max_batch_size": 2}
    folder = local.stage(write_recipe(tmp_path, model, rows=ROWS, rollout=rollout))
    plain, send, may_answer = load_plain(model), Server._send, asyncio.Event()

    async def hold_until_abort(self, route, body=None, key=""):
        """A recording would answer at once."""
        answer = await send(self, route, body, key)
        if "abort" in route:
            may_answer.set()
        if route in ("/generate", "/v1/completions"):
            await may_answer.wait()
        return answer

    def assert_sampled_from_plain(prompt, completion):
        pair = [(prompt, completion.tokens)]
        expected = reference.chosen(reference.distributions(plain, pair), pair)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    monkeypatch.setattr(Server, "_send", hold_until_abort)
    batch = [Request(Key(1, "train", 1, sample=n), PROMPT, 300, Sampling()) for n in range(10)]
    with servers.replica_of(folder, record_to=record_to) as replica:
        replica.wake()
        may_answer.set()
        local.sample_all(replica, [replace(batch[0], max_tokens=2)])  # a server's first request is slow
        may_answer.clear()
        # Two requests run, six wait in the server, and two wait in the worker.
        assert [replica.sample(dict(enumerate(batch)), []), *(replica.sample({}, []) for _ in range(4))] == [
            {}
        ] * 5
        parts = replica.sample({}, [], interrupt=True)
        assert list(parts) == list(range(10)) and not parts[9].tokens
        begun = {id: part for id, part in parts.items() if part.tokens and part.finish == "interrupted"}
        assert begun
        for part in begun.values():
            assert_sampled_from_plain(PROMPT, part)

        sync_weights(folder, replica, servers.with_weights(plain, 1), "label-1", "memory")
        replica.wake()
        for id, part in begun.items():
            request = replace(batch[id], resumed=part.tokens, max_tokens=len(part.tokens) + 6)
            (rest,) = local.sample_all(replica, [request])
            assert (len(rest.tokens), rest.finish) == (6, "length")
            assert_sampled_from_plain(PROMPT + part.tokens, rest)
        stop = make_tokenizer().decode([part.tokens[-1], rest.tokens[0]])
        (stopped,) = local.sample_all(replica, [replace(request, stop=(stop,))])
        assert (stopped.tokens, stopped.finish) == (rest.tokens[:1], "stop")


def test_a_teacher_scores_the_models_own_tokens_and_gives_its_top_k(server, model, tmp_path):
    keys, record_to = server.of("teacher")
    folder = servers.stable_model(tmp_path / "teacher", "llama")
    tables = {"teacher": [keys | {"path": str(folder), "devices_per_node": 1}]}
    recipe = write_recipe(
        tmp_path, model, algorithm={"type": "distill", "divergence": "top_k_kl", "top_k": 4}, **tables
    )
    turns = [Segment("model", [5, 6, 7]), Segment("tool", [8, 9]), Segment("model", [11])]
    episodes = [
        Trajectory(Key(1, "train", 1), [Segment("prompt", PROMPT[:n]), *turns], "stop") for n in (1, 9)
    ]
    pairs = [(one.prompt, one.response) for one in episodes]
    expected = reference.distributions(load_plain(folder), pairs)[[0, 1, 2, 5, 6, 7, 8, 11]].detach()
    sampled = expected[range(8), [5, 6, 7, 11] * 2]

    with servers.replica_of(local.stage(recipe), "teacher.0", record_to) as replica:
        scores = replica.score(episodes, "teacher.0", Sampling())
        logits = replica.lm_head("teacher.0").logits(
            replica.hidden_states(episodes, "teacher.0"), expected.shape[1]
        )
    assert [value for one in scores for value in one] == pytest.approx(sampled.tolist(), abs=1e-4)
    found, own = logits.log_softmax(1), expected.flip(1)
    assert found[range(8), [5, 6, 7, 11] * 2].tolist() == pytest.approx(sampled.tolist(), abs=1e-4)
    torch.testing.assert_close(TopKl(4, -10)(own, found), TopKl(4, -10)(own, expected), atol=1e-4, rtol=0)


def test_truncation_and_stop_strings_reach_the_server(server, tmp_path):
    """The log-probabilities are those that the trainer scores under: truncated, unless SGLang gave them."""
    keys, record_to = server.of("controls")
    model = servers.stable_model(tmp_path / "model", "qwen3", stops=0)
    folder = local.stage(write_recipe(tmp_path, model, rows=ROWS, rollout=keys | {"max_response_tokens": 48}))
    plain, rollout = load_plain(model), Plan.read(folder.plan).recipe.rollout
    with servers.replica_of(folder, record_to=record_to) as replica:
        replica.wake()
        for settings in ({"top_k": 3}, {"top_p": 0.2}, {"min_p": 0.5}):
            truncating = rollout.model_copy(update={"temperature": 0.7, **settings})
            request = Request(Key(1, "train", 1), PROMPT, LIMIT, truncating.sampling)
            (completion,) = local.sample_all(replica, [request])
            pair = [(PROMPT, completion.tokens)]
            logits = reference.distributions(plain, pair)
            assert reference.chosen(reference.truncated(logits, *truncating.sampling), pair).isfinite().all()
            expected = reference.chosen(reference.truncated(logits, *truncating.scored_sampling), pair)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

        batch = [Request(Key(1, "train", n), PROMPT, 48, Sampling(), stop=("absent",)) for n in range(4)]
        request, whole = max(
            zip(batch, local.sample_all(replica, batch), strict=True), key=lambda pair: len(pair[1].tokens)
        )
        assert (len(whole.tokens), whole.finish) == (48, "length")
        stops = spanning_strings([whole], start=31)  # the first chunk has 32 tokens
        (stopped,) = local.sample_all(replica, [replace(request, stop=stops)])
        assert (stopped.tokens, stopped.finish) == (until_stop(whole, stops)[0], "stop")
        assert 32 < len(stopped.tokens) < 48
