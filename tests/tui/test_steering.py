"""The UI's actions, and its view of a step under way and of a daemon that is away, with real runs."""

import asyncio
import functools

from tests.support.cli import GATED_REWARD, Gate
from tests.support.recipes import write_recipe
from tests.support.screens import opened


async def test_a_run_is_submitted_edited_paused_resumed_forked_and_cancelled(own_rlctl, model, tmp_path):
    rlctl, gate, aside = own_rlctl, Gate(tmp_path / "gate"), asyncio.to_thread
    tables = {"train": {"steps": 9}, "checkpoint": {"every_steps": 2, "keep": 9}}
    recipe = write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, **tables)
    rlctl("daemon", "start")
    async with opened(rlctl.home) as ui:
        sees = functools.partial(ui.sees, seconds=180)
        await sees("rlctl submit quickstart")
        await ui.press("a")
        ui.app.focused.value = str(recipe)
        await ui.press("tab")
        await ui.type("name=mine seed=x")
        await sees("--set seed", "name=mine seed=x")  # the error, and what was typed
        await ui.type(["backspace", "2"])
        await ui.notified("Queued")
        await sees("mine", "running", "0/9")

        await ui.type("P7")
        await ui.notified("priority=7")
        await ui.press("enter", "e")
        await sees("train.lr                 0.001")
        await ui.type("lr=-1")
        await sees("Fix:")
        await ui.type(["backspace", "backspace", *"0.002"])
        await ui.notified("lr=0.002")
        await ui.press("3")
        gate.allow(2)
        await aside(gate.wait_until_held_at, 3)
        await ui.press("p")
        await ui.notified("pausing")
        gate.allow(3)
        await sees("paused  step 3/9")
        assert [step["lr"] for step in rlctl.json("metrics", "mine")] == [0.001, 0.002, 0.002]

        await ui.press("f")  # the charts were last seen before step 1
        await sees("at step 3")
        await ui.press("escape", "1")
        await sees("step 3 (newest)")
        await ui.press("left", "left", "f")
        await sees("Fix:", "step 1", "2, 3")
        gate.close()
        await ui.press("escape", "r")
        await ui.notified("resumed")
        await ui.press("right", "f")
        await sees("at step 2")
        await ui.type("train.lr=0.5")
        await ui.notified("Queued")
        fork = rlctl.json("show", "mine-fork")
        assert (fork["state"], fork["checkpoints"], fork["recipe"]["train"]["lr"]) == ("queued", [2], 0.5)

        await ui.press("escape")
        await sees("mine-fork")
        await ui.press("home", "space", "space", "x")
        await sees("Cancel 2 runs?")
        await ui.press("enter")  # "No" has the focus
        await sees(no=["Cancel 2 runs?"])
        assert [run["state"] != "cancelled" for run in rlctl.json("ls")] == [True, True]
        await ui.press("x", "y")
        await ui.until(lambda: ui.text.count("cancelled") >= 2)
    assert [(run["state"], run["priority"]) for run in rlctl.json("ls")] == [
        ("cancelled", 0),
        ("cancelled", 7),
    ]


async def test_completions_show_as_they_end_and_a_daemons_absence_leaves_no_gap(
    restarted_rlctl, model, tmp_path
):
    rlctl, gate, aside = restarted_rlctl, Gate(tmp_path / "gate"), asyncio.to_thread
    halting = GATED_REWARD.replace("next(calls) // 12 + 1", "(next(calls) + 7) // 12")  # after 5 of each 12
    recipe = write_recipe(tmp_path, model, halting, reward=gate.reward, train={"steps": 4})
    gate.allow(1)
    run = await aside(rlctl.queue, recipe)
    async with opened(rlctl.home, run) as ui:
        sees = functools.partial(ui.sees, seconds=180)
        await sees("step 1/4", "rewarding 5/12")
        await ui.press("2")
        await sees("step 2: 5 training completions so far, of 12", "▎completion")
        assert {sample["step"] for sample in rlctl.json("samples", run)} == {1}
        await ui.press("end", "enter")
        await sees(no=["GROUP"])
        await ui.pilot.pause(1)
        reading = ui.text.partition("▎completion")[2]
        gate.allow(2)
        await sees("step 2: 12 training completions", no=["so far", "advantage -,"])
        assert ui.text.partition("▎completion")[2] == reading
        await ui.press("enter", "3")
        await sees("step 1/4 in")

        await aside(rlctl, "daemon", "stop")
        banner = ui.app.screen.query_one("#error")
        await ui.until(lambda: banner.display and "daemon" in ui.text.split("\n")[banner.region.y])
        await ui.type("etrain", None)
        assert ui.app.focused.value == "train"  # and not taken for commands
        await ui.press("escape")
        gate.allow(100)
        await aside(rlctl, "wait", run)
        await ui.notified("daemon")
        await sees("succeeded", "step 4/4 in")
        await ui.until(lambda: not banner.display)
        assert [ui.text.count(f"step {step}/4 in") for step in range(1, 5)] == [1, 1, 1, 1]
        await ui.press("1")
        for step in reversed(rlctl.json("metrics", run)):
            await sees(f"reward/mean {step['reward/mean']:.4g}", f"step {step['step']}")
            await ui.press("left")
        await ui.press("2", "n")
        await sees("step 4: 12")
        await ui.press("[", "[")
        await sees("step 2: 12 training completions", no=["so far"])
        await ui.press("c")
        await sees("log-probability")
