"""Context parallelism, expert parallelism and hybrid sharding on four ranks, against one rank."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.algorithms import recipe_of
from tests.support.models import make_model
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance
from tests.support.refusals import refused

CONTEXT_2, CONTEXT_4 = "train.context_parallel=2", "train.context_parallel=4"
EXPERTS_2, EXPERTS_4 = "train.expert_parallel=2", "train.expert_parallel=4"
TWO_NODES = "resources.nodes=2", "resources.devices_per_node=2"
HYBRID = *TWO_NODES, "train.sharding=hybrid"
RECOMPUTED, BALANCED = "train.gradient_checkpointing=true", "train.load_balancing_coef=0.5"
OFFLOADED = 'train.offload=["parameters", "optimizer"]'
KINDS = "weight", "exp_avg", "exp_avg_sq"
DEVICES = [
    pytest.param("cpu", "float32", 1e-5, id="gloo"),
    pytest.param("gpu", "bfloat16", 3e-2, id="nccl", marks=pytest.mark.gpu),
    pytest.param("gpu", "float32", 1e-5, id="nccl-float32", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module")
def ranks(four_ranks):
    return four_ranks


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """Eight query heads share two KV heads, so four ranks have to repeat each KV head."""

    @functools.cache
    def make(architecture):
        heads = {"n_head" if architecture == "gpt2" else "num_attention_heads": 8}
        return make_model(tmp_path_factory.mktemp("model"), architecture, **heads)

    return make


def two_steps(folder, model):
    """The ranks get different numbers of micro-batches, and most slices of a micro-batch are all prompt."""
    train = GRADIENT_IN_CHECKPOINT | {"steps": 2, "micro_batch_tokens": 120, "eps": 1e-3, "lr": 1e-2}
    return write_recipe(folder, model, train=train, rollout=SHORT, checkpoint={"every_steps": 1})


def assert_first_steps_alike(many, one, tolerance):
    assert [sample.response for sample in many.samples(1)] == [sample.response for sample in one.samples(1)]
    error = distance(many.tensors(1, "exp_avg"), one.tensors(1, "exp_avg"))
    print(f"relative error of the gradient: {error:.1e}")
    assert error < tolerance
    assert many.metrics[1]["grad_norm"] == pytest.approx(one.metrics[1]["grad_norm"], rel=tolerance)
    for name in one.metrics[1].keys() & {"loss", "entropy", "moe/entropy", "moe/balancing_loss"}:
        assert many.metrics[1][name] == pytest.approx(one.metrics[1][name], rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(("accelerator", "dtype", "tolerance"), DEVICES)
@pytest.mark.parametrize(
    ("architecture", "layout", "settings"),
    [
        pytest.param("qwen3_5", [CONTEXT_4], ["algorithm.kl_coef=0.5"], id="context"),
        pytest.param("qwen3_moe", [EXPERTS_4], ["lora.rank=3", RECOMPUTED], id="experts"),
        pytest.param("gemma3", HYBRID, ["algorithm.type=ppo"], id="hybrid"),
        pytest.param("qwen3", ["resources.nodes=4", "resources.devices_per_node=1"], [], id="replicas"),
        pytest.param("gpt_oss", [CONTEXT_4, EXPERTS_2], [BALANCED], id="context-experts"),
        pytest.param("qwen3_5_moe", [*HYBRID, CONTEXT_2, EXPERTS_2], [BALANCED, RECOMPUTED], id="all"),
    ],
)
def test_a_layout_has_the_loss_and_the_gradient_of_one_rank_and_stays_exactly_on_policy(
    architecture, layout, settings, accelerator, dtype, tolerance, ranks, model_of, tmp_path
):
    recipe = two_steps(tmp_path, model_of(architecture))
    is_exact = (accelerator, dtype) != ("gpu", "float32")
    settings = [*settings, f"resources.accelerator={accelerator}", f"model.dtype={dtype}"]
    settings += ["rollout.true_on_policy=true"] if is_exact else []
    many = ranks.run(recipe, *layout, *settings)
    assert_first_steps_alike(many, local.run(recipe, *settings, "train.steps=1"), tolerance)
    assert max(many.metrics[step]["logprob_gap/max"] for step in (1, 2)) <= (0 if is_exact else 1e-4)


@pytest.mark.parametrize(("accelerator", "dtype", "tolerance"), DEVICES)
@pytest.mark.parametrize(
    ("algorithm", "layout"), [("distill", [CONTEXT_2]), ("dpo", [CONTEXT_4, *HYBRID, OFFLOADED])]
)
def test_ranks_that_share_a_sequence_get_its_teachers_outputs_and_its_whole_loss(
    algorithm, layout, accelerator, dtype, tolerance, ranks, model_of, tmp_path
):
    """The distillation has two teachers, and DPO's loss is not a sum over tokens."""
    train = GRADIENT_IN_CHECKPOINT | {"steps": 1, "updates_per_step": 1, "micro_batch_tokens": 150}
    recipe = recipe_of(algorithm, tmp_path, model_of, train=train, data={"eval": []})
    settings = f"resources.accelerator={accelerator}", f"model.dtype={dtype}"
    assert_first_steps_alike(ranks.run(recipe, *layout, *settings), local.run(recipe, *settings), tolerance)


@pytest.mark.parametrize("accelerator", local.ACCELERATORS)
def test_a_checkpoint_resumes_bit_for_bit_in_its_layout_and_within_rounding_in_another(
    accelerator, ranks, model_of, tmp_path
):
    recipe, device = two_steps(tmp_path, model_of("qwen3_moe")), f"resources.accelerator={accelerator}"
    layout = *HYBRID, CONTEXT_2, EXPERTS_2
    unbroken = ranks.run(recipe, device, *layout)

    def resume(group, *overrides):
        folder = group.stage(recipe, device, *overrides)
        shutil.copytree(*(CheckpointFolder(each.checkpoints).path(1) for each in (unbroken.folder, folder)))
        resumed = group.attempt(folder)
        assert list(resumed.metrics) == [2]
        return max(distance(resumed.tensors(2, kind), unbroken.tensors(2, kind)) for kind in KINDS)

    assert resume(ranks, *layout) == 0
    for group, overrides in ((ranks, [EXPERTS_2]), (local, [])):
        assert resume(group, *overrides) < (1e-5 if accelerator == "cpu" else 3e-2)
    stored = CheckpointFolder(unbroken.folder.checkpoints).path(2).glob("weights-*")
    counts = [sum(map(torch.numel, load_file(file).values())) for file in stored]
    assert sum(counts) == Plan.read(unbroken.folder.plan).model.shape.parameters < 5 * min(counts)


def test_a_rank_whose_experts_get_no_token_still_takes_part(ranks, tmp_path):
    """A router of zeros gives every token the first two of the four experts."""
    model = make_model(tmp_path / "model", "qwen3_moe")
    weights = load_file(model / "model.safetensors")
    routers = {name: weight * 0 for name, weight in weights.items() if name.endswith("mlp.gate.weight")}
    save_file(weights | routers, model / "model.safetensors", {"format": "pt"})
    recipe = two_steps(tmp_path, model)
    many = ranks.run(recipe, EXPERTS_4, "train.steps=1")
    assert_first_steps_alike(many, local.run(recipe, "train.steps=1"), 1e-5)
    gradient = many.tensors(1, "exp_avg")["model.layers.0.mlp.experts.down_proj"]
    assert gradient.flatten(1).any(1).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("architecture", "overrides", "place", "named"),
    [
        ("qwen3", ["resources.devices_per_node=6", CONTEXT_4], "train.context_parallel", [6, 4]),
        ("qwen3_moe", [*HYBRID, EXPERTS_4], "train.expert_parallel", [2, "train.sharding"]),
        ("qwen3_5", ["resources.devices_per_node=8", "train.context_parallel=8"], "context", ["[1, 2, 4]"]),
        ("qwen3_moe", ["resources.devices_per_node=3", "train.expert_parallel=3"], "expert", ["[1, 2, 4]"]),
        ("qwen3", [*TWO_NODES, EXPERTS_2], "train.expert_parallel", ["mixture of experts"]),
        ("mixtral", [*TWO_NODES, EXPERTS_2], "train.expert_parallel", ["fallback"]),
        ("mixtral", [*TWO_NODES, CONTEXT_2], "train.context_parallel", ["fallback"]),
    ],
)
def test_a_layout_that_does_not_divide_the_ranks_or_the_model_is_refused(
    architecture, overrides, place, named, model_of, tmp_path
):
    with refused(place, *named):
        local.stage(write_recipe(tmp_path, model_of(architecture)), *overrides)
