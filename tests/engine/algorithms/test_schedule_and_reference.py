"""The learning rate when a run's length changes, and the KL reference of a primed run."""

import itertools
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from rlctl.config.recipe import Recipe
from rlctl.config.schema.train import Train
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.schedule import Decay
from rlctl.engine.algorithms.step import Step
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.edits import RequestedEdits
from rlctl.run.events import Edit
from tests.support import local
from tests.support.local import ACCELERATORS
from tests.support.recipes import write_recipe, write_rows
from tests.support.reference import distance

SMALL = {"samples_per_prompt": 2, "max_response_tokens": 2}


def order(folder, step, values):
    RequestedEdits(edits=[Edit(step, values, "test", 1)]).write(folder.requested_edits)


@pytest.mark.parametrize("stored_by_0_1_0", [False, True])
def test_an_extended_cosine_run_goes_on_from_its_last_rate(stored_by_0_1_0, model, tmp_path):
    tables = {"train": {"steps": 4, "schedule": "cosine"}, "checkpoint": {"every_steps": 1}}
    first = local.run(write_recipe(tmp_path, model, rollout=SMALL, **tables))
    assert first.metrics[4]["lr"] == pytest.approx(1.46e-4, rel=5e-3)
    if stored_by_0_1_0:
        path = CheckpointFolder(first.folder.checkpoints).path(4) / "manifest.json"
        manifest = json.loads(path.read_text())
        manifest["state"] = {"algorithm": {"prompts_drawn": 12}, "guards": manifest["state"]["guards"]}
        path.write_text(json.dumps(manifest))
    order(first.folder, 0, {"train.steps": 8})
    metrics = local.crash(first.folder, after=2).metrics | local.attempt(first.folder).metrics
    # Step 4 was three quarters along the curve. The last quarter is spread over the five steps up to step 9.
    expected = [1e-3 * (1 + math.cos(math.pi * progress)) / 2 for progress in (0.8, 0.85, 0.9, 0.95)]
    assert [metrics[step]["lr"] for step in (5, 6, 7, 8)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("before", "after", "steps", "expected"),
    [
        ("linear", "linear", 10, [1, 0.8, 0.6, 0.525, 0.45]),
        ("linear", "linear", 4, [1, 0.8, 0.6, 0.3]),
        ("constant", "linear", 6, [1, 1, 1, 0.75, 0.5]),
    ],
)
def test_a_change_after_step_3_of_5_stretches_what_is_left(before, after, steps, expected):
    decay, rates = Decay(before, 5), []
    for step in range(1, len(expected) + 1):
        settings = Train(lr=1.0, schedule=before if step <= 3 else after)
        decay = decay.continued(settings, step, 5 if step <= 3 else steps)
        rates.append(decay.learning_rate(settings, step))
    assert rates == pytest.approx(expected)


def test_a_warm_up_ratio_is_a_share_of_the_length_that_the_run_began_with():
    settings = Train(lr=1.0, warmup_ratio=0.25, schedule_unit="update")
    decay, rates = Decay("constant", 7), []
    for update in range(1, 6):
        decay = decay.continued(settings, update, 7 if update == 1 else 100)
        rates.append(decay.learning_rate(settings, update))
    assert rates == [0, 0.5, 1, 1, 1]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"epochs_per_step": 2}, [0.6, 0.45, 0.3, 0.15]),
        ({"epochs_per_step": 2}, {}, [5 / 12, 5 / 24]),
        ({"schedule_unit": "step", "epochs_per_step": 2}, {"epochs_per_step": 2}, [0.6, 0.45, 0.3, 0.15]),
    ],
)
def test_a_fork_with_other_updates_per_step_goes_on_from_the_last_rate(before, after, expected):
    def step(number, keys):
        train = Train(**{"lr": 1.0, "steps": 4, "schedule": "linear", "schedule_unit": "update"} | keys)
        return Step(number, Recipe.model_construct(train=train), None)

    algorithm, rates = SimpleNamespace(state={}), []
    for current in (step(1, before), step(2, before), step(3, after), step(4, after)):
        Algorithm.update_schedule(algorithm, current)
        rates += Algorithm.learning_rates(algorithm, current)
    # The last rate before the fork is 3/4 after two updates of four, and 5/8 after four of eight.
    assert rates[-len(expected) :] == pytest.approx(expected)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_no_change_of_length_raises_the_rate_after_the_warm_up(schedule):
    settings, random = Train(lr=1.0, warmup_steps=3, schedule=schedule), np.random.default_rng(1)
    for _ in range(50):
        decay, rates = Decay(schedule, 12), []
        for step in range(1, 13):
            decay = decay.continued(settings, step, int(random.integers(12, 100)))
            rates.append(decay.learning_rate(settings, step))
        assert rates[3] == 1 and all(0 < later < rate for rate, later in itertools.pairwise(rates[3:]))


def primed_recipe(folder, model, **tables):
    write_rows(folder / "format.jsonl", [{"prompt": f"Say {n}.", "response": str(n)} for n in range(4)])
    priming = {"data": "format.jsonl", "steps": 2, "batch_size": 2, "lr": 3e-2}
    tables |= {"priming": priming, "train": {"steps": 4}, "checkpoint": {"every_steps": 1, "keep": 4}}
    return write_recipe(folder, model, rollout=SMALL, **tables)


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("rank", [0, 4])
def test_after_priming_the_kl_reference_is_the_primed_model(rank, accelerator, model, tmp_path):
    tables = {"lora": {"rank": rank}, "resources": {"accelerator": accelerator}}
    recipe = primed_recipe(tmp_path, model, algorithm={"kl_coef": 0.1}, **tables)
    unbroken = local.run(recipe)
    assert unbroken.metrics[3]["kl"] < (1e-7 if accelerator == "cpu" else 1e-4)
    assert unbroken.metrics[4]["kl"] > unbroken.metrics[3]["kl"]

    # The same when the term is turned on by a live edit, in an attempt that began after the priming.
    folder = local.stage(recipe, "algorithm.kl_coef=0")
    local.attempt(folder, pause_after=2)
    order(folder, 3, {"algorithm.kl_coef": 0.1})
    local.attempt(folder, pause_after=1)
    edited = local.attempt(folder)
    assert edited.metrics[4]["kl"] == unbroken.metrics[4]["kl"]
    assert distance(edited.tensors(4), unbroken.tensors(4)) == 0


def test_a_primed_checkpoint_of_0_1_0_resumes_with_the_reference_that_it_had(model, tmp_path):
    folder = local.stage(primed_recipe(tmp_path, model, algorithm={"kl_coef": 0.1}))
    local.attempt(folder, pause_after=2)
    checkpoint = CheckpointFolder(folder.checkpoints).path(2)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["files"]["reference-0.safetensors"]
    (checkpoint / "reference-0.safetensors").unlink()
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    resumed = local.attempt(folder)
    assert resumed.state == "succeeded" and resumed.metrics[3]["kl"] > 0.01
