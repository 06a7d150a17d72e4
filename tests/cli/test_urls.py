"""No path takes a URL for a local folder, and no key or argument takes a URL with a password in it."""

import re
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import pytest
from pydantic import BaseModel

import rlctl as package
from rlctl.cli import app
from rlctl.config.load import recipe_file
from rlctl.config.recipe import Recipe
from tests.support.refusals import assert_names, refused

URL = "s3://bucket/x"
WITH_PASSWORD = "s3://name:hu/sh@bucket/x"
TAKE_URLS = {
    *("export DIR", "serve MODEL", "chat MODEL", "Model.path", "Model.base", "Teacher.path", "Data.train"),
    *("Data.eval", "SftWarmup.data", "SelfPlaySettings.seed_tasks", "Rollout.draft_model"),
    *("ClassifierReward.path", "ProcessReward.path", "Checkpoint.mirror"),
}
RECIPE = '[model]\npath = "org/model"\n[data]\ntrain = "builtin:copy"\n[[reward]]\ntype = "exact"\n'
# Text that names no file. A new argument or key must be listed here, or else refuse a URL.
OTHER_ARGUMENTS = """RUN RUNS MORE NAME NAMES NODE HEAD ARGS VALUES
    --set --sweep --after --devices --head --ray --listen --prometheus --name --address ALGORITHM"""
OTHER_KEYS = """name revision .*_key key system .*kwargs engine_args solution_template feedback_template
    process_reward advantage loss step pattern function label separator marker .*url model .*_secret prompt
    options targets group_by class_name metric webhook wandb_.* set secrets tools stop sources
    best_metric"""
COPIED_PROGRAMS = ("agent.command", "tool.command")  # looked up in the run's copy, at the check


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder, in which nothing may appear."""
    (here := tmp_path / "here").mkdir()
    (here / "r.toml").write_text(RECIPE)
    monkeypatch.chdir(here)
    monkeypatch.setenv("RLCTL_HOME", str(tmp_path / "home"))
    yield here
    assert not list(here.glob("*:*"))


def holds(annotation, *kinds):
    if get_origin(annotation) is Literal:
        return False
    return annotation in kinds or any(holds(inner, *kinds) for inner in get_args(annotation))


def path_arguments(command, words=()):
    """A command line for each argument that may be a path, with the URL there and every required argument."""
    arguments = command.assemble_argument_collection() if command.default_command else []
    for tested in arguments:
        if holds(tested.hint, str, Path) and tested.name not in OTHER_ARGUMENTS.split():
            line, title = [*words], " ".join([*words, tested.name])
            url = WITH_PASSWORD if title in TAKE_URLS else URL
            for argument in arguments:
                value = url if argument is tested else {"ALGORITHM": "grpo"}.get(argument.name, "r.toml")
                if argument is tested or argument.required or argument.name == "ALGORITHM":
                    line += [argument.name, value] if argument.name.startswith("-") else [value]
            yield pytest.param(line, tested.name, id=title)
    for name in command:
        if not name.startswith("-"):
            yield from path_arguments(command[name], (*words, name))


def tables_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from tables_in(inner)


def path_keys():
    """A `--set` for each key of each table that may be a path, with the place that its error must name."""
    for name, outer in Recipe.model_fields.items():
        is_list = get_origin(outer.annotation) is list
        for table in tables_in(outer.annotation):
            kind = table.model_fields.get("type")
            typed = f'type = "{get_args(kind.annotation)[0]}", ' if kind else ""
            for key, field in table.model_fields.items():
                is_other = any(re.fullmatch(pattern, key) for pattern in OTHER_KEYS.split())
                is_other = is_other or f"{name}.{key}" in COPIED_PROGRAMS
                if holds(field.annotation, str, Any) and not is_other:
                    url = WITH_PASSWORD if f"{table.__name__}.{key}" in TAKE_URLS else URL
                    value = f'["{url}"]' if get_origin(field.annotation) is list else f'"{url}"'
                    inline = f"{{{typed}{key} = {value}}}"
                    override = f"{name}=[{inline}]" if is_list else f"{name}={inline}"
                    place = f"{name}.0.{key}" if is_list else f"{name}.{key}"
                    yield pytest.param(override, place, id=f"{table.__name__}.{key}")


def test_the_walks_find_the_paths():
    assert {"export DIR", "keys add --file", "daemon start --runs", "submit RECIPE"} <= {
        case.id for case in path_arguments(app.build())
    }
    assert {"Tracking.tensorboard", "RftSettings.cache", "PythonReward.path"} <= {
        case.id for case in path_keys()
    }


@pytest.mark.parametrize(("line", "name"), list(path_arguments(app.build())))
def test_every_path_argument_refuses_a_url(line, name, capsys):
    assert app.run(line) == 2
    message = capsys.readouterr().err.lower()
    assert_names(message, f"{name.lower()}: ", "url", "password" if WITH_PASSWORD in line else "s3://")
    assert "hu/sh" not in message


@pytest.mark.parametrize(("override", "place"), list(path_keys()))
def test_every_path_key_refuses_a_url(override, place):
    with refused(place, "password" if WITH_PASSWORD in override else "s3://") as caught:
        recipe_file.load("r.toml", [override])
    assert caught.value.place == f"--set {place}"


@pytest.mark.parametrize(
    "url",
    [
        "https://hush@h/x",
        "https://h/x?hush",
        "gs://b/x?token=hush",
        "s3:/b/x",
        "HDFS://n/x",
        "simplecache::s3://b/x",
    ],
)
def test_a_bad_inherited_url_is_refused_at_its_file_unless_it_is_replaced(folder, url):
    (folder / "base.toml").write_text(RECIPE.replace("builtin:copy", url))
    (folder / "own.toml").write_text('extends = "base.toml"\n')
    with refused("base.toml: data.train", "URL") as caught:
        recipe_file.load("own.toml")
    assert "hush" not in str(caught.value)
    assert recipe_file.load("own.toml", ["data.train=rows.jsonl"]).data.train == [str(folder / "rows.jsonl")]


@pytest.mark.parametrize(
    "url",
    [
        "hf://datasets/a/b",
        "file:///x",
        "hdfs://me@n:9000/a@1/?.jsonl",
        "hdfs://[::1]:9000/x",
        "https://h:8/x",
    ],
)
def test_the_url_of_data_is_kept_as_it_is(url):
    assert recipe_file.load("r.toml", [f"data.train={url}"]).data.train == [url]


@pytest.mark.parametrize(
    ("override", "place"),
    [
        ("checkpoint.mirror=/mnt/runs", "checkpoint.mirror"),
        ("checkpoint.mirror=memory://runs", "checkpoint.mirror"),
        ("model.path=https://h/model", "model.path"),
        ("checkpoint.save=weights", "checkpoint.mirror"),
        ("env.set.AWS_SECRET_ACCESS_KEY=hush", "env.set.AWS_SECRET_ACCESS_KEY"),
        ("env.set.FSSPEC_S3_SECRET=hush", "env.set.FSSPEC_S3_SECRET"),
        (f"env.set.JUDGE_KEY={'hush' * 5}", "env.set.JUDGE_KEY"),
    ],
)
def test_a_mirror_that_would_fail_or_hold_a_secret_is_refused(override, place):
    with refused(place) as caught:
        recipe_file.load("r.toml", [f"checkpoint.mirror={URL}", override])
    assert "hush" not in str(caught.value)


def test_extends_refuses_a_url_without_repeating_its_token(folder):
    (folder / "own.toml").write_text('extends = "https://example.invalid/base.toml?token=hush"\n')
    with refused("own.toml: extends", "https://") as caught:
        recipe_file.load("own.toml")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(("key", "prefix"), [("tracking.tensorboard", "hf:"), ("data.train", "run:")])
def test_rlctls_own_prefixes_are_refused_where_they_mean_nothing(key, prefix):
    with refused(f"--set {key}", prefix):
        recipe_file.load("r.toml", [f"{key}={prefix}org/name"])


def test_a_local_name_with_a_colon_is_a_path(folder):
    loaded = recipe_file.load("r.toml", ['data.train=["12:30/a.jsonl", "v1:final.jsonl", "./s3:/a.jsonl"]'])
    names = ["12:30/a.jsonl", "v1:final.jsonl", "s3:/a.jsonl"]
    assert loaded.data.train == [str(folder / name) for name in names]


@pytest.mark.parametrize("url", [URL, Path(URL)])
def test_the_python_client_refuses_a_url(url):
    with refused((), "s3://"):
        package.submit(url)
    with refused("tracking.tensorboard", "s3://"):
        package.submit("r.toml", set={"tracking.tensorboard": url})


@pytest.mark.parametrize("variable", ["RLCTL_HOME", "RLCTL_KEY"])
def test_a_variable_that_names_a_path_refuses_a_url(variable, monkeypatch, capsys):
    monkeypatch.setenv(variable, URL)
    assert app.run(["daemon", "status"]) == 2
    assert_names(capsys.readouterr().err, f"{variable}: ", "URL", "s3://")


def test_the_folder_for_runs_refuses_a_url(rlctl, folder):
    rlctl.refuses(
        "submit", folder / "r.toml", at="RLCTL_RUNS", naming=["URL", "s3://"], env={"RLCTL_RUNS": URL}
    )


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("verl actor_rollout_ref.model.path=m data.train_files=hdfs://n/a.parquet", "data.train_files"),
        ("verl actor_rollout_ref.model.path=hdfs://n/m data.train_files=a", "actor_rollout_ref.model.path"),
        (
            "miles --hf-checkpoint m --prompt-data hdfs://n/a --rollout-batch-size 2 --num-rollout 2 "
            "--rollout-max-response-len 8 --rm-type math --n-samples-per-prompt 2",
            "--prompt-data",
        ),
    ],
)
def test_a_conversion_keeps_a_url_and_refuses_a_password_by_its_flag(line, flag, capsys):
    assert app.run(["convert", *line.split()]) == 0
    assert '"hdfs://n/' in capsys.readouterr().out
    assert app.run(["convert", *line.replace("//n", "//me:hush@n").split()]) == 2
    printed = "".join(capsys.readouterr())
    assert re.search(rf"{flag}: .*password", printed) and "hush" not in printed
