"""An edit that is still to come is never shown as in force."""

import pytest

from benchmarks.stage import Stage
from rlctl.run import events
from tests.support import local, scene
from tests.support.cli import Cli
from tests.support.recipes import write_recipe
from tests.support.screens import opened

pytestmark = pytest.mark.daemon


@pytest.fixture(scope="module")
def sweep(model, tmp_path_factory):
    """Three paused runs at step 5, of which two have an edit for step 15."""
    cli = Cli(folder := tmp_path_factory.mktemp("sweep"))
    plan = local.plan_of(write_recipe(folder / "recipe", model, train={"steps": 40}))
    stage = Stage(cli.home, plan)
    for id, name, lr in (("a0000001", "high", 3e-2), ("a0000002", "low", 1e-2), ("a0000003", "same", 1e-2)):
        stage.queue(
            id, name=name, recipe_table=plan.recipe_table | {"train": plan.recipe_table["train"] | {"lr": lr}}
        )
        stage.attempt(id, map(scene.metrics, range(1, 6)), events.Ended("paused", cause="requested"))
    stage.store.db.close()
    cli("set", "high", "lr=1e-2", "--at", "15")
    cli("set", "same", "rollout.temperature=0.5", "--at", "15")
    yield cli
    cli.close()


async def test_a_label_has_the_starting_value_and_marks_the_edit(sweep):
    async with opened(sweep.home, size=(160, 40)) as ui:
        await ui.sees("high", "low", "same")
        await ui.press("home", "space", "space", "space", "c")
        await ui.sees("Compare", "train.lr=")
        labels = {line.split()[1]: line for line in ui.text.split("\n") if line.startswith(" ━ ")}
    assert "train.lr=0.03 ✎ 0.01 pending for step 15" in labels["high"]
    assert "train.lr=0.01" in labels["low"] and "✎" not in labels["low"]
    assert "rollout.temperature=1.0 ✎ 0.5 pending for step 15" in labels["same"]


async def test_the_recipe_pane_and_the_edit_form_have_the_value_in_force(sweep):
    async with opened(sweep.home, "a0000001") as ui:
        await ui.sees("step 5/40")
        await ui.type("5/train.lr")
        await ui.sees("0.03  ✎ 0.01 pending for step 15")
        await ui.press("e")
        await ui.sees("train.lr                 0.03", "Pending: train.lr = 0.01")


def test_show_has_the_value_in_force(sweep):
    shown = sweep.json("show", "high")
    assert shown["recipe"]["train"]["lr"] == shown["starting_recipe"]["train"]["lr"] == 0.03
    assert [edit["values"] for edit in shown["pending_edits"]] == [{"train.lr": 0.01}]
