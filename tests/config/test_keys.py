"""Path keys and text keys are found by their types, so a new algorithm or reward edits no loader."""

from typing import Literal

import pytest

from rlctl.config import keys
from rlctl.config.load import recipe_file
from rlctl.config.load.paths import anchor_paths, refuse_urls
from rlctl.fields import Count, DataPaths, FilePath, Table, Text
from tests.support.refusals import refused


class NewType(Table):
    type: Literal["new"]
    rubric: FilePath | None = None
    examples: DataPaths
    title: Text = "untitled"
    rounds: Count = 1


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(keys.TYPED_TABLES["algorithm"], "new", NewType)
    monkeypatch.setitem(keys.TYPED_TABLES["reward"], "new", NewType)


def test_the_paths_of_a_new_type_become_absolute(tmp_path):
    # The algorithm's type is inherited here.
    recipe = {"algorithm": {"rubric": "a.txt", "title": "b"}, "reward": [{"type": "new", "examples": ["c"]}]}
    anchor_paths(recipe, tmp_path)
    assert recipe["algorithm"] == {"rubric": str(tmp_path / "a.txt"), "title": "b"}
    assert recipe["reward"][0]["examples"] == [str(tmp_path / "c")]


def test_a_url_in_a_path_of_a_new_type_is_refused():
    with refused("reward.0.rubric", "s3"):
        refuse_urls({"reward": [{"type": "new", "rubric": "s3://bucket/a.txt"}]})


def test_a_text_key_of_a_new_type_is_set_as_typed():
    recipe = {"algorithm": {"type": "new"}}
    for assignment in ("algorithm.title=1.50", "algorithm.rounds=2"):
        recipe_file.override(recipe, assignment)
    assert recipe["algorithm"] == {"type": "new", "title": "1.50", "rounds": 2}


def test_a_key_that_several_types_have_follows_the_type_of_its_table(tmp_path):
    recipe = {"reward": [{"type": "python", "path": "org/name"}, {"type": "classifier", "path": "org/name"}]}
    anchor_paths(recipe, tmp_path)
    assert [reward["path"] for reward in recipe["reward"]] == [str(tmp_path / "org/name"), "org/name"]
