"""Guards: their conditions, their keys, and what they do to a run."""

import json
import math

import pytest

from rlctl.config.load import recipe_file
from rlctl.config.schema.guard import BUILT_IN, Guard
from rlctl.run import guards
from rlctl.run.checkpoints import CheckpointFolder
from tests.support import local
from tests.support.recipes import SHORT, write_recipe
from tests.support.refusals import assert_names, refused

NAN = math.nan
CONDITIONS = ["above", "below", "spike_factor", "gain_below"]


def firings(guard, values):
    """The steps at which it fires. Its state goes through JSON, as it does in a checkpoint."""
    state, steps = {}, []
    for step, value in enumerate(values, 1):
        state, fired = guards.evaluate_guards(
            [guard], state, step, {} if value is None else {guard.metric: value}
        )
        state, steps = json.loads(json.dumps(state, allow_nan=False)), steps + [one.step for one in fired]
    return steps


@pytest.mark.parametrize(
    ("keys", "values", "steps"),
    [
        ({"above": 1, "steps": 2}, [2, 1, 2, 2, 2, 0, 2, 2], [4, 8]),
        ({"below": 1, "steps": 2}, [0, None, 0, 1], [3]),
        ({"above": 1}, [0, NAN, 0, math.inf], [2, 4]),
        ({"below": 1}, [2, NAN], [2]),
        ({"spike_factor": 10, "steps": 3}, [100, 1, 2, 19, 2, 21], [6]),
        ({"spike_factor": 10, "above": 5, "steps": 1}, [0, 4, 0, 6], [4]),
        ({"gain_below": 0.1, "steps": 2}, [0, 0, 1, 1, 1, 1, 1], [6]),
        ({"gain_below": -0.4, "steps": 2}, [1, 1, 1, 0.5, 0.5], [5]),
        ({"gain_below": 0, "steps": 2}, [0, 1, math.inf, -math.inf], [4]),
        ({"above": 1, "steps": 2, "action": "stop"}, [2, 2, 2, 2], [2, 4]),
    ],
)
def test_a_guard_fires_when_its_condition_begins_to_hold(keys, values, steps):
    assert firings(Guard(metric="loss", **keys), values) == steps


@pytest.mark.parametrize(
    ("name", "healthy", "sick"),
    [
        ("entropy-collapse", [0.3] * 20, [0.001] * 10),
        ("kl-spike", [0, 0.001, 0.05] * 7, [2.0]),
        ("reward-stalled", [step / 200 for step in range(120)], [0.1] * 50),
        ("truncation", [0.9, 0.2] * 10, [0.8] * 10),
        ("logprob-gap", [1e-3] * 5, [0.2] * 3),
    ],
)
def test_the_usual_troubles_are_warned_of_by_default(name, healthy, sick):
    (guard,) = (one for one in guards.active_guards([], true_on_policy=False) if one.name == name)
    assert (guard.action, firings(guard, healthy), len(firings(guard, healthy + sick))) == ("warn", [], 1)


def test_a_built_in_guard_is_changed_or_turned_off_by_its_name(model, tmp_path):
    own = [
        {"name": "truncation", "action": "off"},
        {"name": "entropy-collapse", "below": 0.2, "action": "pause"},
    ]
    recipe = recipe_file.load(str(write_recipe(tmp_path, model, guard=own)))
    active = {one.name: one for one in guards.active_guards(recipe.guard, true_on_policy=True)}
    assert set(BUILT_IN) - set(active) == {"truncation"}
    assert active["entropy-collapse"] == Guard(
        name="entropy-collapse", metric="entropy", below=0.2, steps=10, action="pause"
    )


@pytest.mark.parametrize(
    ("guard", "place", "values"),
    [
        ([{"metric": "entrpy", "below": 1}], "entrpy", ["entropy"]),
        ([{"metric": "entropy"}], "entropy", CONDITIONS),
        ([{"metric": "entropy", "below": 1, "above": 2}], "entropy", CONDITIONS),
        ([{"metric": "entropy", "belwo": 1}], "guard.0.belwo", ["guard.0.below"]),
        ([{"metric": "entropy", "below": 1, "action": "halt"}], "guard.0.action", ["halt"]),
        ([{"metric": "entropy", "below": 1, "steps": 10**6}], "guard.0.steps", [10**6]),
        ([{"below": 1}], "guard.0.metric", []),
        ([{"metric": "loss", "below": 1}, {"metric": "loss", "above": 2}], "guard", ["name"]),
        ({"metric": "loss"}, "guard", ["[[guard]]"]),
    ],
)
def test_a_guard_that_could_not_be_judged_is_refused(guard, place, values, model, tmp_path):
    with refused(place, *values):
        recipe_file.load(str(write_recipe(tmp_path, model, guard=guard)))


def test_a_guard_counts_across_a_crash_pauses_with_a_checkpoint_and_holds_the_earlier_ones(model, tmp_path):
    guard = [
        {"name": "mine", "metric": "epoch", "above": 0.7, "steps": 3, "action": "pause"}
    ]  # from step 2 on
    checkpoint = {"every_steps": 1, "keep": 1}
    folder = local.stage(
        write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 7}, guard=guard, checkpoint=checkpoint)
    )
    local.crash(folder, after=3)
    paused = local.attempt(folder)
    assert (paused.state, paused.end.cause) == ("paused", "guard")
    assert_names(paused.end.reason, "mine", "step 4", "epoch", 0.7, 3, 2)
    assert CheckpointFolder(folder.checkpoints).steps() == [3, 4]
    resumed = local.attempt(folder)
    assert (resumed.state, list(resumed.metrics)) == ("succeeded", [5, 6, 7])
    assert CheckpointFolder(folder.checkpoints).steps() == [3, 7]
