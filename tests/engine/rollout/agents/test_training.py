"""Runs that train an agent: on each client library, with each algorithm, and on each kind of sampler."""

import json
from statistics import fmean, stdev
from unittest import mock

import numpy as np
import pytest
import torch

from rlctl.engine.workers import roles
from tests.engine.inference.servers.test_turns import FakeServerWorker
from tests.support import local, servers
from tests.support.agent_calls import ASK
from tests.support.agents import LIBRARIES, agent_recipe, make_adder
from tests.support.cli import without_timings
from tests.support.models import load_plain
from tests.support.reference import distance

BRANCHING = f"""{ASK}
def run(row):
    if row["answer"] == "crash" and os.environ["RLCTL_SEED"] != "0":
        raise KeyError("lost")
    first = ask(row["question"])
    more = [ask("Again") for _ in range(len(first) % 3)]
    return score(ask("Last") + first + "".join(more))
"""
"""Its episodes have two to four sequences."""
SMALL = {"max_prompt_tokens": 100}


def sequences_of(sample):
    """Each sequence's tokens, and which of them the model sampled."""
    sequences = []
    for segment in sample.segments:
        if segment.role == "prompt":
            sequences.append(([], []))
        sequences[-1][0].extend(segment.tokens)
        sequences[-1][1].extend([segment.role == "model"] * len(segment.tokens))
    return sequences


def plain_logprobs(plain, sample):
    logprobs = []
    for tokens, sampled in sequences_of(sample):
        logits = plain(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        logprobs.append(logits[range(len(logits)), tokens[1:]][torch.tensor(sampled[1:])])
    return torch.cat(logprobs)


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    return make_adder(tmp_path_factory.mktemp("adder"))


@pytest.mark.parametrize("library", ["openai-agents", "langchain-openai", "smolagents"])
def test_an_agent_on_a_real_library_trains_exactly_on_policy(library, adder, tmp_path):
    """tests/daemon/test_episodes.py has the agent on the `openai` client."""
    result = local.run(agent_recipe(tmp_path, adder, LIBRARIES[library]))
    steps = [result.metrics[step] for step in (1, 2)]
    assert [(step["logprob_gap/max"], step["reward/errors"]) for step in steps] == [(0, 0), (0, 0)]
    assert sum(step["tools/calls"] for step in steps) > 0
    rewrites_history = library == "smolagents"
    assert [step["episode/sequences"] for step in steps] == [2 if rewrites_history else 1] * 2
    assert max(step["episode/turns"] for step in steps) > 1


def test_grpo_counts_an_episode_once_and_trains_each_completion_in_its_own_context(model, tmp_path):
    tables = {"rollout": {"samples_per_prompt": 4}, "algorithm": {"aggregation": "sequence_mean"}}
    rewards = [{"type": "agent"}, {"type": "python", "path": "reward.py", "weight": 0}]
    code = "def compute_score(solution_str, **_): return len(solution_str)"
    tables |= {"data": SMALL, "train": {"steps": 1}, "reward": rewards, "reward_code": code}
    result = local.run(agent_recipe(tmp_path, model, BRANCHING, **tables))
    samples, plain = result.samples(1), load_plain(model)
    assert len({len(sample.calls) for sample in samples}) > 1
    assert all("[user]Last" in sample.calls[-1].prompt for sample in samples)
    assert [sample.rewards["python"] for sample in samples] == [
        len(sample.calls[-1].completion) for sample in samples
    ]

    rewards = [sample.reward for sample in samples]
    advantages = [(reward - fmean(rewards)) / (stdev(rewards) + 1e-6) for reward in rewards]
    assert [sample.advantage for sample in samples] == pytest.approx(advantages)
    logprobs = [plain_logprobs(plain, sample) for sample in samples]
    for sample, expected in zip(samples, logprobs, strict=True):
        assert np.frombuffer(sample.arrays["sampler_logprob"], "<f4") == pytest.approx(
            expected.tolist(), abs=1e-4
        )
    sum(
        -advantage * values.mean() / 4 for advantage, values in zip(advantages, logprobs, strict=True)
    ).backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in plain.parameters()]).norm().item()
    assert result.metrics[1]["grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_ppo_gives_each_sequence_the_episodes_reward_at_its_end(model, tmp_path):
    algorithm = {"type": "ppo", "gamma": 0.5, "gae_lambda": 1.0}
    result = local.run(agent_recipe(tmp_path, model, BRANCHING, algorithm=algorithm, data=SMALL))
    for sample in result.samples(2):
        lengths = [sum(sampled) for _, sampled in sequences_of(sample)]
        returns = [sample.reward * 0.5**distance for length in lengths for distance in range(length)[::-1]]
        assert np.frombuffer(sample.arrays["return"], "<f4") == pytest.approx(returns, abs=1e-5)
    assert result.metrics[2]["logprob_gap/max"] == 0


def test_distillation_and_its_evaluation_go_on_past_an_agent_that_crashes(model, model_of, tmp_path):
    rows = [{"question": str(n), "answer": "crash" if n == 11 else ""} for n in range(12)]
    tables = {"algorithm": {"type": "distill"}, "teacher": [{"path": str(model_of("llama"))}], "reward": None}
    tables |= {"rollout": {"prompts_per_step": 12, "samples_per_prompt": 1}, "train": {"steps": 1}}
    tables |= {"data": SMALL | {"eval": "rows.jsonl"}, "rows": rows}
    result = local.run(agent_recipe(tmp_path, model, BRANCHING, **tables))
    (crashed,) = [sample for sample in result.samples(1) if sample.error]
    assert "KeyError: 'lost'" in crashed.error and (crashed.finish, crashed.segments) == ("error", [])
    tokens = sum(call.completion_tokens for sample in result.samples(1) for call in sample.calls)
    assert (result.metrics[1]["trained_tokens"], result.metrics[1]["logprob_gap/max"]) == (tokens, 0)
    assert result.metrics[1]["eval/divergence"] < result.metrics[0]["eval/divergence"]


def test_rft_trains_on_every_sequence_of_a_selected_episode_and_resumes_from_its_cache(model, tmp_path):
    algorithm = {"type": "rft", "rounds": 1, "prompts_per_round": 2, "keep_per_prompt": 1}
    algorithm |= {"outcome_threshold": -1, "keep_truncated": True}
    train = {"steps": None, "batch_size": 2}
    folder = local.stage(
        agent_recipe(tmp_path, model, BRANCHING, algorithm=algorithm, train=train, data=SMALL)
    )
    first = local.crash(folder, after=3)  # a pause is also looked for before each of the two batches
    selected = [sample for sample in first.samples(1) if sample.selection == "selected"]
    calls = [call for sample in selected for call in sample.calls]
    assert len(selected) == 2
    assert first.metrics[1]["trained_tokens"] == sum(call.completion_tokens for call in calls)
    plain = load_plain(model)
    loss = -torch.cat([plain_logprobs(plain, sample) for sample in selected]).mean().item()
    assert first.metrics[1]["loss"] == pytest.approx(loss, abs=1e-5)
    rows = map(json.loads, (folder.rounds / "round-1.jsonl").read_text().splitlines())
    assert sorted(row["messages"][-1]["content"] for row in rows) == sorted(call.completion for call in calls)

    for checkpoint in folder.checkpoints.glob("*"):
        checkpoint.rename(tmp_path / checkpoint.name)
    second = local.attempt(folder)
    assert second.metrics[1]["selection/cached"] == 6
    assert second.samples(1) == first.samples(1)


def test_an_evaluation_on_the_transformers_fallback_resumes_with_its_stored_episodes(model_of, tmp_path):
    tables = {
        "algorithm": {"type": "eval"},
        "data": SMALL | {"train": None, "eval": "rows.jsonl"},
        "train": None,
    }
    tables["rollout"] = dict.fromkeys(("prompts_per_step", "samples_per_prompt"))
    tables["rollout"]["max_batch_size"] = 3
    tables["eval"] = {"max_response_tokens": 3}
    folder = local.stage(agent_recipe(tmp_path, model_of("gpt2"), BRANCHING, **tables))
    unbroken = local.attempt(local.copy_of(folder))
    assert local.attempt(folder, pause_after=1).state == "paused"
    assert local.attempt(folder).samples(0, eval=True) == unbroken.samples(0, eval=True)
    rewards = [sample.reward for sample in unbroken.samples(0, eval=True)]
    assert unbroken.metrics[0]["eval/reward"] == fmean(rewards) and len(rewards) == 6
    segments = [segment for sample in unbroken.samples(0, eval=True) for segment in sample.segments]
    assert max(len(segment.tokens) for segment in segments if segment.role == "model") == 3


def test_a_run_whose_agents_all_crash_fails_with_the_agents_error(model, tmp_path):
    rows = [{"question": "1", "answer": "crash"}]
    result = local.run(agent_recipe(tmp_path, model, BRANCHING, rows=rows, data=SMALL), may_fail=True)
    assert result.state == "failed" and result.end.reason.startswith("agent, at step 1")
    assert "KeyError: 'lost'" in result.end.reason


def test_an_agent_trains_beside_a_server_as_on_the_trainers_own_sampler(model, tmp_path):
    """A native sampler plays the server's part."""
    recipe = agent_recipe(tmp_path, model, BRANCHING, data=SMALL)
    python = servers.replaying(servers.RECORDED / "vllm-qwen3.json.gz", tmp_path)
    with mock.patch.object(roles, "ServerWorker", FakeServerWorker):
        served = local.run(recipe, "rollout.engine=vllm", f"rollout.python={python}")
    native = local.run(recipe)
    assert [sample.calls for sample in served.samples(2)] == [sample.calls for sample in native.samples(2)]
    assert served.metrics[2]["logprob_gap/max"] < 1e-4


def test_a_command_that_is_killed_is_played_again_and_changes_nothing(model, tmp_path):
    source = f"""{BRANCHING}
import signal, sys
reward = run(json.load(sys.stdin))
if os.path.exists(sys.argv[1]):
    os.unlink(sys.argv[1])
    os.kill(os.getpid(), signal.SIGKILL)
print(reward)
"""
    agent = {"path": None, "command": ["python", "agent.py", str(tmp_path / "kill")], "max_processes": 1}
    folder = local.stage(agent_recipe(tmp_path, model, source, agent=agent, data=SMALL, train={"steps": 1}))
    unbroken = local.attempt(local.copy_of(folder))
    (tmp_path / "kill").touch()
    killed = local.attempt(folder)
    assert not (tmp_path / "kill").exists()
    assert distance(killed.tensors(1), unbroken.tensors(1)) == 0
    assert without_timings(killed.metrics.values()) == without_timings(unbroken.metrics.values())
