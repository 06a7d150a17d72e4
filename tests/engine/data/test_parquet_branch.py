"""The hub's own conversion to Parquet keeps each config in a folder, and has no card that says so."""

import pytest

from tests.support.refusals import assert_names
from tests.support.rows import assert_refused, checked, parquet_bytes

BRANCH = "refs/convert/parquet"
FILES = [
    "main/train/0000.parquet",
    "main/train/0001.parquet",
    "main/test/0000.parquet",
    "main/test_hard/0000.parquet",
    "socratic/train-part0/0000.parquet",
    "socratic/train-part1/0000.parquet",
    "large/partial-train/0000.parquet",
]


def push(hub, names, branch=BRANCH):
    """Each file has one row, whose answer is the file's name."""
    files = {name: parquet_bytes([{"question": "q", "answer": name}]) for name in names}
    return hub.push("org/sums", files, branch)


def answers(entry):
    return [answer for _, answer in checked(entry).read]


@pytest.mark.parametrize(
    ("entry", "read"),
    [
        ("main", FILES[:2]),
        ("main:test", FILES[2:3]),
        ("socratic", FILES[4:6]),
        ("large:partial-train", FILES[6:]),
    ],
)
def test_a_config_and_split_are_one_folder_by_branch_or_by_commit(entry, read, hub):
    commit = push(hub, FILES)
    assert answers(f"hf:org/sums/{entry}@{BRANCH}") == answers(f"hf:org/sums/{entry}@{commit}") == read


def test_several_configs_are_never_merged(hub):
    push(hub, FILES)
    assert_refused(f"hf:org/sums@{BRANCH}", "data.train", "large, main, socratic")


def test_the_default_config_needs_no_name(hub):
    push(hub, ["default/train/0000.parquet", "extended/train/0000.parquet"])
    assert answers(f"hf:org/sums@{BRANCH}") == ["default/train/0000.parquet"]


def test_a_partial_conversion_is_not_taken_for_the_whole_split(hub):
    push(hub, FILES)
    error = assert_refused(f"hf:org/sums/large@{BRANCH}", "data.train")
    assert_names(error.cause, "'train'", "'partial-train'")


def test_the_older_layout_has_a_folder_for_each_config_too(hub):
    push(hub, ["en/sums-train.parquet", "en/sums-test.parquet", "de/sums-train.parquet"])
    assert answers(f"hf:org/sums/en@{BRANCH}") == ["en/sums-train.parquet"]


def test_folders_named_for_splits_are_no_configs(hub):
    push(hub, ["train/a/0000.parquet", "train/b/0000.parquet", "test/a/0000.parquet"], "main")
    assert answers("hf:org/sums") == ["train/a/0000.parquet", "train/b/0000.parquet"]
