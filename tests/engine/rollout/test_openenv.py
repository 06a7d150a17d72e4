"""Episodes on a real OpenEnv server, which has room for one session at a time."""

import asyncio
import json

import pytest

from rlctl.engine.rollout.tools.openenv_messages import ActionFormat
from rlctl.engine.rollout.tools.toolbox import EpisodeError
from tests.support import local
from tests.support.dialogues import Family, chatml, evaluate, evaluation_recipe, make_family_model
from tests.support.plays import call
from tests.support.refusals import assert_names, refused
from tests.support.tool_servers import dead_address, episode, openenv_games, toolbox_of


@pytest.fixture(scope="module")
def url():
    with openenv_games() as address:
        yield address


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("player")
    return folder, make_family_model(folder, Family(chatml()))


@pytest.fixture
def recipe_of(model, tmp_path):
    (tmp_path / "model").symlink_to(model[0])
    return lambda tool, count=1: evaluation_recipe(tmp_path, [tool], count, reward=[{"type": "environment"}])


def server(url, **keys):
    return {"type": "environment", "url": url, **keys}


def observed(sample):
    return [text for observation in sample.observations for text in observation.texts]


def test_a_runs_episodes_take_turns_at_the_server_and_sum_its_rewards(url, recipe_of, model, monkeypatch):
    recipe = recipe_of(server(f"{url}/words", kwargs={"greeting": "Hello"}), 6)
    episodes = [[f"{'a' * length}</s>", "b</s>", "bye</s>"] for length in range(1, 7)]
    samples = evaluate(recipe, monkeypatch, model[1], *episodes)
    assert [observed(sample) for sample in samples] == [["a" * n, "a" * n + " b"] for n in range(1, 7)]
    assert [sample.reward for sample in samples] == [5, 6, 7, 8, 9, 10]
    assert all("Go.\n\nHello" in sample.prompt and "secret" not in sample.prompt for sample in samples)
    assert len({sample.prompt for sample in samples}) == 6  # each row has its own seed


def test_the_tools_of_a_server_are_called_with_rewards_until_it_is_done(url, recipe_of, model, monkeypatch):
    wrong, two, three = (call("buy", count=count) for count in ("many", 2, 3))
    episodes = [f"{wrong}{two}</s>", f"{three}{two}</s>"], [f"{two}</s>", "Enough.</s>"]
    sold_out, stopped = evaluate(recipe_of(server(f"{url}/shop"), 2), monkeypatch, model[1], *episodes)
    assert "Buy apples." in sold_out.prompt
    error, bought = observed(sold_out)
    assert error.startswith("Error:") and "count" in error and bought == "2 apples"
    assert (sold_out.reward, sold_out.finish) == (2, "stop")
    assert (observed(stopped), stopped.reward) == (["2 apples"], 1)


async def test_reset_gets_the_seed_and_the_rows_columns(url, tmp_path):
    async with toolbox_of(tmp_path, server(f"{url}/words/", kwargs={"greeting": "Hi"})) as toolbox:
        with episode(toolbox, "12", topic="birds") as tools:
            assert await tools.reset(41) == [{"role": "user", "content": "Hi birds 41"}]


async def test_an_action_with_several_fields_is_json_and_a_bad_one_is_only_answered(url, tmp_path):
    async with toolbox_of(tmp_path, server(f"{url}/walk")) as toolbox:
        with episode(toolbox) as tools:
            (opening,) = await tools.reset(0)
            position, instruction = opening["content"].split("\n\n")
            assert json.loads(position) == {"x": 0}
            assert_names(instruction, "JSON", "direction", "left", "steps")
            assert await tools.step('So:\n```json\n{"direction": "right", "steps": 1}\n```') == '{"x": 1}'
            for turn, named in {
                "right": "steps",
                '{"direction": "up", "steps": 1}': "'left'",
                '{"direction": "\\ud800", "steps": 1}': "JSON",
                '{"direction": "left", "steps": 10}': "rejected",  # the server ends the session for this one
            }.items():
                answer = await tools.step(turn)
                assert answer.startswith("Error:") and named in answer
            assert await tools.step('{"direction": "right", "steps": 2}') is None
            assert await tools.finish() == 1


@pytest.mark.parametrize(
    ("fields", "required", "action"),
    [
        ({"code": {"type": "string"}, "verbose": {"type": "boolean"}}, ["code"], {"code": '{"cells": [4]}'}),
        ({"text": {"anyOf": [{"type": "string"}, {"type": "null"}]}}, [], {"text": '{"cells": [4]}'}),
        ({"cells": {"type": "array"}}, ["cells"], {"cells": [4]}),
    ],
)
def test_a_turn_is_the_value_of_the_only_field_that_is_needed_if_that_takes_text(fields, required, action):
    schema = {"properties": {"metadata": {"type": "object"}} | fields, "required": required}
    assert ActionFormat(schema).action('{"cells": [4]}') == action


@pytest.mark.parametrize(("turn", "cause"), [("raise", "no such word"), ("break", "valid string")])
async def test_an_exception_in_the_server_is_the_episodes_error(turn, cause, url, tmp_path):
    async with toolbox_of(tmp_path, server(f"{url}/words")) as toolbox:
        with episode(toolbox) as tools:
            await tools.reset(0)
            with pytest.raises(EpisodeError, match=cause):
                await tools.step(turn)


async def test_the_wait_for_a_session_has_a_deadline_only_if_other_clients_hold_them(url, tmp_path):
    table = server(f"{url}/words")
    async with toolbox_of(tmp_path / "a", table) as ours, toolbox_of(tmp_path / "b", table) as theirs:
        with episode(ours) as second, episode(theirs) as other:
            with episode(ours) as first:
                await first.reset(1)
                theirs.environment.settings.timeout_seconds = ours.environment.settings.timeout_seconds = 2
                waiting = asyncio.create_task(second.reset(2))
                with pytest.raises(EpisodeError, match="sessions are taken"):
                    await other.reset(3)
                await asyncio.wait([waiting], timeout=0.6)
                assert not waiting.done()
            assert (await waiting)[0]["content"].endswith("2")


@pytest.mark.parametrize(("path", "status"), [("/words/ws", 404), ("/moved", 307)])
async def test_an_address_that_is_not_the_servers_own_is_refused(path, status, url, tmp_path):
    with refused(("tool.0", path), status):
        async with toolbox_of(tmp_path, server(url + path)):
            pass


def test_a_dead_server_is_refused_at_the_check(recipe_of):
    with dead_address() as address, refused(("tool.0", address), "no connection"):
        local.stage(recipe_of(server(address)))


async def test_a_server_that_dies_in_an_episode_is_that_episodes_error(tmp_path):
    with openenv_games() as address:
        async with toolbox_of(tmp_path, server(f"{address}/words")) as toolbox:
            with episode(toolbox) as tools:
                await tools.reset(0)
                with pytest.raises(EpisodeError, match="closed the connection"):
                    await tools.step("exit")
