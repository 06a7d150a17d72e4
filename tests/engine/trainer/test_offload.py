"""Keeping weights, optimizer state and activations on the host, and master weights in bfloat16."""

import functools
import gc
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

from rlctl.config.algorithms.grpo import GrpoSettings
from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.losses.policy import PolicyLoss
from rlctl.engine.trainer import adamw, offload
from rlctl.run.events import Segment
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.local import ACCELERATORS
from tests.support.models import load_plain, make_model
from tests.support.recipes import write_recipe
from tests.support.reference import distance
from tests.support.refusals import assert_names, refused

ALL = 'train.offload=["parameters", "optimizer", "activations"]'
SMALL = {"samples_per_prompt": 2, "max_response_tokens": 4}
EPISODE = Trajectory(Key(1, "train", 1), [Segment("prompt", [5, 6]), Segment("model", [7, 8])], "stop")


@pytest.fixture(scope="module")
def kept_on_device(model_of, tmp_path_factory):
    """A recipe, and its run with nothing offloaded."""

    @functools.cache
    def run(architecture, recomputes, accelerator):
        train = {"steps": 2, "micro_batch_tokens": 150, "max_grad_norm": 0.1, "weight_decay": 0.1}
        recipe = write_recipe(
            tmp_path_factory.mktemp("kept"),
            model_of(architecture),
            train=train | {"gradient_checkpointing": recomputes, "deterministic": True},
            algorithm={"kl_coef": 0.1},
            rollout=SMALL,
            resources={"accelerator": accelerator},
        )
        return recipe, local.run(recipe, "model.dtype=bfloat16")

    return run


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize(
    ("architecture", "offloaded", "recomputes"),
    [
        ("qwen3", "train.offload=optimizer", False),
        ("qwen3", "train.offload=parameters", False),
        ("qwen3", "train.offload=activations", False),
        ("qwen3", ALL, True),
        ("qwen3_5_moe", ALL, False),
        ("mixtral", ALL, False),
    ],
)
def test_offloading_changes_no_bit(
    architecture, offloaded, recomputes, accelerator, kept_on_device, monkeypatch
):
    recipe, kept = kept_on_device(architecture, recomputes, accelerator)
    monkeypatch.setattr(adamw, "_CHUNK_VALUES", 1024)
    folder = local.stage(recipe, "model.dtype=bfloat16", offloaded)
    log = local.attempt(folder, pause_after=1).log
    assert_names(log, *Plan.read(folder.plan).recipe_table["train"]["offload"])
    resumed = local.attempt(folder)
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        assert distance(resumed.tensors(2, kind), kept.tensors(2, kind)) == 0
    assert resumed.metrics[2]["logprob_gap/max"] == kept.metrics[2]["logprob_gap/max"]


def test_on_a_gpu_host_models_on_the_cpu_are_sharded_over_the_default_group(model, tmp_path, monkeypatch):
    """DTensor's caches outlast a process group, and give a later model the mesh of an earlier model."""
    build, groups = DeviceMesh.__init__, mock.Mock(wraps=torch.distributed.new_group)

    def build_beside_a_gpu(*arguments, **options):
        with mock.patch("torch.cuda.is_available", lambda: True):
            build(*arguments, **options)

    monkeypatch.setattr(DeviceMesh, "__init__", build_beside_a_gpu)
    monkeypatch.setattr("torch.distributed.device_mesh.new_group", groups)
    local.loaded_worker(local.stage(write_recipe(tmp_path, model), ALL))
    assert torch.distributed.is_initialized() and not groups.called


def test_the_update_is_torchs_adamw_with_clipping(model, tmp_path):
    settings = {"lr": 1e-2, "betas": [0.5, 0.9], "eps": 1e-6, "weight_decay": 0.3}
    train = settings | {"steps": 3, "max_grad_norm": 0.1, "offload": "optimizer"}
    result = local.run(write_recipe(tmp_path, model, train=train, checkpoint={"every_steps": 1, "keep": 3}))
    plain = load_plain(model)
    optimizer, before = torch.optim.AdamW(plain.parameters(), **settings), {}
    for step in (1, 2, 3):
        now = result.tensors(step, "exp_avg")
        for name, parameter in plain.named_parameters():
            parameter.grad = 2 * now[name] - before.get(name, 0)
        assert torch.nn.utils.get_total_norm([tensor.grad for tensor in plain.parameters()]) == pytest.approx(
            0.1, 1e-4
        )
        optimizer.step()
        before = now
    assert distance(result.tensors(3), dict(plain.named_parameters())) < 1e-5


@pytest.mark.parametrize("recomputes", [False, True])
def test_activations_leave_and_weights_stay(recomputes, model, tmp_path, monkeypatch):
    sizes, on_host = [], offload.on_host
    monkeypatch.setattr(
        offload, "on_host", lambda shape, *rest: sizes.append(shape[0]) or on_host(shape, *rest)
    )
    folder = local.stage(write_recipe(tmp_path, model), "train.offload=activations")
    worker = local.loaded_worker(folder, gradient_checkpointing=recomputes)
    worker.train(
        [EPISODE.with_arrays(advantage=1, weight=1)],
        PolicyLoss(GrpoSettings(correction="none"), Sampling()),
        1e-2,
    )
    assert sizes.count(3 * 48) >= 3  # the input of each layer and of the last norm, for three tokens
    assert (3 * 100 in sizes) != recomputes  # the MLP's
    assert max(sizes) < 48 * 64  # the smallest matrix


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_yielding_to_a_server_empties_the_device_and_changes_nothing(accelerator, tmp_path, any_server):
    width = 8000 if accelerator == "gpu" else 100  # only on a GPU is the memory measured
    model = make_model(tmp_path / "model", intermediate_size=width + 192)
    teacher = make_model(tmp_path / "teacher", intermediate_size=width)
    tables = {"algorithm": {"type": "distill", "divergence": "jsd"}, "teacher": [{"path": str(teacher)}]}
    recipe = write_recipe(tmp_path, model, resources={"accelerator": accelerator}, **tables)
    calls = []
    local.attempt(
        local.stage(recipe),
        before_call=lambda method, *rest: calls.append(rest) if method == "train" else 0,
    )
    results, in_use = [], []
    beside_a_server = local.stage(recipe, ALL, "rollout.engine=vllm")
    for releases in (False, True):
        worker = local.loaded_worker(beside_a_server)
        for _ in range(2):
            update = worker.train(*calls[0])
            if accelerator == "gpu":
                gc.collect()
            in_use.append(torch.cuda.memory_allocated())
            if releases:
                worker.release_device()
            in_use.append(torch.cuda.memory_allocated())
        results.append((update.grad_norm, worker.score(calls[0][0], "teacher.0", Sampling())[0].tolist()))
    assert results[0] == results[1]
    if accelerator == "gpu":
        assert in_use[-2] - in_use[-1] > 2 * 2 * 3 * width * 48  # the teacher's MLPs


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("offloaded", ["train.offload=[]", ALL])
def test_master_weights_in_bfloat16_are_saved_so_and_come_with_a_note(
    offloaded, accelerator, model, tmp_path
):
    train = {"steps": 2, "lr": 1e-3, "master_dtype": "bfloat16", "deterministic": True}
    recipe = write_recipe(tmp_path, model, train=train, rollout=SMALL, resources={"accelerator": accelerator})
    unbroken, folder = (f(recipe, "model.dtype=bfloat16", offloaded) for f in (local.run, local.stage))
    local.attempt(folder, pause_after=1)
    actual, start = local.attempt(folder).tensors(2), load_plain(model).bfloat16().state_dict()
    assert distance(actual, unbroken.tensors(2)) == 0
    assert {tensor.dtype for tensor in actual.values()} == {torch.bfloat16}
    (note,) = (note for note in Plan.read(folder.plan).notes if "train.master_dtype" in note)
    assert_names(note, 0.4)  # at this rate, the largest weight that an update still moves
    moved = {name: (tensor != start[name]).float().mean() for name, tensor in actual.items()}
    assert moved["model.norm.weight"] == 0  # these are near 1
    assert moved["model.layers.0.mlp.up_proj.weight"] > 0.5


def test_master_weights_in_bfloat16_are_refused_for_a_model_that_computes_in_float32(model, tmp_path):
    with refused("train.master_dtype", "float32", "model.dtype"):
        local.stage(write_recipe(tmp_path, model), "train.master_dtype=bfloat16", "model.dtype=float32")
