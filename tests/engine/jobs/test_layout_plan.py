"""How memory follows the layout, and which layout `check` picks or suggests, on made-up clusters."""

import re

import pytest

from rlctl.engine.jobs.layout_search import with_settings
from rlctl.engine.jobs.memory_plan import plan_memory
from rlctl.engine.jobs.node_sizes import node_sizes
from rlctl.engine.models.auto_settings import choose_memory_settings
from rlctl.engine.models.memory_estimate import most_frugal
from rlctl.rpc.reports import RunEnvironment
from rlctl.system.resources import Memory, Slots
from tests.engine.jobs.test_memory_plan import DENSE, GB, MOE, plan_on  # noqa: F401
from tests.support.refusals import assert_names, refused

EIGHT = {"resources.devices_per_node": 8}
TWO_NODES = EIGHT | {"resources.nodes": 2}
LONG = 400_000


@pytest.fixture
def plans(plan_on, cache={}):  # noqa: B006, F811
    """Each model's plan for one large device. The tests vary its recipe."""
    for name, config in (("dense", DENSE), ("moe", MOE)):
        cache[name] = cache.get(name) or plan_on(1000, 4000, config=config)
    return cache


def memory_of(plan, settings, gpus=(), sequence=100, per_node=8):
    """Plan for a cluster whose nodes have GPUs of so many GB. Without nodes, the run waits for some."""
    recipe = with_settings(plan.recipe, settings)
    memory = [Memory(4000 * GB, size * GB) for size in gpus]
    cluster = RunEnvironment([Slots(64, per_node)] * len(gpus), False, "", memory) if gpus else None
    return plan_memory(recipe, plan.model, {}, sequence, node_sizes(recipe, cluster, here=False))


def settings_of(plan, settings, gpu):
    return choose_memory_settings(plan, with_settings(plan.recipe, settings), gpu * GB)


def saved(plan, base, change, **options):
    before, after = (memory_of(plan, one, **options).trainer_bytes for one in (base, base | change))
    return (before - after) / GB


def test_each_split_saves_its_share_of_what_it_splits(plans):
    dense, moe = plans["dense"], plans["moe"]
    hybrid = {"train.sharding": "hybrid"}
    assert saved(dense, TWO_NODES, hybrid) == pytest.approx(8.19 * 16 * (1 / 16 - 1 / 8), rel=0.01)
    # Two layers' experts are gathered, at 8 bytes with their gradients, and one more has a bfloat16 gradient.
    experts = 128 * 3 * 2048 * 768 / GB
    assert saved(moe, EIGHT, {"train.expert_parallel": 4}) == pytest.approx(experts * 18 * 3 / 4, rel=0.01)
    assert saved(moe, EIGHT, {"rollout.expert_parallel": 4}) == pytest.approx(48 * experts * 2 * 3 / 4, 0.01)
    # A rank keeps 9 of 36 layers, and the embeddings or lm_head.
    stage = 9 * 0.193 + 0.622
    assert saved(dense, EIGHT, {"rollout.pipeline_parallel": 4}) == pytest.approx((8.19 - stage) * 2, 0.01)

    served = EIGHT | {"rollout.engine": "vllm"}
    activations = [
        memory_of(dense, served | {"train.context_parallel": size}, sequence=tokens).trainer_bytes
        for size, tokens in ((1, 0), (1, LONG), (4, 4 * LONG))
    ]
    assert activations[1] == activations[2] > 2 * activations[0]


def test_auto_micro_batches_grow_with_the_ranks_that_share_them_and_prefill_does_not(plans):
    for gpu in (60, 1000):  # memory limits the first, and the cap the second
        one, four = (settings_of(plans["dense"], EIGHT | {"train.context_parallel": n}, gpu) for n in (1, 4))
        assert 0 <= four.micro_batch_tokens - 4 * one.micro_batch_tokens < 4 * 256
        assert 0 <= four.for_one_rank(4).micro_batch_tokens - one.micro_batch_tokens < 256


@pytest.mark.parametrize(
    ("gpu", "settings", "hybrid"),
    [
        (80, {}, True),
        (80, {"resources.nodes": 1, "train.sharding": "hybrid"}, False),
        (80, {"train.sharding": "full"}, False),
        (50, {}, False),  # hybrid sharding would fit, with 4 GB for the KV cache in place of 12
        (50, {"train.sharding": "hybrid"}, True),
        (80, {"train.offload": ["optimizer"]}, False),
        # These micro-batches fit under full sharding only, with and without recomputation.
        (80, {"train.micro_batch_tokens": 4500}, False),
        (80, {"train.micro_batch_tokens": 45_000, "train.gradient_checkpointing": True}, False),
        (80, {"rollout.engine": "vllm", "rollout.memory_share": 0.7}, True),
        (80, {"rollout.engine": "vllm", "rollout.memory_share": 0.85}, False),
    ],
)
def test_auto_sharding_is_hybrid_where_that_leaves_room(gpu, settings, hybrid, plans):
    plan, settings = plans["dense"], TWO_NODES | settings
    assert settings_of(plan, settings, gpu).hybrid_sharding == hybrid
    shown = memory_of(plan, settings, [gpu] * 2, plan.longest_sequence).layout
    assert shown.sharding == ("hybrid" if hybrid else "full")


def test_experts_that_span_nodes_or_one_small_device_keep_full_sharding(plans):
    spread = [TWO_NODES | {"train.expert_parallel": size} for size in (8, 16)]
    assert [settings_of(plans["moe"], one, 1000).hybrid_sharding for one in spread] == [True, False]
    large, small = (settings_of(plans["dense"], TWO_NODES, gpu) for gpu in (80, 50))
    assert most_frugal([large, small, large]) == small


def test_the_layout_is_open_while_the_nodes_are_not_known(plans):
    settings = TWO_NODES | {"train.context_parallel": 2, "rollout.pipeline_parallel": 4}
    layout = memory_of(plans["dense"], settings).layout
    assert layout.sharding == "auto"
    train, rollout = str(layout).splitlines()
    assert_names(train, "16 ranks", "context_parallel = 2")
    assert rollout == "rollout: pipeline_parallel = 4"
    assert not str(plans["dense"].layout)


def test_a_mixed_cluster_is_refused_only_if_too_few_of_its_nodes_could_hold_the_run(plans):
    plan = plans["dense"]
    assert not memory_of(plan, TWO_NODES, [80, 0]).notes  # the second node has not said what it has
    (note,) = memory_of(plan, TWO_NODES, [80, 24, 80]).notes
    assert_names(note, "drain", "22.4 GiB")
    with refused("resources", "22.4 GiB"):
        memory_of(plan, TWO_NODES, [80, 24, 24])


POOL = {"resources.devices_per_node": 4, "rollout.devices_per_node": 1}


@pytest.mark.parametrize(
    ("model", "settings", "gpus", "sequence", "wanted"),
    [
        # Two ranks would each have 66 GB of state and 13 gathered. Three have room for a third of a sampler.
        ("dense", {}, [80], 100, "resources.devices_per_node=3 rollout.pipeline_parallel=3"),
        # The activations take 110 GB, and a server's weights and cache 46.
        (
            "dense",
            EIGHT | {"rollout.engine": "vllm"},
            [80],
            200_000,
            "train.context_parallel=4 rollout.tensor_parallel=2",
        ),
        ("dense", TWO_NODES | {"train.sharding": "hybrid"}, [44] * 2, 100, "train.sharding=full"),
        # The pool takes a second device for its half of 61 GB, and 488 GB of state need more nodes.
        (
            "moe",
            POOL,
            [48] * 8,
            100,
            "resources.nodes=3 resources.devices_per_node=6 train.expert_parallel=2 "
            "rollout.expert_parallel=2 rollout.devices_per_node=2",
        ),
    ],
)
def test_the_suggested_layout_is_the_smallest_that_fits(model, settings, gpus, sequence, wanted, plans):
    with refused("resources") as refusal:
        memory_of(plans[model], settings, gpus, sequence)
    assert re.findall(r"--set (\S+\w)", refusal.value.fix) == wanted.split()


def test_a_suggestion_keeps_to_the_rules_and_says_if_it_needs_more_devices(plans):
    """A server cannot split 32 heads over three devices, and the cluster has no second node."""
    with refused("resources") as refusal:
        memory_of(plans["dense"], {"rollout.engine": "vllm", "rollout.memory_share": 0.1}, [80], per_node=3)
    layout, _, changes = refusal.value.fix.partition("--set")
    assert_names(layout, "more")
    assert_names(changes, "resources.devices_per_node=4", "rollout.tensor_parallel=4")
    assert "resources.nodes" not in changes
