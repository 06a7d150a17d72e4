"""`hf:` datasets, from a mock hub."""

import pytest
from huggingface_hub import constants

from tests.support.rows import assert_refused, checked, jsonl_text, parquet_bytes

CARD = """---
configs:
- config_name: main
  data_files:
  - split: train
    path: main/train-*
  - split: test
    path: [main/test-*, "extra/**/*.jsonl"]
- config_name: socratic
  data_dir: socratic
- config_name: one
  data_files: "*.jsonl"
---
"""
CARDED = [
    "main/train-00000-of-00002.parquet",
    "main/train-00001-of-00002.parquet",
    "main/test-0.jsonl",
    "extra/a/b.jsonl",
    "socratic/train.jsonl",
    "socratic/dev.jsonl",
    "top [1].jsonl",
]


def files(*names):
    """Each has one row, whose answer is the file's name."""
    rows = {name: [{"question": "q", "answer": name}] for name in names}
    return {name: (parquet_bytes if "parquet" in name else jsonl_text)(rows[name]) for name in names}


def answers(entry, **settings):
    return [answer for _, answer in checked(entry, **settings).read]


@pytest.mark.parametrize(
    ("entry", "read"),
    [
        ("main", CARDED[:2]),
        ("main:test", CARDED[2:4]),
        ("socratic:validation", CARDED[5:6]),
        ("one", CARDED[6:]),
    ],
)
def test_a_config_and_split_are_the_files_that_the_card_says_and_no_others(entry, read, hub):
    hub.push("org/sums", {"README.md": CARD, **files(*CARDED)})
    assert answers(f"hf:org/sums/{entry}") == read
    assert sorted(hub.downloads) == sorted(["README.md", ".gitattributes", *read])


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        (["data/train-00000-of-00001.parquet"], ["data/test-00000-of-00001-ab.parquet"], ["train.jsonl"]),
        (["train/a.jsonl", "train/test.jsonl"], ["my_eval/a.jsonl"], []),
        (["sums_train.jsonl"], ["test2.jsonl"], ["contest.jsonl", "dataset_infos.json"]),
        (["train.parquet"], ["test.parquet"], ["train.jsonl"]),
    ],
)
def test_with_no_card_the_names_tell_and_held_out_rows_are_the_test_split(train, test, others, hub):
    hub.push("org/sums", files(*train, *test, *others))
    assert answers("hf:org/sums") == train
    assert answers("hf:org/sums", eval="hf:org/sums", split="eval") == test


def test_a_split_is_not_cut_down_to_one_kind_of_file(hub):
    hub.push("org/sums", files("train-a.parquet", "train-b.jsonl"))
    assert_refused("hf:org/sums", "data.train", "train-a.parquet", "train-b.jsonl")


def test_a_revision_is_pinned_and_a_second_check_needs_no_network(hub, monkeypatch):
    old, new = (
        hub.push("org/sums", files("a.jsonl"), "refs/convert/parquet"),
        hub.push("org/sums", files("b.jsonl")),
    )
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert checked("hf:org/sums").names == [f"hf:org/sums@{new}/b.jsonl"]
        for revision in (old, "refs/convert/parquet"):
            assert checked(f"hf:org/sums:train@{revision}").names == [f"hf:org/sums@{old}/a.jsonl"]


def test_a_gated_dataset_takes_the_token(hub, monkeypatch):
    hub.push("org/sums", files("a.jsonl"))
    hub.tokens["org/sums"] = "made-up"
    assert_refused("hf:org/sums", "data.train", "GatedRepoError", "HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert answers("hf:org/sums") == ["a.jsonl"]


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ("hf:sums", ["hf:sums", "hf:ORG/NAME"]),
        ("hf:org/none", ["hf:org/none", "RepositoryNotFoundError"]),
        ("hf:org/sums@nope", ["hf:org/sums", "RevisionNotFoundError"]),
        ("hf:org/sums", ["hf:org/sums/CONFIG", "main, socratic, one"]),
        ("hf:org/sums/mian", ["'mian'", "main, socratic, one"]),
        ("hf:org/sums/main:dev", ["'dev'", "hf:org/sums/main:SPLIT", "train, test"]),
        ("hf:org/script", ["hf:org/script", "Parquet"]),
        ("hf:org/odd", ["hf:org/odd", "card"]),
    ],
)
def test_what_the_hub_does_not_have_is_refused_with_what_it_has(entry, named, hub):
    hub.push("org/sums", {"README.md": CARD, **files(*CARDED)})
    hub.push("org/script", {"script.py": "", "dataset_infos.json": "{}"})
    hub.push("org/odd", {"README.md": "---\nconfigs: [a]\n---\n"})
    assert_refused(entry, "data.train", *named)
