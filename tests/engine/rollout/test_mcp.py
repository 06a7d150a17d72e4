"""The tools of a real MCP server, on its standard streams and over HTTP."""

import asyncio
import shutil
import subprocess
import sys

import psutil
import pytest

from rlctl.engine.chat.tool_calls import Call
from rlctl.engine.rollout.tools.mcp_results import tool_result
from rlctl.engine.rollout.tools.toolbox import EpisodeError
from rlctl.system.environment import python
from tests.support import local
from tests.support.cli import is_gone, until
from tests.support.dialogues import Family, chatml, evaluate, evaluation_recipe, make_family_model
from tests.support.plays import call
from tests.support.refusals import refused
from tests.support.tool_servers import FOLDER, dead_address, episode, listening, toolbox_of

KEY = "key-of-the-notes-server"
PROGRAM = {"type": "mcp", "command": [sys.executable, "mcp_notes.py"]}


@pytest.fixture(scope="module")
def url():
    with listening("mcp_notes.py") as address:
        yield f"{address}/mcp"


@pytest.fixture
def remote(url, monkeypatch):
    monkeypatch.setenv("NOTES_KEY", KEY)
    return {"type": "mcp", "url": url, "key_secret": "NOTES_KEY"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    return folder, make_family_model(folder, Family(chatml()))


@pytest.fixture
def recipe_of(model, tmp_path):
    (tmp_path / "model").symlink_to(model[0])
    shutil.copy(FOLDER / "mcp_notes.py", tmp_path)
    return lambda tool, count=1, **tables: evaluation_recipe(tmp_path, [tool], count, **tables)


def test_each_episode_of_a_run_has_its_own_copy_of_a_servers_program(recipe_of, model, monkeypatch, tmp_path):
    def attempt_without_the_file(folder, attempt=local.attempt):
        (tmp_path / "mcp_notes.py").unlink()
        return attempt(folder)

    monkeypatch.setattr(local, "attempt", attempt_without_the_file)
    episodes = [[*(f"{call('note', text=text)}</s>" for text in texts), "12</s>"] for texts in ("ab", "c")]
    recipe = recipe_of(
        PROGRAM, 2, episode={"max_processes": 1}
    )  # so the second reuses the first one's folder
    samples = evaluate(recipe, monkeypatch, model[1], *episodes)
    assert [[seen.texts for seen in one.observations] for one in samples] == [[["a"], ["a b"]], [["c"]]]
    assert [sample.reward for sample in samples] == [1, 1]


def test_a_run_calls_the_chosen_tools_of_a_server_over_http(remote, recipe_of, model, monkeypatch):
    recipe = recipe_of(remote | {"tools": ["note", "measure"]})
    turns = [f"{call('measure')}{call('spawn')}</s>", "12</s>"]
    (sample,) = evaluate(recipe, monkeypatch, model[1], turns)
    assert "Keep a note." in sample.prompt and "spawn" not in sample.prompt
    measured, unknown = sample.observations[0].texts
    assert measured == '{"width": 3}' and unknown.startswith("Error: there is no tool 'spawn'")


async def test_errors_and_timeouts_go_to_the_model_and_an_image_is_the_episodes_error(remote, tmp_path):
    async with toolbox_of(tmp_path, remote) as toolbox:
        assert list(toolbox.owners) == ["note", "measure", "draw", "spawn", "misbehave"]  # on three pages
        with episode(toolbox) as tools:
            for arguments, cause in (
                ({"how": "raise"}, "<NOTES_KEY> is refused"),
                ({}, "how"),
                ({"how": "\ud800"}, "JSON"),
            ):
                result = await tools.call(Call("misbehave", arguments))
                assert result.startswith("Error:") and cause in result
            toolbox.hosts[0].settings.timeout_seconds = 0.1
            assert await tools.call(Call("misbehave", {"how": "hang"})) == "Error: no answer within 0.1 s"
            toolbox.hosts[0].settings.timeout_seconds = 60
            assert tools.counts == {"tools/calls": 4, "tools/errors": 4, "tools/timeouts": 1}
            with pytest.raises(EpisodeError, match="image"):
                await tools.call(Call("draw", {}))


async def test_a_server_that_rejects_the_handshake_is_spoken_to_in_the_newer_protocol(remote, tmp_path):
    async with toolbox_of(tmp_path, remote | {"url": f"{remote['url']}?no-handshake"}) as toolbox:
        with episode(toolbox) as tools:
            assert await tools.call(Call("measure", {})) == '{"width": 3}'


async def test_a_server_that_refuses_the_key_in_a_run_is_the_episodes_error(remote, tmp_path, monkeypatch):
    async with toolbox_of(tmp_path, remote) as toolbox:
        monkeypatch.setenv("NOTES_KEY", "expired")
        with episode(toolbox) as tools, pytest.raises(EpisodeError, match="401"):
            await tools.call(Call("measure", {}))


@pytest.mark.parametrize(
    ("keys", "place", "values"),
    [
        ({"tools": ["paint"]}, "tool.0.tools", ["'paint'", "draw"]),
        ({"key_secret": "UNSET_KEY"}, "tool.0.key_secret", ["UNSET_KEY"]),
        ({"key_secret": "WRONG_KEY"}, "tool.0", [401]),
    ],
)
async def test_a_table_that_does_not_fit_its_server_is_refused(
    keys, place, values, remote, tmp_path, monkeypatch
):
    monkeypatch.setenv("WRONG_KEY", "wrong")
    with refused(place, *values):
        async with toolbox_of(tmp_path, remote | keys):
            pass


def test_a_server_that_is_dead_or_exits_is_refused_at_the_check(recipe_of):
    with dead_address() as address, refused(("tool.0", address), "no connection"):
        local.stage(recipe_of({"type": "mcp", "url": address}))
    with refused(("tool.0", "exit"), "no connection"):
        local.stage(recipe_of({"type": "mcp", "command": ["sh", "-c", "exit"]}))
    with refused("tool.0.command", "'no-such-server'"):
        local.stage(recipe_of({"type": "mcp", "command": ["no-such-server"]}))


async def test_a_program_that_exits_takes_its_children_along_and_leaves_its_stderr_in_the_log(tmp_path):
    shutil.copy(FOLDER / "mcp_notes.py", tmp_path)
    async with toolbox_of(tmp_path, PROGRAM) as toolbox:
        with episode(toolbox) as tools:
            processes = [psutil.Process(int(pid)) for pid in (await tools.call(Call("spawn", {}))).split()]
            await tools.call(Call("note", {"text": "milk"}))
            with pytest.raises(EpisodeError, match="gone"):
                await tools.call(Call("misbehave", {"how": "exit"}))
        await asyncio.to_thread(until, lambda: all(map(is_gone, processes)))
    assert "noted milk" in (tmp_path / "tools.log").read_text()


def test_a_program_and_its_children_end_with_a_driver_that_is_killed():
    supervised = python("rlctl.engine.rollout.tools.supervisor")
    server = ["sh", "-c", "sleep 600 & echo $$ $!; wait"]
    start = f"subprocess.run([*{supervised}, str(os.getpid()), *{server}], start_new_session=True)"
    with subprocess.Popen(
        [sys.executable, "-c", f"import os, subprocess; {start}"], stdout=subprocess.PIPE
    ) as driver:
        processes = [psutil.Process(int(pid)) for pid in driver.stdout.readline().split()]
        driver.kill()
    assert len(processes) == 2
    until(lambda: all(map(is_gone, processes)))


def test_a_resource_is_shown_as_its_text_or_its_link_and_a_binary_one_is_not():
    text = {"type": "resource", "resource": {"uri": "notes://a", "text": "Milk."}}
    link = {"type": "resource_link", "name": "b", "uri": "notes://b", "description": None}
    assert tool_result([text, link], {"a": 1}, False).text == 'Milk.\n{"name": "b", "uri": "notes://b"}'
    assert tool_result([{"type": "resource", "resource": {"blob": "AAAA"}}], None, False).unreadable
