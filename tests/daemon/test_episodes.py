"""Tools, agents and self-play through the command line, a real daemon, Ray and the UI."""

import asyncio
import json
import os
import signal
import textwrap
from pathlib import Path

import msgspec
import psutil
import pytest

from rlctl.config.schema.guard import Guard
from tests.support import local
from tests.support.agents import LIBRARIES, agent_recipe, make_adder
from tests.support.cli import GATED_REWARD, Gate, is_gone, pid_of, until, without_timings
from tests.support.plays import (
    environment,
    function,
    make_caller,
    make_player,
    selfplay_recipe,
    tool_recipe,
)
from tests.support.reference import distance
from tests.support.refusals import assert_names
from tests.support.screens import opened

pytestmark = pytest.mark.landlock
MANUAL = (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text()


async def assert_as_unbroken(rlctl, run, recipe, last):
    """Returns the unbroken run. It has as many threads: on some CPUs their number decides the last bits."""
    steps, shown = rlctl.json("metrics", run), rlctl.json("show", run)
    cores = shown["recipe"]["resources"]["cpus"]
    unbroken = await asyncio.to_thread(local.run, recipe, f"resources.cpus={cores}")
    assert distance(local.read_checkpoint(Path(shown["dir"]), last), unbroken.tensors(last)) == 0
    assert without_timings(steps) == without_timings(
        [{"step": n} | metrics for n, metrics in unbroken.metrics.items()]
    )
    names = {name for step in steps for name in step} - {"step", "time/checkpoint"}
    assert {Guard(metric=name, above=0.0).metric for name in names} == names
    own = {
        name.split("/", 2)[2] if name.startswith("selfplay/") else name
        for name in names
        if name[:5] != "eval/"
    }
    assert [name for name in own if f"`{name}`" not in MANUAL and "reward/parts/" not in name] == []
    return unbroken


async def test_a_run_with_tools_survives_kills_and_shows_its_turns(rlctl, tmp_path):
    gate, tools = Gate(tmp_path / "gate"), [function("add"), {"type": "code"}]
    tables = {"reward": gate.reward, "reward_code": GATED_REWARD, "train": {"steps": 3}}
    tables |= {"checkpoint": {"every_steps": 1}, "rollout": {"max_response_tokens": 100}}
    recipe = tool_recipe(tmp_path, make_caller(tmp_path / "model"), tools, **tables)
    run = rlctl.submit(recipe)
    gate.allow(1)
    gate.wait_until_held_at(2)
    driver = psutil.Process(pid_of(rlctl.reach(run, checkpoints=[1]), "driver"))
    helpers = driver.children(recursive=True)
    gate.close()
    os.kill(driver.pid, signal.SIGKILL)
    gate.wait_until_held_at(1)
    assert all(map(is_gone, helpers))
    driver = psutil.Process(pid_of(rlctl.reach(run, state="running", attempts=2), "driver"))
    hosts = [
        child
        for child in driver.children()
        if child.cmdline()[3].endswith(("tools.host", "sandbox.fork_server"))
    ]
    assert len(hosts) >= 2
    for host in hosts:
        host.kill()
    gate.allow(9)
    rlctl("wait", run)
    assert rlctl.causes(run) == ["lost_driver", ""]
    await assert_as_unbroken(rlctl, run, recipe, 3)

    place = next(n for n, sample in enumerate(rlctl.json("samples", run)) if sample["observations"])
    async with opened(rlctl.home, run, size=(120, 120)) as ui:
        await ui.sees("episode/turns", "tools/errors", "5 Recipe", no=["6 Tasks"])
        await ui.press("6", "2")
        await ui.sees("step 3: 12 training completions")
        await ui.press(*["down"] * place, "enter")
        turns = ("▎completion, turn 1", "┃ tool call", '┃ {"name": "', "▎tool output", "▎completion, turn 2")
        await ui.sees(*turns)
        await ui.press("c")
        await ui.sees("log-probability", *turns)


def test_an_environments_code_is_replaced_on_two_ranks_and_its_secret_stays_out(rlctl, model, tmp_path):
    tables = {"reward": [{"type": "environment"}], "env": {"secrets": ["WORLD_KEY"]}}
    recipe = tool_recipe(tmp_path, model, [environment()], resources={"devices_per_node": 2}, **tables)
    good = (file := tmp_path / "tools.py").read_text()
    good = good.replace('f"heard {len(self.heard)}"', 'os.environ["WORLD_KEY"]')
    file.write_text(good.replace("self.heard = []", "self.heard = []; assert seed == 0, 'unmended'"))
    run = rlctl.submit(recipe, "rollout.true_on_policy=true", env={"WORLD_KEY": "open-sesame"})
    rlctl("wait", run, status=1)
    assert_names(rlctl.show(run)["reason"], "reset", "AssertionError: unmended")
    file.write_text(good)
    rlctl("resume", run, "--reload-code", "--follow")
    printed = rlctl("samples", run, "--json").stdout
    assert "<WORLD_KEY>" in printed and "open-sesame" not in printed
    assert rlctl.json("metrics", run)[0]["logprob_gap/max"] == 0


async def test_self_play_survives_a_kill_and_its_tasks_are_shown_and_reused(rlctl, tmp_path):
    gate, tables = (
        Gate(tmp_path / "gate"),
        {"train": {"steps": 6}, "checkpoint": {"every_steps": 2, "keep": 3}},
    )
    tables |= {"data": {"eval": "rows.jsonl"}, "eval": {"every_steps": 3, "samples_per_prompt": 2}}
    tables |= {"reward": gate.reward, "reward_code": GATED_REWARD}
    run = rlctl.submit(recipe := selfplay_recipe(tmp_path, make_player(tmp_path / "model"), **tables))
    gate.allow(1)
    gate.wait_until_held_at(2)  # in the evaluation of step 3
    os.kill(pid_of(rlctl.reach(run, checkpoints=[0, 2]), "trainer"), signal.SIGKILL)
    gate.allow(9)
    rlctl("wait", run)
    assert [event["step"] for event in rlctl.json("events", run) if event["kind"] == "rewind"] == [0, 3]
    unbroken = await assert_as_unbroken(rlctl, run, recipe, 6)

    listed = rlctl("tasks", run, "--json").stdout
    tasks = [json.loads(line) for line in listed.splitlines()]
    assert tasks == sorted(
        json.loads(unbroken.folder.tasks.read_text())["tasks"], key=lambda task: task["number"]
    )
    assert "abduction" not in rlctl("tasks", run, "--type=induction").stdout
    (seeds := tmp_path / "seeds.jsonl").write_text(listed)
    assert (await asyncio.to_thread(local.plan_of, recipe, f"algorithm.seed_tasks={seeds}")).rows == len(
        tasks
    )
    fork = rlctl("fork", f"{run}@4", "--follow").stdout.strip()
    assert rlctl("tasks", fork, "--json").stdout == listed

    async with opened(rlctl.home, run) as ui:
        await ui.sees("6 Tasks")
        await ui.press("2")
        await ui.sees("ded. prop.", "ind. solv.", "as deduction proposer")
        await ui.press("enter", "end")
        await ui.sees("▎feedback")
        await ui.press("6")
        counts = [sum(task["type"] == type for task in tasks) for type in ("deduction", "abduction")]
        newest = f"f({tasks[-1]['inputs'][0]}) == {tasks[-1]['outputs'][0]}"
        await ui.sees("{} deduction, {} abduction".format(*counts), "SOLVED", newest)
        await ui.press("o", "end")
        await ui.sees("seed", "f(7) == 7", no=[" abduction  "])
        await ui.type("/no such text")
        await ui.sees(no=["f(7) == 7"])


async def test_an_agent_on_the_openai_client_survives_a_killed_driver_and_a_killed_trainer(rlctl, tmp_path):
    """The agent of each step waits, after its calls, until the test lets it end."""
    gate, waiting = tmp_path / "gate", tmp_path / "waiting"
    source = textwrap.dedent(LIBRARIES["openai"]) + textwrap.dedent(f"""
        import pathlib, time
        play = run

        def run(row):
            reward = play(row)
            while row["answer"] in pathlib.Path({str(gate)!r}).read_text():
                pathlib.Path({str(waiting)!r}).write_text(row["answer"])
                time.sleep(0.02)
            return reward
    """)
    tables = {"train": {"steps": 3}, "checkpoint": {"every_steps": 1}, "data": {"shuffle": False}}
    recipe = agent_recipe(tmp_path, make_adder(tmp_path / "model"), source, **tables)
    gate.write_text("12")
    run = rlctl.submit(recipe)

    until(lambda: waiting.exists() and waiting.read_text() == "1")
    driver = psutil.Process(pid_of(rlctl.reach(run, checkpoints=[1]), "driver"))
    agents = driver.children(recursive=True)
    os.kill(driver.pid, signal.SIGKILL)
    until(lambda: all(map(is_gone, agents)))
    gate.write_text("2")
    until(lambda: waiting.read_text() == "2")
    os.kill(pid_of(rlctl.reach(run, state="running", attempts=2), "trainer"), signal.SIGKILL)
    gate.write_text("")
    rlctl.reach(run, state="succeeded")
    assert "the trainers are being replaced" in rlctl("logs", run).stdout

    unbroken = await assert_as_unbroken(rlctl, run, recipe, 3)
    assert [unbroken.metrics[step]["logprob_gap/max"] for step in (1, 2, 3)] == [0, 0, 0]
    shown = rlctl.json("samples", run, "--step=3")
    assert [sample["calls"] for sample in shown] == [
        msgspec.to_builtins(sample.calls) for sample in unbroken.samples(3)
    ]
    assert [len(sample["calls"]) for sample in shown] == [3, 3, 3]
