"""Several ranks over NCCL, through the daemon and Ray, on one GPU that they share."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from rlctl.config.schema.guard import BUILT_IN
from rlctl.run.checkpoints import CheckpointFolder
from tests.support import local
from tests.support.cli import until, without_timings
from tests.support.recipes import write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance
from tests.support.shared_gpu import ACCELERATOR, daemon_on_one_gpu

pytestmark = [pytest.mark.daemon, *([pytest.mark.gpu] if ACCELERATOR == "gpu" else [])]

ROUNDING = 1e-5
"""Only the order of the float32 sums differs, since every layout has the same micro-batches."""
TWO_RANKS, THREE_RANKS = "resources.devices_per_node=2", "resources.devices_per_node=3"
STEPS = 4


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with daemon_on_one_gpu(tmp_path_factory.mktemp("nccl")) as cli:
        yield cli


def recipe_in(folder, model, train=None, rollout=None, **tables):
    """Each of 15 completions is a micro-batch, so two ranks get different numbers of micro-batches."""
    return write_recipe(
        folder,
        model,
        resources={"accelerator": ACCELERATOR},
        train=GRADIENT_IN_CHECKPOINT | {"steps": STEPS, "micro_batch_tokens": 1} | (train or {}),
        rollout={"samples_per_prompt": 5, "true_on_policy": True} | (rollout or {}),
        checkpoint={"every_steps": 1, "keep": STEPS},
        recovery={"hang_minutes": 3},  # ranks that wait for each other in vain leave their stacks in the log
        guard=[{"name": name, "action": "off"} for name in BUILT_IN],
        **tables,
    )


def has_ended_an_attempt(cluster, run):
    shown = cluster.show(run)
    return shown["state"] in ("succeeded", "failed") or len(shown["attempts"]) > 1


def finish(cluster, run):
    """Wait for a run that must succeed with no attempt lost."""
    until(lambda: has_ended_an_attempt(cluster, run), seconds=600, pause=0.2)
    assert cluster.causes(run) == [""], cluster("logs", run).stdout
    cluster.reach(run, state="succeeded")
    return run


def tensors(cluster, run, step, kind="weight"):
    return local.read_checkpoint(Path(cluster.show(run)["dir"]), step, kind)


def column(cluster, run, metric):
    return [step[metric] for step in cluster.json("metrics", run) if metric in step]


def assert_first_step_is_one_ranks(cluster, run, alone):
    responses = [sample["response"] for sample in cluster.json("samples", run, "--step=1")]
    assert responses == [sample.response for sample in alone.samples(1)]
    error = distance(tensors(cluster, run, 1, "exp_avg"), alone.tensors(1, "exp_avg"))
    print(f"the gradient differs from one rank's by {error:.2g}")
    assert error < ROUNDING
    assert column(cluster, run, "loss")[0] == pytest.approx(alone.metrics[1]["loss"], abs=1e-5)
    assert column(cluster, run, "grad_norm")[0] == pytest.approx(alone.metrics[1]["grad_norm"], rel=ROUNDING)


def assert_same_run(cluster, run, other):
    for kind in ("weight", "exp_avg_sq"):
        assert distance(tensors(cluster, run, STEPS, kind), tensors(cluster, other, STEPS, kind)) == 0
    assert without_timings(cluster.json("metrics", run)) == without_timings(cluster.json("metrics", other))


@pytest.mark.parametrize(
    ("architecture", "settings", "layout"),
    [
        ("qwen3", ["algorithm.kl_coef=0.5", "train.gradient_checkpointing=true"], [THREE_RANKS]),
        ("qwen3", ["lora.rank=4", 'train.offload=["parameters", "optimizer", "activations"]'], [TWO_RANKS]),
        ("qwen3_5_moe", [], [TWO_RANKS]),
        ("qwen3", [], [TWO_RANKS, "rollout.pipeline_parallel=2"]),
        ("qwen3_5_moe", [], [TWO_RANKS, "rollout.expert_parallel=2"]),
        ("qwen3_moe", [], [TWO_RANKS, "rollout.devices_per_node=2", "rollout.expert_parallel=2"]),
    ],
    ids=["full", "offloaded-lora", "hybrid-moe", "split-layers", "split-experts", "split-pool"],
)
def test_fsdp_has_one_ranks_gradient_and_refreshes_its_samplers(
    architecture, settings, layout, cluster, model_of, tmp_path
):
    recipe = recipe_in(tmp_path, model_of(architecture))
    run = finish(cluster, cluster.queue(recipe, *settings, *layout))
    assert column(cluster, run, "logprob_gap/max") == [0] * STEPS
    assert distance(tensors(cluster, run, 1), tensors(cluster, run, STEPS)) > 1e-3
    assert_first_step_is_one_ranks(cluster, run, local.run(recipe, *settings, "train.steps=1"))


def test_a_sampler_pool_gives_the_bits_of_colocated_samplers(cluster, model, tmp_path):
    recipe = recipe_in(tmp_path, model, rollout={"bucket_mib": 1})
    run = finish(cluster, cluster.queue(recipe, TWO_RANKS, "rollout.devices_per_node=1"))
    assert column(cluster, run, "logprob_gap/max") == [0] * STEPS
    colocated = finish(cluster, cluster.queue(recipe, TWO_RANKS))
    assert distance(tensors(cluster, run, STEPS), tensors(cluster, colocated, STEPS)) == 0


def test_an_asynchronous_sampler_pool_runs_ahead_and_gets_new_weights(cluster, model, tmp_path):
    rollout = {"devices_per_node": 1, "max_staleness_steps": 1}
    run = finish(cluster, cluster.queue(recipe_in(tmp_path, model, rollout=rollout), TWO_RANKS))
    staleness = column(cluster, run, "staleness/max")
    assert (len(staleness), staleness[0], max(staleness)) == (STEPS, 0, 1)
    assert column(cluster, run, "logprob_gap/max") == [0] * STEPS


def test_a_teacher_pool_gives_two_ranks_one_ranks_gradient(cluster, model, model_of, tmp_path):
    algorithm = {"type": "distill", "divergence": "reverse_kl", "policy_gradient": False}
    teacher = [{"path": str(model_of("llama"))}]
    recipe = recipe_in(tmp_path, model, algorithm=algorithm, teacher=teacher, reward=None)
    run = finish(cluster, cluster.queue(recipe, TWO_RANKS, "teacher.0.devices_per_node=1"))
    assert_first_step_is_one_ranks(cluster, run, local.run(recipe, "train.steps=1"))


# The loss runs in the trainers, once a step. In the last step, rank 1 stays in it, while rank 0 goes on to
# the backward pass, whose first collective needs rank 1.
HELD_LOSS = """
import itertools, os, pathlib, time

import torch.distributed as dist

calls = itertools.count(1)

def loss(logprobs, advantages):
    folder = pathlib.Path({folder!r})
    if dist.is_initialized() and next(calls) == {steps} and not (folder / "killed").exists():
        (folder / f"rank-{{dist.get_rank()}}").write_text(str(os.getpid()))
        if dist.get_rank() == 1:
            time.sleep(600)
    return -logprobs * advantages
"""


def held_recipe(folder, model):
    (folder / "plugin.py").write_text(HELD_LOSS.format(folder=str(folder), steps=STEPS))
    plugin = {"path": "plugin.py", "loss": "loss"}
    return recipe_in(folder, model, train={"micro_batch_tokens": 4096}, plugin=plugin)


def kill_rank_1_inside_a_collective(cluster, run, folder):
    files = [folder / f"rank-{rank}" for rank in (0, 1)]
    until(lambda: all(map(Path.exists, files)) or has_ended_an_attempt(cluster, run), 600, pause=0.2)
    time.sleep(1)
    survivor, victim = (psutil.Process(int(file.read_text())) for file in files)
    (folder / "killed").touch()
    os.kill(victim.pid, signal.SIGKILL)
    until(lambda: not survivor.is_running(), seconds=60)  # only then is its GPU memory free


def assert_resumes_bit_for_bit(cluster, folder, recipe, *settings):
    run = cluster.queue(recipe, *settings)
    kill_rank_1_inside_a_collective(cluster, run, folder)
    unbroken = finish(cluster, cluster.queue(recipe, *settings))
    cluster.reach(run, state="succeeded")
    assert max(event["step"] for event in cluster.json("events", run) if event["kind"] == "rewind") > 2
    assert column(cluster, run, "logprob_gap/max") == [0] * STEPS
    assert_same_run(cluster, run, unbroken)


def test_a_rank_that_is_killed_inside_a_collective_changes_no_bit(cluster, model, tmp_path):
    assert_resumes_bit_for_bit(cluster, tmp_path, held_recipe(tmp_path, model), TWO_RANKS)


def test_context_and_expert_parallel_ranks_resume_bit_for_bit(cluster, model_of, tmp_path):
    layout = "resources.devices_per_node=4", "train.context_parallel=2", "train.expert_parallel=2"
    assert_resumes_bit_for_bit(cluster, tmp_path, held_recipe(tmp_path, model_of("qwen3_5_moe")), *layout)


def test_a_run_resumes_on_other_numbers_of_ranks(cluster, model, tmp_path):
    recipe = recipe_in(tmp_path, model, train={"eps": 1e-3})
    run = finish(cluster, cluster.queue(recipe, TWO_RANKS, "train.steps=1"))
    for steps, ranks in ((2, 3), (3, 1)):
        layout = f"--set=resources.devices_per_node={ranks}", f"--set=resources.cpus={ranks}"
        cluster("resume", run, *layout, f"--steps={steps}")
        cluster("wait", run)
    checkpoints = CheckpointFolder(Path(cluster.show(run)["dir"], "checkpoints"))
    assert [len([*checkpoints.path(step).glob("weights-*")]) for step in (1, 2, 3)] == [2, 3, 1]
    assert column(cluster, run, "logprob_gap/max") == [0, 0, 0]

    alone = local.run(recipe, "train.steps=3")
    for kind in ("weight", "exp_avg_sq"):  # the second moment has the gradients of all three steps
        error = distance(tensors(cluster, run, 3, kind), alone.tensors(3, kind))
        print(f"{kind} differs from one rank's by {error:.2g}")
        assert error < 1e-3
