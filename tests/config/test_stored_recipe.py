"""A plan whose recipe has a key that this version does not know, or reads otherwise."""

import json

import pytest

from rlctl.errors import RlctlError
from rlctl.run.edits import recipe_table_with
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names


def test_an_unknown_key_in_a_plan_is_named_and_the_recipe_can_still_be_shown(model, tmp_path):
    plan = local.plan_of(write_recipe(tmp_path, model))
    plan.recipe_table["train"]["from_a_later_release"] = 7
    assert recipe_table_with(plan, [])["train"]["from_a_later_release"] == 7
    with pytest.raises(RlctlError) as caught:
        _ = plan.recipe
    assert_names(
        f"{caught.value.cause} {caught.value.fix}", "train.from_a_later_release", "rlctl daemon stop"
    )


def test_a_run_from_before_the_layout_keys_keeps_its_layout(model, tmp_path):
    """Its native engine ignored `expert_parallel`, and it was sharded over all nodes."""
    path = local.stage(write_recipe(tmp_path, model), "resources.nodes=2").plan
    stored = json.loads(path.read_text())
    del (
        stored["recipe"]["rollout"]["pipeline_parallel"],
        stored["recipe"]["train"]["sharding"],
        stored["layout"],
    )
    stored["recipe"]["rollout"]["expert_parallel"] = 2
    path.write_text(json.dumps(stored))
    recipe = Plan.read(path).recipe
    assert (recipe.rollout.ranks_per_replica, recipe.train.sharding) == (1, "full")
