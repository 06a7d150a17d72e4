"""Split samplers and teachers over NCCL, through the daemon and Ray, on one GPU that their ranks share."""

import json
import os
import signal
import urllib.request

import pytest

from tests.daemon.test_nccl import (
    STEPS,
    TWO_RANKS,
    assert_first_step_is_one_ranks,
    assert_resumes_bit_for_bit,
    cluster,  # noqa: F401
    column,
    finish,
    held_recipe,
    pytestmark,  # noqa: F401
    recipe_in,
    tensors,
)
from tests.support import local
from tests.support.cli import GATED_REWARD, Gate, pid_of
from tests.support.reference import distance
from tests.support.shared_gpu import ACCELERATOR

KEYS = ["pipeline_parallel", "expert_parallel"]


@pytest.mark.parametrize("key", KEYS)
def test_a_colocated_replica_resumes_bit_for_bit(key, cluster, model_of, tmp_path):  # noqa: F811
    recipe = held_recipe(tmp_path, model_of("qwen3_5_moe"))
    assert_resumes_bit_for_bit(cluster, tmp_path, recipe, TWO_RANKS, f"rollout.{key}=2")


@pytest.mark.parametrize("key", KEYS)
def test_a_pool_that_loses_a_rank_of_a_replica_ends_like_one_rank(key, cluster, model_of, tmp_path):  # noqa: F811
    gate = Gate(tmp_path / "gate")
    tables = {"reward": gate.reward, "rollout": {"samples_per_prompt": 4}}  # the gate counts 12 a step
    recipe = recipe_in(tmp_path, model_of("qwen3_moe"), reward_code=GATED_REWARD, **tables)
    gate.allow(1)
    run = cluster.queue(
        recipe, "rollout.devices_per_node=2", f"rollout.{key}=2", "recovery.backoff_seconds=0"
    )
    gate.wait_until_held_at(2)
    os.kill(pid_of(cluster.show(run), "sampler"), signal.SIGKILL)
    gate.allow(STEPS)
    cluster.reach(run, state="succeeded")
    assert cluster.causes(run) == ["lost_worker", ""]
    assert column(cluster, run, "logprob_gap/max") == [0] * STEPS
    assert distance(tensors(cluster, run, STEPS), local.run(recipe).tensors(STEPS)) == 0


@pytest.mark.parametrize("key", KEYS)
def test_a_split_teacher_gives_two_ranks_one_ranks_gradient(key, cluster, model, model_of, tmp_path):  # noqa: F811
    algorithm = {"type": "distill", "divergence": "reverse_kl", "policy_gradient": False}
    teacher = [{"path": str(model_of("qwen3_moe"))}]
    recipe = recipe_in(tmp_path, model, algorithm=algorithm, teacher=teacher, reward=None)
    split = "teacher.0.devices_per_node=2", f"teacher.0.{key}=2"
    run = finish(cluster, cluster.queue(recipe, TWO_RANKS, *split))
    assert_first_step_is_one_ranks(cluster, run, local.run(recipe, "train.steps=1"))


def test_a_replica_with_both_splits_runs_ahead_of_the_trainer(cluster, model_of, tmp_path):  # noqa: F811
    rollout = {"devices_per_node": 4, "max_staleness_steps": 1} | dict.fromkeys(KEYS, 2)
    run = finish(cluster, cluster.queue(recipe_in(tmp_path, model_of("qwen3_moe"), rollout=rollout)))
    assert max(column(cluster, run, "staleness/max")) == 1
    assert column(cluster, run, "logprob_gap/max") == [0] * STEPS


def served_answers(cluster, *arguments):  # noqa: F811
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with cluster.start("serve", *arguments, "--json") as process:
        try:
            endpoint = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))
            headers = {"Authorization": f"Bearer {endpoint['api_key']}", "Content-Type": "application/json"}
            request = urllib.request.Request(f"{endpoint['base_url']}/chat/completions", headers=headers)
            body = {"model": "any", "messages": [{"role": "user", "content": "3 and"}], "max_tokens": 16}
            replies = (direct.open(request, json.dumps(body | {"seed": seed}).encode()) for seed in range(4))
            return [json.load(reply)["choices"][0]["message"]["content"] for reply in replies]
        finally:
            process.kill()


def test_a_replica_with_both_splits_serves_the_answers_of_one_rank(cluster, model_of):  # noqa: F811
    split = [f"--set=rollout.{key}=2" for key in KEYS] + ["--set=resources.devices_per_node=4"]
    arguments = model_of("qwen3_moe"), f"--set=resources.accelerator={ACCELERATOR}", "--set=resources.cpus=4"
    answers = served_answers(cluster, *arguments, *split)
    assert answers == served_answers(cluster, *arguments) and len(set(answers)) == 4
