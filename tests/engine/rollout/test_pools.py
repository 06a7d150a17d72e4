"""Native samplers on devices of their own, against the same runs with the trainer sampling."""

import itertools

import pytest

from rlctl.engine.common.faults import Fault
from tests.support import local
from tests.support.algorithms import recipe_of
from tests.support.cli import without_timings
from tests.support.models import make_model
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import distance
from tests.support.refusals import assert_names

SEPARATE = "rollout.devices_per_node=2", "rollout.bucket_mib=1"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its embedding alone is larger than a bucket, and the rest fill several."""
    return make_model(tmp_path_factory.mktemp("wide"), "llama", vocab_size=6000, intermediate_size=2000)


@pytest.fixture(scope="module")
def recipe(wide, tmp_path_factory):
    rollout = {"true_on_policy": True, "samples_per_prompt": 2, "max_response_tokens": 3}
    tables = {"train": {"steps": 3}, "data": {"eval": "rows.jsonl"}, "rollout": rollout}
    rows = [{"question": f"{n}", "answer": str(n)} for n in range(4)]
    return write_recipe(tmp_path_factory.mktemp("recipe"), wide, rows=rows, **tables)


@pytest.fixture(scope="module")
def colocated(recipe):
    return local.run(recipe)


def assert_alike(found, expected, step=3):
    assert found.state == "succeeded"
    assert distance(found.tensors(step), expected.tensors(step)) == 0
    assert without_timings(found.metrics.values()) == without_timings(expected.metrics.values())
    assert [one.segments for one in found.samples(step)] == [one.segments for one in expected.samples(step)]


@pytest.mark.parametrize("transfer", ["memory", "storage"])
def test_samplers_of_their_own_give_the_same_run_from_bounded_buckets(transfer, recipe, colocated):
    folder, buckets = local.stage(recipe, *SEPARATE, f"rollout.weight_transfer={transfer}"), []
    weights = colocated.tensors(3)

    def watch(rank, method, *arguments):
        if (rank, method) == (0, "load_bucket"):
            (bucket,) = arguments
            size = sum(weights[name].nbytes for name in bucket.names)
            buckets.append((len(bucket.names), size, folder.root in bucket.path.parents))

    assert_alike(separate := local.attempt(folder, before_pool_call=watch), colocated)
    assert max(step.get("logprob_gap/max", 0) for step in separate.metrics.values()) == 0
    assert len(buckets) >= 4 * 4 and {stored for *_, stored in buckets} == {transfer == "storage"}
    assert all(tensors == 1 or size <= 2**20 for tensors, size, _ in buckets)
    assert [*folder.checkpoints.glob("partial-*")] == []


def losing(method, calls, rank=1):
    count = itertools.count(1)

    def watch(at, called, *_):
        if (at, called) == (rank, method) and next(count) in calls:
            raise Fault(f"sampler {rank}", "its process was lost", "lost_worker")

    return watch


@pytest.mark.parametrize(
    ("method", "calls"), [("sample", {2, 4}), ("load_bucket", {7}), ("load_models", {1, 2})]
)
def test_a_lost_sampler_is_replaced_and_the_run_is_as_an_unbroken_one(method, calls, recipe, colocated):
    broken = local.attempt(local.stage(recipe, *SEPARATE), before_pool_call=losing(method, calls))
    assert broken.log.count("sampler 1") == len(calls)
    assert_alike(broken, colocated)


def test_a_bucket_that_went_with_its_trainer_is_that_trainers_loss(recipe):
    gone = []

    def trainer(*_):
        if gone:
            raise Fault("trainer 0", "its process was lost", "lost_worker")

    def sampler(rank, method, *_):
        if method == "load_bucket":
            gone.append(True)
            raise FileNotFoundError

    broken = local.attempt(local.stage(recipe, *SEPARATE), before_call=trainer, before_pool_call=sampler)
    assert (broken.state, broken.end.cause) == ("queued", "lost_worker")
    assert_names(broken.end.reason, "trainer 0")


def test_a_sampler_that_keeps_dying_is_left_to_a_new_attempt(recipe):
    broken = local.attempt(local.stage(recipe, *SEPARATE), before_pool_call=losing("sample", range(99)))
    assert (broken.state, broken.end.cause, broken.log.count("sampler 1")) == ("queued", "lost_worker", 3)


@pytest.mark.parametrize("name", ["rft", "rft-dpo", "ppo", "sdpo"])
def test_other_algorithms_sample_from_the_weights_that_they_would_beside_the_trainer(
    name, tmp_path, model_of
):
    recipe = recipe_of(name, tmp_path, model_of, rollout=SHORT, train={} if "rft" in name else {"steps": 2})
    separate, colocated = local.run(recipe, "rollout.devices_per_node=1"), local.run(recipe)
    assert_alike(separate, colocated, max(colocated.metrics))


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [0, 4], ids=["full", "lora"])
def test_on_a_gpu_the_gap_stays_zero(rank, model, tmp_path):
    tables = {"resources": {"accelerator": "gpu"}, "lora": {"rank": rank}, "train": {"steps": 3, "lr": 1e-2}}
    separate = local.run(write_recipe(tmp_path, model, **tables), "rollout.devices_per_node=1")
    assert [step["logprob_gap/max"] for step in separate.metrics.values()] == [0, 0, 0]


def test_a_lost_teacher_is_replaced_and_asked_again(tmp_path, model_of):
    recipe = recipe_of("distill-k1", tmp_path, model_of, data={"eval": []}, rollout=SHORT)
    folder = local.stage(recipe, "teacher.0.devices_per_node=1")
    broken = local.attempt(folder, before_pool_call=losing("score", {2}, rank=0))
    assert_names(broken.log, "sampler 0")
    assert_alike(broken, local.run(recipe))
