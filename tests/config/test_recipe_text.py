"""Recipes as Windows and word processors save them."""

import pytest

from rlctl.config.load import recipe_file
from tests.support.cli import Cli
from tests.support.recipes import write_rows
from tests.support.refusals import assert_names, refused

RECIPE = '''\
# Größe: “small”
[model]
path = "org/model"

[data]
train = "data/train.jsonl"
system = """
Coûte 5 €.
Say “yes”."""

[[reward]]
type = "python"
path = "code/reward.py"
kwargs = { table = "words.txt" }
'''


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "my.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
        return recipe_file.load(str(tmp_path / "my.toml"))

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_byte_order_mark_and_every_line_ending_give_the_same_recipe(encoding, newline, load, tmp_path):
    data = load(RECIPE.replace("\n", newline).encode(encoding)).data
    assert (data.system, data.train) == ("Coûte 5 €.\nSay “yes”.", [str(tmp_path / "data/train.jsonl")])


@pytest.mark.parametrize(
    ("old", "new", "key", "named"),
    [
        ("data/train", r"data\train", "data.train", r"\t"),
        ("data/train.jsonl", r"my data\new", "data.train", r"\n"),
        ('"data/train.jsonl"', r'["a.jsonl", "my data\b.jsonl"]', "data.train.1", r"\b"),
        ("code/reward", r"code\reward", "reward.0.path", r"\r"),
        ("org/model", r"models\tiny", "model.path", r"\t"),
        ("words.txt", r"lists\nouns.txt", "reward.0.kwargs.table", r"\n"),
        ("[model]", 'extends = "my recipes\\top"\n[model]', "extends", r"\t"),
        ("Coûte", r"Use \boxed{}.", "data.system", r"\b"),
        ("Coûte", r"Use \frac.", "data.system", r"\f"),
        ("Coûte", r"Use \text{cm}.", "data.system", r"\t"),
        ("Coûte", r"Write 2 \times 3.", "data.system", r"\t"),
        ("Coûte", r"Write a \neq b.", "data.system", r"\n"),
        ("Coûte", r"Write a \rightarrow b.", "data.system", r"\r"),
        ("data/train", r"data\u0000/*", "data.train", r"\u0000"),
        ('"data/train.jsonl"', r"'C:\Users\me\train.jsonl'", "data.train", "Windows"),
        ("data/train", "D:/data/train", "data.train", "Windows"),
        ('"python"', '"Python"', "reward.0.type", "'Python'"),
        ('type = "python"', "", "reward.0.type", "math, exact"),
        ("[data]", '[train]\nlr = "1e-5"\n[data]', "train.lr", "quotes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_value_that_would_be_misread_is_refused_by_its_key(old, new, key, named, load):
    with refused(f"my.toml: {key}", named) as caught:
        load(RECIPE.replace(old, new))
    assert caught.value.fix


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("[data]", "[train]\nlr = .5\n[data]", ["line 6", "lr = "]),
        ("[data]", "[train]\nlr = 1.e-5\n[data]", ["line 6", "lr = "]),
        ("data/train", r"data\math", ["line 6", "\\"]),
        ("data/train", r"C:\Users\me\train", ["line 6", "\\"]),
        ('"org/model"', "“org/model”", ["line 3", "org/model"]),
        ('"org/model"', '"org/model”', ["line 3", "org/model"]),
        ('"org/model"', "\u2018org/model\u2019", ["line 3", "org/model"]),
        ('path = "org', 'path\xa0= "org', ["line 3"]),
        ('"org/model"', "org/model  # “mine”", ["line 3", "org/model"]),
        ("# Größe", "```toml\n#", ["line 1", "```toml"]),
        ("[data]", "[data]\nshuffle = False", ["line 6", "False"]),
        ("[data]", "[train]\nlr = 0,001\n[data]", ["line 6", "0,001"]),
        ("[data]", "[train]\nlr = 1e\u20136\n[data]", ["line 6", "1e\u20136"]),
        ("[data]", '[data]\ntrain = "twice.jsonl"', ["line 7", 'train = "data/train.jsonl"']),
        ("[data]", "[train]\nsteps = " + "9" * 5000 + "\n[data]", ["TOML", 5000]),
        ("[data]", "[" + "a." * 2000 + "a]\n[data]", ["nested"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_toml_is_refused_with_its_line(old, new, named, load):
    with refused("my.toml") as caught:
        load(RECIPE.replace(old, new))
    assert caught.value.fix
    assert_names(caught.value.cause, *named)


@pytest.mark.parametrize("path", [r"'data\train.jsonl'", r'"data\\train.jsonl"', r"'.\data\train.jsonl'"])
def test_backslashes_that_reach_a_path_separate_its_folders(path, load, tmp_path):
    assert load(RECIPE.replace('"data/train.jsonl"', path)).data.train == [str(tmp_path / "data/train.jsonl")]


def test_a_file_that_has_a_backslash_in_its_name_is_still_found(load, tmp_path):
    (odd := tmp_path / "data\\train.jsonl").touch()
    assert load(RECIPE.replace('"data/train.jsonl"', r"'data\train.jsonl'")).data.train == [str(odd)]


def test_other_text_keeps_its_escapes_and_backslashes(load):
    recipe = load(RECIPE.replace("Coûte 5 €.", r"a\tb\nc \\boxed{}").replace('"words.txt"', r"'\d+\.txt'"))
    assert recipe.data.system == "a\tb\nc \\boxed{}\nSay “yes”."
    assert recipe.reward[0].kwargs == {"table": r"\d+\.txt"}


def test_a_file_that_is_not_text_is_refused(load):
    with refused("my.toml, line 1", "0x89", "UTF-8"):
        load(b"\x89PNG\x81\x8d")


def test_letters_that_the_locale_lacks_are_written_out(tmp_path):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    (tmp_path / "my.toml").write_text(RECIPE)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/reward.py").write_text("def compute_score(**_): raise ValueError('caf\\xe9')")
    rows = write_rows(tmp_path / "rows.jsonl", [{"response": "a", "answer": "a"}])
    assert r"caf\xe9" in Cli(tmp_path)("grade", tmp_path / "my.toml", rows, env=ascii_only).stdout
