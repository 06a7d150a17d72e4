"""Traces of chosen steps."""

import gzip
import json
from pathlib import Path

import pytest

from tests.support import local
from tests.support.cli import GATED_REWARD, Gate
from tests.support.local import ACCELERATORS
from tests.support.recipes import write_recipe
from tests.support.reference import distance
from tests.support.refusals import assert_names


def slices(path):
    return [one for one in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if one["ph"] == "X"]


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_chosen_steps_leave_a_trace_and_train_as_they_would_without(accelerator, model, tmp_path):
    train = {"steps": 3, "deterministic": True}
    recipe = write_recipe(
        tmp_path,
        model,
        train=train,
        rollout={"max_response_tokens": 3},
        resources={"accelerator": accelerator},
    )
    result = local.run(recipe, "train.profile_steps=[1, 99]")
    first, last = sorted(result.folder.traces.iterdir())
    assert (first.name, last.name) == ("step-1-trainer-0.json.gz", "step-3-trainer-0.json.gz")
    assert distance(result.tensors(3), local.run(recipe).tensors(3)) == 0

    found = slices(last)
    names = {one["name"] for one in found}
    assert {"prefill", "decode", "forward", "backward", "optimizer", "sample", "reward", "train"} <= names
    assert ("_decode_kernel" if accelerator == "gpu" else "aten::mm") in names
    (asked,) = (one for one in found if one["name"] == "train")
    done = next(one for one in found if one["name"] == "backward")
    assert asked["ts"] < done["ts"] < done["ts"] + done["dur"] < asked["ts"] + asked["dur"]


def test_submit_profile_traces_the_second_step_and_a_live_edit_a_later_step(rlctl, model, tmp_path):
    gate = Gate(tmp_path / "gate")
    recipe = write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, train={"steps": 4})
    gate.allow(1)
    run = rlctl("submit", recipe, "--profile").stdout.strip()
    gate.wait_until_held_at(2)
    rlctl("set", run, "profile_steps=[4]")
    gate.allow(4)
    rlctl("wait", run)
    second, fourth = sorted(Path(rlctl.json("show", run)["dir"], "traces").iterdir())
    assert (second.name, fourth.name) == ("step-2-trainer-0.json.gz", "step-4-trainer-0.json.gz")
    assert_names(rlctl("logs", run).stdout, second, fourth)
    assert {"decode", "aten::mm", "optimizer"} <= {one["name"] for one in slices(second)}


def test_a_trace_that_a_kill_cut_short_is_cleared_by_the_next_attempt(model, tmp_path):
    folder = local.stage(write_recipe(tmp_path, model), "train.profile_steps=[1]")
    (folder.traces / "partial-1").mkdir(parents=True)
    local.attempt(folder)
    assert [path.name for path in folder.traces.iterdir()] == ["step-1-trainer-0.json.gz"]
