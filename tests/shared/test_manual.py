"""The manual keeps up with the product."""

import re

import pytest

from rlctl.cli import app
from tests.support.manual import ROOT, recipe_page

COMMANDS = [name for name in app.app if not name.startswith("-") and name != "daemon"]
COMMANDS += [f"daemon {name}" for name in app.app["daemon"] if not name.startswith("-")]


def test_the_recipe_reference_is_current():
    assert (ROOT / "docs" / "recipe.md").read_text() == recipe_page(), "run `make docs`"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_every_flag_is_in_the_manual(command, capsys):
    assert app.run([*command.split(), "--help"]) == 0
    flags = set(re.findall(r"│ \W*(--[a-z-]+)", capsys.readouterr().out)) - {"--json"}
    row, *_ = re.findall(rf"^\| `{command}[ `].*", (ROOT / "docs" / "commands.md").read_text(), re.MULTILINE)
    assert [flag for flag in flags if flag not in row] == []


def test_every_metric_of_a_run_is_in_the_manual(rlctl, finished):
    page = (ROOT / "docs" / "algorithms.md").read_text()
    names = {name.removeprefix("eval/") for step in rlctl.json("metrics", finished.id) for name in step}
    general = {name for name in names if not name.startswith(("reward/parts/", "pass@"))} - {"step", "reward"}
    assert [name for name in general if f"`{name}`" not in page] == []
