"""A server that shares the trainer's devices takes turns with it. A native sampler plays its part here."""

from itertools import groupby
from unittest import mock

import pytest

from rlctl.engine.common.faults import Fault
from rlctl.engine.workers import server_worker
from rlctl.engine.workers.inference_worker import InferenceWorker
from tests.support import local, servers
from tests.support.algorithms import recipe_of
from tests.support.reference import distance

TURN = ["step_aside", "open", "pack take", "close", "step_aside", "wake", "sample", "sleep", "train"]


class Understudy(InferenceWorker):
    def __init__(self, plan, pool, log):
        super().__init__(plan, 0, pool)
        self.borrow = self.open = self.close = self.sleep = self.wake = lambda *_: None
        self.take_guesses = lambda: (8, 2)


@pytest.fixture(scope="module")
def run(tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp("turns")
    python = servers.replaying(servers.RECORDED / "vllm-qwen3.json.gz", folder)
    recipe = recipe_of("ppo", folder, model_of, data={"eval": []}, checkpoint={"every_steps": 9})

    def attempt(*keys, loses=None):
        calls = []

        def note(method, *_):
            calls.append({"pack": "pack take", "take": "pack take", "score": "train"}.get(method, method))
            if (method, calls.count(method)) == loses:
                raise Fault("vllm", "its server was lost", "lost_worker")

        checked = local.lay_out(recipe, "rollout.engine=vllm", f"rollout.python={python}", *keys)
        with mock.patch.object(server_worker, "ServerWorker", Understudy):
            result = local.attempt(checked, before_call=note, before_pool_call=lambda _, *call: note(*call))
        return result, [name for name, _ in groupby(calls) if name in (*TURN, "borrow", "load_models")]

    return attempt


@pytest.fixture(scope="module")
def unbroken(run):
    return run()


def test_a_server_starts_after_the_trainer_sleeps_while_that_works_and_wakes_to_new_weights(unbroken):
    _, calls = unbroken
    assert calls == ["load_models", "step_aside", "borrow", "load_models", *TURN * 3]


@pytest.mark.parametrize("method", ["open", "close", "wake", "sample", "sleep"])
def test_a_server_that_is_lost_at_any_point_is_started_again_and_given_the_weights(method, run, unbroken):
    broken, calls = run(loses=(method, 2))
    expected, _ = unbroken
    assert calls.count("borrow") == 2
    assert distance(broken.tensors(3), expected.tensors(3)) == 0


def test_a_server_that_died_during_training_is_started_again_only_once_the_trainer_has_made_room(run):
    result, calls = run("rollout.speculation=ngram", loses=("take_guesses", 1))
    assert calls[calls.index("train") :][:4] == ["train", "step_aside", "borrow", "load_models"]
    assert result.metrics[3]["speculation/acceptance"] == 0.25
