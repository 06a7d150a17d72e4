"""The manual keeps up with the product."""

import re
from typing import get_args

import pytest

from rlctl.cli import app
from rlctl.config.recipe import LIVE_KEYS
from rlctl.config.schema.guard import BUILT_IN, Guard
from rlctl.run.events import Cause
from tests.support.manual import ROOT, recipe_page


def commands(parent):
    for name in (name for name in parent if not name.startswith("-")):
        yield from [f"{name} {inner}" for inner in commands(parent[name])] or [name]


COMMANDS = list(commands(app.build()))


def test_the_recipe_reference_is_current():
    assert (ROOT / "docs/reference/recipe.md").read_text() == recipe_page(), "run `make docs`"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_every_flag_is_in_the_manual(command, capsys):
    assert app.run([*command.split(), "--help"]) == 0
    flags = set(re.findall(r"│ \W*(--[a-z-]+)", capsys.readouterr().out)) - {"--json"}
    row, *_ = re.findall(
        rf"^\| `{command}[ `].*", (ROOT / "docs/reference/commands.md").read_text(), re.MULTILINE
    )
    assert [flag for flag in flags if flag not in row] == []


def test_every_metric_of_a_run_is_in_the_manual(rlctl, finished):
    page = (ROOT / "docs/reference/metrics.md").read_text()
    names = {name.removeprefix("eval/") for step in rlctl.json("metrics", finished.id) for name in step}
    general = {name for name in names if not name.startswith(("reward/parts/", "pass@", "majority@"))} - {
        "step",
        "reward",
    }
    assert [name for name in general if f"`{name}`" not in page] == []


def test_a_guard_can_watch_every_metric_of_a_step(rlctl, finished):
    names = {name for step in rlctl.json("metrics", finished.id) for name in step} - {
        "step",
        "time/checkpoint",
    }
    assert {Guard(metric=name, above=0.0).metric for name in names} == names


def test_the_manual_has_every_built_in_guard_cause_and_live_key():
    pages = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md") if page.name != "recipe.md")
    assert [name for name in (*BUILT_IN, *get_args(Cause)[1:], *LIVE_KEYS) if f"`{name}`" not in pages] == []
