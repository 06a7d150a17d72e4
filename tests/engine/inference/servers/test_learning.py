"""The quickstart and an agent on the real vLLM and SGLang. `make test-servers` runs these."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.daemon.test_ranks import assert_on_loopback_only
from tests.support import servers
from tests.support.agents import LIBRARIES, agent_recipe, make_adder
from tests.support.cli import is_gone, pid_of

STEPS = 8
MODEL = Path(sys.prefix) / "quickstart-model"
"""`make test-servers` downloads the model to this folder, since the tests have an empty hub cache."""


@pytest.mark.parametrize(
    ("engine", "speculation", "victim"),
    [
        servers.on_real("vllm", "none", "server"),
        servers.on_real("sglang", "none", "server"),
        servers.on_real("vllm", "ngram", "its last child"),
    ],
)
def test_the_model_learns_on_policy_and_the_trainer_outlives_the_server(
    engine, speculation, victim, own_rlctl
):
    rlctl, keys = own_rlctl, [f"rollout.engine={engine}", f"rollout.python={servers.real(engine)}"]
    keys += ["rollout.temperature=0.7", f"train.steps={STEPS}", "eval.max_prompts=32", "checkpoint.save=off"]
    keys += [f"model.path={MODEL}"]
    if speculation == "ngram":
        keys += ["rollout.speculation=ngram", "rollout.engine_args.speculative_config.prompt_lookup_min=1"]
    # An entropy term forwards every completion, so a step has a gap even when all its rewards are equal.
    run = rlctl.submit("quickstart", *keys, "algorithm.entropy_coef=1e-9", "resources.accelerator=cpu")

    def once(holds):  # asking often would take a core from the server
        return rlctl.once(run, holds, 1800, pause=3)

    before = once(lambda shown: shown["step"] >= 2)
    assert_on_loopback_only(rlctl)
    server = psutil.Process(pid_of(before, engine))
    family = [server, *server.children(recursive=True)]
    os.kill(
        (server if victim == "server" else max(family, key=psutil.Process.create_time)).pid, signal.SIGKILL
    )
    after = once(lambda shown: pid_of(shown, engine) != server.pid)
    assert all(map(is_gone, family))
    assert pid_of(after, "trainer") == pid_of(before, "trainer")

    ended = once(lambda shown: shown["state"] != "running")
    assert (ended["state"], len(ended["attempts"])) == ("succeeded", 1)
    start, *steps = rlctl.json("metrics", run)
    gaps = [step["logprob_gap/max"] for step in steps]
    accepted = [step.get("speculation/acceptance") for step in steps]
    print(json.dumps([engine, speculation, start["eval/reward"], steps[-1]["eval/reward"], gaps, accepted]))
    assert start["eval/reward"] < 0.4 and steps[-1]["eval/reward"] > 0.8
    assert len(gaps) == STEPS and max(gaps) < 1e-3
    assert 0 < accepted[-1] <= 1 if speculation == "ngram" else accepted == [None] * STEPS
    assert [line for line in rlctl.notes.read_text().splitlines() if line.startswith("BLOCKED")] == []


@pytest.mark.parametrize("engine", [servers.on_real(engine) for engine in servers.ENGINES])
def test_an_agent_with_parallel_calls_and_a_stop_string_trains_on_policy(engine, own_rlctl, tmp_path):
    rollout = {"engine": engine, "python": servers.real(engine)}
    model = make_adder(tmp_path / "model")
    run = own_rlctl.submit(agent_recipe(tmp_path / "agent", model, LIBRARIES["openai"], rollout=rollout))
    own_rlctl("wait", run)
    steps = own_rlctl.json("metrics", run)
    assert [(step["episode/turns"], step["reward/errors"]) for step in steps] == [(3, 0), (3, 0)]
    assert max(step["logprob_gap/max"] for step in steps) < 1e-3
