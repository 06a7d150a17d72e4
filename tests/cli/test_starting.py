"""`init`, `recipes` and `schema`."""

import errno
import json
import os
import tomllib

import jsonschema
import pytest

from rlctl.cli import app
from rlctl.config import json_schema
from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.load import recipe_file
from rlctl.config.validate.notes import recipe_notes
from rlctl.errors import BadInput
from tests.support import local
from tests.support.manual import ROOT
from tests.support.recipes import write_rows
from tests.support.refusals import assert_names

SHIPPED = {path.stem: path for path in sorted((ROOT / "recipes").glob("*.toml"))}
SMALLEST = 'model.path = "org/model"\ndata.train = "rows.jsonl"\nreward = [{ type = "math" }]\n'


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    def command(*arguments, status=0):
        assert app.run(list(arguments)) == status
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return command


@pytest.fixture(scope="module")
def editor():
    """What an editor that has the schema would mark in a text."""
    schema = json_schema.schema()
    validator = jsonschema.validators.validator_for(schema, default=None)(schema)
    return lambda text: [error.message for error in validator.iter_errors(tomllib.loads(text))]


@pytest.mark.parametrize("algorithm", ALGORITHM_TYPES)
def test_init_writes_a_short_commented_recipe_that_passes_the_checks(
    algorithm, command, editor, tmp_path, model_of
):
    assert command("init", algorithm).out == f"{algorithm}.toml\n"
    lines = (text := (path := tmp_path / f"{algorithm}.toml").read_text()).splitlines()
    assert len(lines) < 60
    assert all(lines[n - 1].startswith("# ") for n, line in enumerate(lines) if line[:1].isalpha())
    assert editor(text) == []
    assert recipe_notes(recipe_file.load(str(path))) == []

    write_rows(
        tmp_path / "pairs.jsonl", [{"prompt": f"{n}?", "chosen": "a", "rejected": "b"} for n in range(8)]
    )
    models = [
        f"model.path={model_of('qwen3')}",
        *[f"teacher.0.path={model_of('llama')}"] * (algorithm == "distill"),
    ]
    assert local.plan_of(path, *models).recipe.algorithm.type == algorithm


def test_init_never_overwrites(command, tmp_path):
    (tmp_path / "grpo.toml").write_text("mine")
    (tmp_path / "link.toml").symlink_to("nowhere.toml")
    assert_names(command("init", status=2).err, "grpo.toml: ", "rlctl init grpo")
    assert_names(command("init", "sft", "link.toml", status=2).err, "link.toml: ", "rlctl init sft")
    assert_names(
        command("init", "sft", "no/folder.toml", status=2).err, "no/folder.toml: ", os.strerror(errno.ENOENT)
    )
    assert "selfplay" in command("init", "kto", status=2).err
    command("init", "grpo", "other one.toml")
    assert (tmp_path / "grpo.toml").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["grpo.toml", "link.toml", "other one.toml"]


def test_convert_gets_the_other_tools_arguments_as_they_are(command, monkeypatch):
    def refuse(words):
        raise BadInput("given", json.dumps(words))

    monkeypatch.setattr("rlctl.convert.miles.recipe.convert", refuse)
    words = ["--lr", "-1", "-h", "--version", "--", "--help", "--args=[1]", "", '["a"]', "+a.b=c d"]
    assert json.dumps(words) in command("convert", "miles", *words, status=2).err
    assert json.dumps(words) in command("convert", "miles", "--", *words, status=2).err
    assert "Usage: rlctl convert miles" in command("convert", "miles", "--help").out


def test_recipes_lists_every_shipped_one(command):
    listed = {item["name"]: item for item in json.loads(command("recipes", "--json").out)}
    assert listed.keys() == SHIPPED.keys()
    assert {name for name in listed if listed[name]["laptop"]} == {
        name for name in SHIPPED if name == "quickstart" or name.endswith("-demo")
    }
    header, *rows = command("recipes").out.splitlines()
    assert header.split() == ["name", "algorithm", "laptop", "summary"]
    assert f"math-rft rft no {listed['math-rft']['summary']}" in [" ".join(row.split()) for row in rows]
    assert "quickstart" in command("recipes", "../pyproject", status=2).err


def test_a_shipped_agent_is_found_beside_its_recipe_and_can_be_printed(command):
    agent = ROOT / "recipes" / "agent_demo.py"
    assert agent.samefile(recipe_file.load("agent-demo").agent.path)
    assert command("recipes", "agent_demo.py").out == agent.read_text()


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_recipe_is_printed_whole_and_is_valid(name, command, editor, tmp_path):
    text, shown = command("recipes", name).out, json.loads(command("recipes", name, "--json").out)
    assert text == shown["text"] == SHIPPED[name].read_text()
    assert shown["summary"].endswith(".") and len(shown["summary"]) <= 72
    assert editor(text) == []
    (tmp_path / "copy.toml").write_text(text)
    assert recipe_file.load("copy.toml").algorithm.type == shown["algorithm"]


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        (SMALLEST, True),
        (SMALLEST + 'data.eval = ["a.jsonl", "b.jsonl"]\ntrain.offload = "optimizer"', True),
        (SMALLEST + "algorithm.kl_coef = 1", True),
        (SMALLEST + "data.weights = [2]", True),
        (SMALLEST + "data.weights = 2", False),
        (SMALLEST + 'data.eval = { a = "a.jsonl", b = ["b.jsonl"] }\nrollout.stop = "END"', True),
        (SMALLEST + "data.eval = { a = 1 }", False),
        (SMALLEST + 'algorithm = { type = "rft", outcome_threshold = 0.5 }', True),
        (SMALLEST + 'guard = [{ name = "entropy-collapse", action = "off" }]', True),
        (SMALLEST + 'env.set.NCCL_DEBUG = "WARN"', True),
        ('extends = "quickstart"', True),
        ('extends = "rft-demo"\nalgorithm.rounds = 2\nmodel.dtype = "float32"', True),
        ('extends = "quickstart"\ntrain.lrr = 0.1', False),
        ('extends = "quickstart"\nalgorithm.kl_cof = 0.1', False),
        ('extends = "quickstart"\nreward = [{ weight = 1.0 }]', False),
        ("extends = 3", False),
        ('data.train = "rows.jsonl"', False),
        (SMALLEST.replace("model.path", "model.revision"), False),
        (SMALLEST.replace('"math"', '"python"'), False),
        (SMALLEST.replace('"math"', '"math", wieght = 2.0'), False),
        (SMALLEST + "trian.lr = 0.1", False),
        (SMALLEST + "train.steps = 0", False),
        (SMALLEST + 'train.lr = "0.1"', False),
        (SMALLEST + 'train.offload = "weights"', False),
        (SMALLEST + "algorithm.rounds = 2", False),
        (SMALLEST + 'algorithm = { type = "sft", beta = 0.1 }', False),
        (SMALLEST + 'algorithm.type = "kto"', False),
        (SMALLEST + 'guard = [{ name = "mine", above = 1.0 }]', False),
        (SMALLEST + 'env.set."NO GOOD" = "1"', False),
    ],
    ids=lambda value: str(value).removeprefix(SMALLEST)[-50:],
)
def test_the_schema_and_rlctl_agree(text, is_valid, editor, tmp_path):
    assert (editor(text) == []) == is_valid
    (path := tmp_path / "my.toml").write_text(text)
    if is_valid:
        recipe_file.load(str(path))
    else:
        with pytest.raises(BadInput):
            recipe_file.load(str(path))


def test_the_schema_is_well_formed_and_describes_every_key(command):
    schema = json.loads(text := command("schema").out)
    jsonschema.Draft7Validator.check_schema(schema)
    tables = schema["definitions"]
    keys = {f"{name}.{key}": item for name in tables for key, item in tables[name]["properties"].items()}
    assert [key for key in keys if not keys[key].get("description")] == []
    assert (keys["Train.lr"]["description"], keys["Train.lr"]["default"]) == (
        "AdamW's peak learning rate.",
        1e-6,
    )
    assert '"null"' not in text and ": null" not in text
