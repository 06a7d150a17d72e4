"""The terminal UI, driven by keys, against a real daemon."""

import asyncio

from textual.widgets import DataTable

from rlctl.tui.app import Dashboard
from rlctl.tui.chart import thinned
from tests.support.cli import GATED_REWARD, Gate
from tests.support.recipes import write_recipe


def screen_text(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def sees(app, *texts):
    for _ in range(1800):
        if all(text in screen_text(app) for text in texts):
            return
        await asyncio.sleep(0.1)
    raise AssertionError(f"{texts} are not in:\n{screen_text(app)}")


async def test_from_the_list_to_a_runs_chart_logs_and_samples(rlctl, finished):
    app, last = Dashboard(rlctl.home), rlctl.json("metrics", finished.id)[-1]
    async with app.run_test(size=(100, 40)) as pilot:
        await sees(app, finished.id, "letters", "succeeded", "20/20")
        await pilot.press(*["down"] * app.screen.query_one(DataTable).get_row_index(finished.id), "enter")
        await sees(app, f"training {last['reward/mean']:.4g}", f"held out {last['eval/reward']:.4g}", "●")
        assert sum("\u2801" <= character <= "\u28ff" for character in screen_text(app)) > 50

        await pilot.press("2")
        await sees(app, "step 20: checkpoint saved", r"[/bold] \x1b[2J hello")

        await pilot.press("3")
        await sees(app, "step 20: 24 training replies", r"[/bold] \x1b[31m 漢字")
        await pilot.press("[", "[")
        await sees(app, "step 18: 24 training replies")
        await pilot.press(*["down"] * 8)
        ninth = rlctl.json("samples", finished.id, "--step=18")[8]
        await sees(app, f"[user]{ninth['row'] - 1} [/bold]")
        await pilot.press("e")
        await sees(app, "step 20: 24 held-out replies")
        await pilot.press("[")
        await sees(app, "step 10: 24 held-out replies")
        assert "\x1b" not in screen_text(app)

        await pilot.press("escape")
        await sees(app, "enter opens one")


async def test_it_is_live_and_fills_the_gap_after_the_daemon_was_away(own_rlctl, model, tmp_path):
    rlctl, gate = own_rlctl, Gate(tmp_path / "gate")
    rlctl("daemon", "start")
    app = Dashboard(rlctl.home)
    async with app.run_test(size=(120, 40)) as pilot:
        await sees(app, "No runs yet", "rlctl submit quickstart")
        recipe = write_recipe(tmp_path, model, GATED_REWARD, reward=gate.reward, train={"steps": 3})
        run = await asyncio.to_thread(rlctl.submit, recipe)
        await sees(app, run, "running", "0/3")
        await pilot.press("enter")
        await sees(app, "The chart begins when the first step ends")
        gate.allow(1)
        await sees(app, "step 1/3", "━ training")

        await asyncio.to_thread(rlctl, "daemon", "stop")
        await sees(app, "The daemon does not answer")
        gate.allow(3)
        await asyncio.to_thread(rlctl, "wait", run)
        await sees(app, "succeeded", f"training {rlctl.json('metrics', run)[-1]['reward/mean']:.4g}")
        await pilot.press("2")
        await sees(app, "checkpoint saved")
        assert [screen_text(app).count(f"step {step}/3 in") for step in (1, 2, 3)] == [1, 1, 1]
        assert "does not answer" not in screen_text(app)


def test_a_long_curve_is_thinned_by_averaging():
    points = thinned([(step, step % 2) for step in range(1600)])
    assert (len(points), points[0], points[-1]) == (400, (1.5, 0.5), (1597.5, 0.5))
