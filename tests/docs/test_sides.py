"""The page for each other trainer shows that trainer's file beside the recipe that `convert` prints."""

import os

import pytest

from tests.docs import sides


@pytest.mark.parametrize("page", sides.PAGES, ids=lambda page: page.stem)
def test_the_recipe_beside_another_trainers_file_is_the_converters_output(page, tmp_path, monkeypatch):
    tables = page.read_text().count("<table")
    assert len(sides.TABLE.findall(page.read_text())) == tables > 0, "see the layout in tests/docs/sides.py"
    monkeypatch.chdir(tmp_path)
    current = sides.with_current_recipes(page, tmp_path)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        page.write_text(current)
    assert page.read_text() == current, "run this test with UPDATE_SNAPSHOTS=1"
