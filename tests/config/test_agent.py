"""The `[agent]` table: its rules and notes, its folder, and the files that a run copies from it."""

import os

import pytest

from rlctl.config.load import recipe_file
from rlctl.config.validate.notes import recipe_notes
from rlctl.run import agent_files, code
from rlctl.run.plan import shareable
from rlctl.system.environment import Environment
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names, refused

COMMAND = {"command": ["python", "agent.py", "index.bin"]}
REWARD = [{"type": "agent"}]


def load(folder, *overrides, **tables):
    path = write_recipe(folder, "org/model", **{"agent": COMMAND, "reward": REWARD} | tables)
    return recipe_file.load(str(path), overrides)


@pytest.mark.parametrize(
    ("tables", "place", "named"),
    [
        ({"agent": COMMAND | {"path": "agent.py"}}, "agent.path", ["agent.command"]),
        ({"agent": {"function": "solve"}}, "agent", ["command", "path"]),
        ({"agent": None}, "reward", ["[agent]"]),
        ({"tool": [{"type": "code"}]}, "tool", ["agent"]),
        ({"algorithm": {"type": "sdpo"}}, "agent", ["sdpo", "grpo", "ppo", "rft", "distill", "eval"]),
        ({"algorithm": {"type": "rft", "method": "dpo"}}, "algorithm.method", ["agent"]),
        ({"plugin": {"path": "a.py", "step": "step"}}, "plugin.step", ["agent"]),
        ({"rollout": {"stop": "END"}}, "rollout.stop", ["agent"]),
    ],
)
def test_a_recipe_that_could_not_run_its_agent_is_refused(tables, place, named, tmp_path):
    with refused(place, *named):
        load(tmp_path, **tables)


def test_keys_and_a_reward_without_effect_get_a_note(tmp_path):
    assert not recipe_notes(load(tmp_path))
    recipe = load(tmp_path, "agent.function=solve", "data.system=Hi", reward=[{"type": "math"}])
    assert_names("\n".join(recipe_notes(recipe)), "agent.function", "data.system", 'type = "agent"')


def test_a_commands_folder_is_that_of_the_recipe_that_sets_it(tmp_path):
    load(tmp_path / "base")

    def child(text, *overrides):
        (tmp_path / "child.toml").write_text(f'extends = "base/recipe.toml"\n{text}')
        return recipe_file.load(str(tmp_path / "child.toml"), overrides).agent

    assert child("agent.max_calls = 2", "agent.command.1=other.py").source == tmp_path / "base"
    assert child('agent.command = ["./run.sh"]').source == tmp_path
    assert child('agent.folder = "src"').source == tmp_path / "src"
    function = child('agent.path = "mine/agent.py"')
    assert (function.source, function.command) == (tmp_path / "mine", [])


def test_the_copy_has_code_and_small_text_but_nothing_hidden_generated_or_large(tmp_path):
    copied = {"agent.py", "index.bin", "run.sh", "kit/tool.js", "kit/prompts/system.md", "bin/search"}
    left = {".env", ".git/a.py", "env/pyvenv.cfg", "env/a.py", "node_modules/a.js", "other.bin", "big.jsonl"}
    left |= {"runs/a/plan.json", "runs/a/code/1/a.py", "model/config.json", "model/model.safetensors"}
    source, copy = tmp_path / "source", tmp_path / "copy"
    for name in copied | left:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text("#!/bin/sh" if name in ("run.sh", "bin/search") else "text")
    (source / "bin/search").chmod(0o700)
    (source / "kit/loop").symlink_to(source)
    os.truncate(source / "big.jsonl", 2**20 + 1)
    table = load(source, reward=[{"type": "python", "path": "agent.py"}]).model_dump()
    collected = code.collect([table])
    code.unpack(collected, table, copy)
    files = {str(path.relative_to(copy / "agent")) for path in copy.glob("agent/**/*") if path.is_file()}
    assert files == copied | {"recipe.toml", "reward.py", "rows.jsonl"}
    assert {name for name in files if os.access(copy / "agent" / name, os.X_OK)} == {"run.sh", "bin/search"}
    assert code.stored(table, copy) == collected


def test_a_folder_that_is_too_large_or_absent_is_refused(tmp_path, monkeypatch):
    table = load(tmp_path).model_dump()
    with refused("agent.folder", "absent"):
        code.collect([load(tmp_path, f"agent.folder={tmp_path}/absent").model_dump()])
    (tmp_path / "index.bin").touch()
    os.truncate(tmp_path / "index.bin", 2**26 + 1)
    with refused("agent.folder", "64 MiB"):
        code.collect([table])
    monkeypatch.setattr(agent_files, "MAX_ENTRIES", 1)
    (tmp_path / "index.bin").unlink()
    with refused("agent.folder", "too many"):
        code.collect([table])


@pytest.mark.parametrize("name", ["../outside.txt", "kit/../../outside.txt", ""])
def test_a_sent_file_cannot_leave_the_copy(name, tmp_path):
    table = load(tmp_path).model_dump()
    with refused("agent", repr(name)):
        code.unpack({key: {name: b""} for key in code.collect([table])}, table, tmp_path / "copy")


def test_others_do_not_see_a_commands_arguments(tmp_path):
    assert "index.bin" not in str(shareable(load(tmp_path).model_dump()))


def test_a_shell_can_ask_for_tracing_but_its_keys_stay_behind(monkeypatch):
    asked = {"OPENAI_AGENTS_DISABLE_TRACING": "0", "LANGSMITH_TRACING": "true"}
    for name, value in (asked | {"LANGSMITH_API_KEY": "secret"}).items():
        monkeypatch.setenv(name, value)
    variables = Environment.capture({}, []).variables
    assert asked.items() <= variables.items() and "LANGSMITH_API_KEY" not in variables
