"""Arguments as people paste them, and the command itself."""

import json
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.keys import REWARD_TYPES, TABLES, TOOL_TYPES
from rlctl.config.load import recipe_file
from rlctl.errors import BadInput
from tests.convert.test_miles import LEAST
from tests.convert.test_verl import GRPO, among, converted
from tests.docs.pages import prose
from tests.support import launches
from tests.support.launches import ACTOR, MODEL, ROLLOUT
from tests.support.manual import ROOT
from tests.support.refusals import assert_names, refused

OWN = "reward.custom_reward_function"
LAUNCHES = [
    ("verl", launches.code_with_tools()),
    ("verl", launches.distillation()),
    ("miles", launches.arithmetic(exact=True)),
    ("miles", launches.arithmetic(exact=False)),
]


def rlctl(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "rlctl", "convert", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    lines = done.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    assert "pydantic" in imported and not {"torch", "ray"} & imported
    return done.returncode, done.stdout, [line for line in lines if not line.startswith("import time:")]


def test_the_recipe_goes_to_stdout_and_the_flags_not_needed_to_stderr(tmp_path):
    status, out, notes = rlctl("miles", *launches.arithmetic(exact=True))
    (tmp_path / "my.toml").write_text(out)
    assert (status, recipe_file.load(str(tmp_path / "my.toml")).train.betas) == (0, [0.9, 0.98])
    (optimizer,) = (line for line in notes if line.startswith("not needed: --optimizer:"))
    assert_names(optimizer, "AdamW")


def test_every_refused_flag_is_named_at_once_with_status_2_and_no_recipe():
    bad = (
        f"{ROLLOUT}.ignore_eos=True",
        "data.train_max_samples=9",
        f"{ACTOR}.entropy_coef=0",
        f"{ACTOR}.optim.lr=-1",
    )
    status, out, notes = rlctl("verl", *GRPO, *bad)
    reasons = dict(line.strip().split(": ", 1) for line in notes if line.startswith("  "))
    assert (status, out, set(reasons)) == (2, "", {flag.partition("=")[0] for flag in bad})
    assert_names(reasons[f"{ACTOR}.entropy_coef"], f"{ACTOR}.entropy_coeff")


@pytest.mark.parametrize(("tool", "arguments"), LAUNCHES)
def test_each_flag_of_a_whole_launch_is_in_a_comment_or_listed_and_never_both(tool, arguments):
    result = launches.converted(tool, *arguments)
    cited = set(re.findall(r"[\w.-]+", " ".join(re.findall(r"  # (.*)", result.text))))
    names = [word.lstrip("+").partition("=")[0] for word in arguments if "=" in word or word[:2] == "--"]
    for name in names:
        places = (
            any(f"{item}.".startswith(f"{name}.") for item in some) for some in (cited, result.unneeded)
        )
        assert sum(places) == 1, name


def test_the_launches_have_the_settings_of_the_recipes_that_were_written_from_them(tmp_path):
    keys = {
        "algorithm": "type estimator clip_low clip_high aggregation kl_coef kl_estimator kl_in entropy_coef",
        "rollout": "prompts_per_step samples_per_prompt max_response_tokens temperature",
        "train": "steps epochs updates_per_step lr betas eps weight_decay schedule",
        "data": "shuffle",
    }
    for shipped, (tool, arguments) in zip(
        ("code-tools", "agent-distill", "gsm8k-grpo"), LAUNCHES, strict=False
    ):
        (tmp_path / "my.toml").write_text(launches.converted(tool, *arguments).text)
        ours, theirs = (recipe_file.load(item).model_dump() for item in (str(tmp_path / "my.toml"), shipped))
        for table, names in keys.items():
            assert among(ours[table], names.split()) == among(theirs[table], names.split())


# What Hydra 1.3 makes of each.
@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("1e-6", 1e-6), ("1_000", 1000), ("-.5", -0.5), ("007", "007"), ("1.2.3", "1.2.3"), ("no", "no")),
        *(("TRUE", True), ("false", False), ("'True'", "True"), ('"a, b"', "a, b"), ("a b", "a b")),
        *(
            ("[]", []),
            ("[a, 'b,c' ,[1]]", ["a", "b,c", [1]]),
            ("{a:1, b: {c: [x]}}", {"a": 1, "b": {"c": ["x"]}}),
        ),
        *((r"'it\'s'", "it's"), (r"'\d+\\'", "\\d+\\"), (r"a\,b", "a,b"), ("http://h:1/x", "http://h:1/x")),
        *(("{a.b: 1}", {"a.b": 1}), ("'Answer: $X'", "Answer: $X"), (r"a\ ", "a "), ("", "")),
    ],
)
def test_values_are_read_as_hydra_reads_them(text, value):
    loaded = converted(f"{OWN}.path=r.py", f"+{OWN}.reward_kwargs.x={text}").keys["reward.0.kwargs"]["x"]
    assert json.dumps(loaded) == json.dumps(value)


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        (["+data.seed=1", "++data.seed=2"], {"seed": 2}),
        (["data.seed=1", "data.seed=null"], {"seed": None}),
        (["data.seed=1", "~data.seed", "+mine=1", "~mine", "~trainer.logger"], {"seed": None}),
        (["data.seed=[1", "data.seed=3"], {"seed": 3}),
        (["data={seed: 4, shuffle: false}", "data.seed=5"], {"seed": 5, "data.shuffle": False}),
        (["data.train_files=['a b.parquet', \"c.parquet\"]"], {"data.train": ["a b.parquet", "c.parquet"]}),
        (["trainer.experiment_name=1e5", f"{MODEL}.path=1.50"], {"name": "1e5", "model.path": "1.50"}),
        (["", "\\", " data.seed=6\r", "$@", "trainer.default_local_dir=$HOME/out"], {"seed": 6}),
        (["--config-path", "config", "--config-name='ppo_trainer.yaml'", "hydra.run.dir=."], {"seed": None}),
    ],
)
def test_overrides_add_delete_merge_and_repeat(words, wanted):
    assert among(converted(*words).keys, wanted) == wanted


@pytest.mark.parametrize(
    ("word", "named"),
    [
        (f"{MODEL}.path=$MODEL", ["variable"]),
        ("data.train_files=[${DATA}/a.parquet]", ["variable"]),
        ("data.train_batch_size=${data.gen_batch_size}", ["variable"]),
        (f"{MODEL}.path=", ["empty"]),
        (f"{ACTOR}.optim.lr=", ["empty"]),
        (f"{ACTOR}.optim.lr=1e-6,2e-6", ["--sweep"]),
        ("data.train_files=[a,b", ["bracket"]),
        ("data.train_files='a", ["quote"]),
        ("data.train_files=" + "[" * 5000, [20]),
        ("${MORE[@]}", ["KEY=VALUE"]),
        ("--multirun", ["KEY=VALUE"]),
        ("+trainer.my_own=null", ["know"]),
    ],
)
def test_a_word_that_could_be_misread_is_refused(word, named):
    reasons = launches.refused("verl", *GRPO, word)
    assert_names(reasons[word.lstrip("+").partition("=")[0]], *named)


@pytest.mark.parametrize(
    ("tool", "launcher", "flags"),
    [
        ("verl", "python3 -m verl.trainer.main_ppo", GRPO),
        ("verl", "KEY=open-sesame /env/bin/python3.12 -u -m verl.trainer.main_ppo", GRPO),
        ("miles", "ray job submit --no-wait -- python3 /miles/train.py", LEAST.split()),
        ("miles", "train.py", LEAST.split()),
    ],
)
def test_the_launcher_may_come_first_and_the_whole_line_may_be_one_argument(tool, launcher, flags):
    plain = launches.converted(tool, *flags).text
    line = " \\\n  ".join([launcher, *map(shlex.quote, flags)])
    for result in (launches.converted(tool, *launcher.split(), *flags), launches.converted(tool, line)):
        assert result.text == plain and "open-sesame" not in result.told


def test_another_program_is_refused_and_a_script_is_never_run(tmp_path):
    assert list(launches.refused("miles", "python", "train_async.py", *LEAST.split())) == ["train_async.py"]
    script, mark = tmp_path / "run.sh", tmp_path / "ran"
    script.write_text(f"#!/bin/sh\ntouch {mark}\n")
    script.chmod(0o755)
    with refused("convert verl", "script", "rlctl convert verl"):
        launches.converted("verl", script)
    assert launches.refused("verl", *GRPO, f"{MODEL}.path=$({script})") and not mark.exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["a=1"] * 2001, 2000),
        (["a=" + "x" * 2**18], "256 KiB"),
        (["a={" + ",".join(f"k{n}:1" for n in range(2100)) + "}"], 2000),
        (["a=\udcff"], "UTF-8"),
        (["a='"], "quote"),
    ],
)
def test_what_is_too_large_or_no_text_is_refused(arguments, named):
    with refused("convert verl", named):
        launches.converted("verl", *arguments)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*"\"'\n\r#[]=\x1b\x7f\x9b\u202e\u2028\\漢😀 a", "[env]", '"""']), min_size=1)
)
def test_any_text_stays_text_in_the_recipe_and_on_the_terminal(pieces):
    text = f"a{''.join(pieces)}z"
    kwargs = "--apply-chat-template", "--apply-chat-template-kwargs", json.dumps({text: text})
    more = "--hf-checkpoint", text, "--wandb-group", text, f"--log-{text.replace('=', '')}", *kwargs
    result = launches.converted("miles", *LEAST.split(), *more)
    assert (result.keys["model.path"], result.keys["data.template_kwargs"]) == (text, {text: text})
    assert "env" not in tomllib.loads(result.text)
    assert (result.text + result.told).replace("\n", "").isprintable()
    assert all(line.startswith(("not needed: ", "differs: ")) for line in result.told.splitlines())


VALUES = [
    "",
    "0",
    "-1",
    "1",
    "3",
    "0.5",
    "1e400",
    "9" * 40,
    "null",
    "True",
    "x",
    "[]",
    "[1,[2]]",
    "{a:1}",
    "$X",
]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from(LAUNCHES), st.data())
def test_any_value_of_any_flag_gives_a_valid_recipe_or_a_refusal(launch, data):
    tool, arguments = launch
    names = [word.partition("=")[0] for word in arguments if "=" in word or word.startswith("--")]
    changes = data.draw(st.lists(st.tuples(st.sampled_from(names), st.sampled_from(VALUES)), max_size=2))
    try:
        text = launches.converted(tool, *arguments, *map("=".join, changes)).text
    except BadInput as error:
        assert error.place == f"convert {tool}" and launches.reasons_of(error)
    else:
        recipe_file.validate(tomllib.loads(text), "converted")


def test_the_keys_in_the_manuals_page_exist():
    tables = {name: [table] for name, table in TABLES.items()}
    for name, types in (("algorithm", ALGORITHM_TYPES), ("reward", REWARD_TYPES), ("tool", TOOL_TYPES)):
        tables[name] = types.values()
    known = {f"{name}.{key}" for name in tables for table in tables[name] for key in table.model_fields}
    known |= {f"teacher.{key}" for key in recipe_file.load("agent-distill").teacher[0].model_dump()}
    page = "".join(
        prose(ROOT / f"docs/guides/{name}.md")
        for name in ("migrating", "from-verl", "from-miles", "from-swift")
    )
    # A table's second column is the recipe's. The first is the other trainer's, and has look-alikes.
    ours = re.sub(r"(?m)^\|[^|]*", "", page)
    named = {re.sub(r"\.\d\.", ".", key) for key in re.findall(r"(?:`|--set )([a-z]+\.[\w.]+)[` =]", ours)}
    verls = {"actor.optim", "model.lora", "data.truncation", "data.filter_overlong_prompts", "data.image_key"}
    assert len(named) > 60 and named - known == verls


def test_the_commands_in_the_manuals_page_convert():
    block = re.search(r"(?s)```bash\n(.*?)```", (ROOT / "docs/guides/migrating.md").read_text())[1]
    commands = [shlex.split(line)[2:-2] for line in block.replace("\\\n", "").splitlines()]
    assert [launches.converted(*words).keys["rollout.samples_per_prompt"] for words in commands] == [8]
