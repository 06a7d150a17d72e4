"""A server that shares the trainer's devices takes turns with it. A native sampler plays its part here."""

from itertools import groupby
from unittest import mock

import pytest

from rlctl.engine.common.faults import Fault
from rlctl.engine.common.trajectory import DraftCounts
from rlctl.engine.inference.native.speculation.drafter import Drafter
from rlctl.engine.workers import roles
from rlctl.engine.workers.inference_worker import InferenceWorker
from rlctl.engine.workers.parts import generator
from rlctl.engine.workers.parts.loader import ModelLoader
from rlctl.engine.workers.parts.policy import FrozenPolicy
from tests.support import local, servers
from tests.support.algorithms import recipe_of
from tests.support.reference import distance

TURN = [
    "release_device",
    "begin_weight_update",
    "buckets",
    "end_weight_update",
    "release_device",
    "wake",
    "sample",
    "sleep",
    "train",
]


class FakeServerWorker(InferenceWorker):
    def __init__(self, plan, pool, log):
        loader = ModelLoader(plan)
        super().__init__(loader, FrozenPolicy(loader, samples=True), 0, pool)
        self.use_devices = self.sleep = self.wake = lambda *_: None
        self.begin_weight_update = self.end_weight_update = lambda *_: None
        self.take_draft_counts = lambda: DraftCounts(8, 2)


@pytest.fixture(scope="module")
def run(tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp("turns")
    python = servers.replaying(servers.RECORDED / "vllm-qwen3.json.gz", folder)
    recipe = recipe_of("ppo", folder, model_of, data={"eval": []}, checkpoint={"every_steps": 9})

    def attempt(*keys, loses=None):
        calls = []

        def note(method, *_):
            calls.append(
                {"pack_bucket": "buckets", "load_bucket": "buckets", "score": "train"}.get(method, method)
            )
            if (method, calls.count(method)) == loses:
                raise Fault("vllm", "its server was lost", "lost_worker")

        checked = local.stage(recipe, "rollout.engine=vllm", f"rollout.python={python}", *keys)
        with (
            mock.patch.object(roles, "ServerWorker", FakeServerWorker),
            mock.patch.object(generator, "build_drafter", return_value=Drafter()),  # the fake reports its own
        ):
            result = local.attempt(checked, before_call=note, before_pool_call=lambda _, *call: note(*call))
        return result, [name for name, _ in groupby(calls) if name in (*TURN, "use_devices", "load_models")]

    return attempt


@pytest.fixture(scope="module")
def unbroken(run):
    return run()


def test_a_server_starts_after_the_trainer_sleeps_while_that_works_and_wakes_to_new_weights(unbroken):
    _, calls = unbroken
    assert calls == ["load_models", "release_device", "use_devices", "load_models", *TURN * 3]


@pytest.mark.parametrize("method", ["begin_weight_update", "end_weight_update", "wake", "sample", "sleep"])
def test_a_server_that_is_lost_at_any_point_is_started_again_and_given_the_weights(method, run, unbroken):
    broken, calls = run(loses=(method, 2))
    expected, _ = unbroken
    assert calls.count("use_devices") == 2
    assert distance(broken.tensors(3), expected.tensors(3)) == 0


def test_a_server_that_died_during_training_is_started_again_only_once_the_trainer_has_released_the_device(
    run,
):
    result, calls = run("rollout.speculation=ngram", loses=("take_draft_counts", 1))
    assert calls[calls.index("train") :][:4] == ["train", "release_device", "use_devices", "load_models"]
    assert result.metrics[3]["speculation/acceptance"] == 0.25
