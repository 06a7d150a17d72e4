"""Finding one's way in the UI, by keys and by the mouse, against a real daemon with made-up runs."""

import gc
import weakref

import msgspec
import pytest
from textual.events import AppBlur, AppFocus
from textual.widgets import Input

from rlctl.rpc.keys import Key
from rlctl.tui.client import AsyncClient
from tests.support.screens import opened

pytestmark = pytest.mark.daemon

SHOWN = r"[/bold] [@click=app.quit]x[/] \x1b[2J\x1b[31m \u202e 漢字"


def names(ui):
    rows = (line[3:].split() for line in ui.text.split("\n")[2:8])
    return [row[1] for row in rows if row]


async def test_runs_are_listed_filtered_sorted_and_marked(staged):
    async with opened(staged.home) as ui:
        await ui.sees("4 runs  1 queued  1 running  1 failed", "15m50s", "16 GPU", "! gradient-not", "▆▇▇▇")
        await ui.sees("GPUs: 8")
        assert names(ui) == ["large", "live", "sums-slow", "sums"]
        await ui.press("s", "s", "s")
        assert names(ui) == ["sums", "sums-slow", "live", "large"]
        await ui.pilot.click(offset=ui.place_of("REWARD"))
        await ui.sees("by reward ↑")
        assert names(ui) == ["large", "live", "sums-slow", "sums"]

        await ui.type("/team-b fail")
        assert names(ui) == ["sums-slow"]
        await ui.sees("1 of 4 runs", SHOWN)
        await ui.press("space", "c")
        await ui.notified("space")
        await ui.type("/zzz")
        await ui.sees("0 of 4 runs", "Esc", no=["sums-slow"])
        await ui.press("escape")
        await ui.sees("4 runs", "1 marked", "●")
        await ui.press("escape")
        await ui.sees(no=["1 marked"])
        await ui.pilot.double_click(offset=ui.place_of("live"))
        await ui.sees("step 5/100", "1 Charts")


async def test_the_cursor_goes_from_a_marker_to_the_samples_behind_it(staged):
    async with opened(staged.home, "a0000001") as ui:
        await ui.sees("step 40 (newest)", "held out 0.8", "sample 60%  reward 10%  train 30%", "✕1")
        await ui.press("comma")
        await ui.sees("step 34  ! gradient-not-finite: skipped_updates was above 0", "grad_norm not finite")
        await ui.press("left")
        await ui.sees("step 33", "grad_norm 40")
        await ui.press("comma", "comma")
        await ui.sees("step 21  ↺ attempt 2 began after lost_worker")
        await ui.press("full_stop")
        await ui.sees("step 30  ✎ train.lr = 0.003 (by team-a)")
        await ui.press("shift+left", "enter")
        await ui.sees("step 20: 8 training completions", "math 1 format 1", "+0.40", "length")
        await ui.press("escape")
        await ui.sees("step 20  ◆ checkpoint")

        x, y = ui.place_of("◆")
        await ui.pilot.double_click(offset=(x, y - 2))
        await ui.sees("step 10: 8 training completions")
        await ui.pilot.click(offset=ui.place_of("4 History"))
        await ui.sees(
            "cause: lost_worker", "trainer 1: its process on node-1 was lost", "redone          40s"
        )
        assert ui.style_at("4 History").reverse and not ui.style_at("1 Charts").reverse


async def test_charts_are_picked_smoothed_zoomed_and_put_on_a_log_scale(staged):
    async with opened(staged.home, "a0000001", size=(80, 24)) as ui:
        await ui.sees("entropy", no=["lr 0.003"])
        await ui.press("up")
        await ui.sees("lr 0.003", "chart 7/7", no=["entropy"])
        await ui.press("down", "down", "down", "down", "z")
        await ui.sees("grad_norm", " 30 ┤", no=["entropy"])
        plain = ui.text
        await ui.press("l")
        await ui.sees("log", " 10 ┤", " 1 ┤", no=[" 30 ┤"])
        await ui.press("l", "s")
        await ui.sees("smoothed 0.6")
        await ui.until(lambda: ui.text.split("\n")[3:18] != plain.split("\n")[3:18])
        await ui.press("home", "plus")
        await ui.sees("zoomed", no=["✕1"])
        await ui.press("escape", "escape")
        await ui.sees("✕1", "entropy", no=["zoomed"])

        await ui.press("end", "m", "space")  # takes the reward out
        await ui.type("time/sa", "space")
        await ui.press("enter", "up", "up", "up", "up")
        await ui.sees("time/sample 6")
        await ui.type("/time/tr")
        await ui.sees("time/train 3", "chart 1/1")
        await ui.type("/zzz")
        await ui.sees("metric", no=["time/train 3", "first step"])


async def test_samples_are_filtered_searched_and_followed_through_training(staged):
    async with opened(staged.home, "a0000001") as ui:
        await ui.sees("step 40")
        await ui.press("2")
        await ui.sees("step 40: 8 training completions", "following", "▎system", "┃ thinking", "┃ tool call")
        for only, count, verdict in [
            ("best first", 6, "reward 1 (math 1, format 1), advantage 0.4"),
            ("worst first", 6, "reward 0 (math 0, format 0), advantage -0.6"),
            ("truncated", 2, "40 tokens, truncated at the limit"),
            ("errored", 2, "▎reward error"),
        ]:
            await ui.press("o")
            await ui.sees(only, f"{count} of 8", verdict)
        await ui.type("o/NATURALLY")
        await ui.sees("2 of 8", "▎It is 2, naturally.")
        await ui.press("t")
        await ui.sees("row 1 through training: 20 of 81 training completions", "step 38", "step 40")
        await ui.press("up", "t", "escape")
        await ui.sees("step 38: 8 training completions")
        await ui.press("h")
        await ui.sees("step 30: 1 held-out")
        await ui.press("[", "[", "[")
        await ui.sees("step 10: 1 held-out")
        await ui.press("]")
        await ui.sees("step 20: 1 held-out")


async def test_tokens_are_colored_by_log_probability_or_by_divergence_from_the_teacher(staged):
    async with opened(staged.home, "a0000001") as ui:

        def redness(text):
            return ui.style_at(text).bgcolor.triplet.red

        await ui.sees("step 40")
        await ui.press("2")
        await ui.sees("add(1, 1)")
        await ui.press("enter")
        await ui.sees("add(1, 1)", no=["GROUP"])
        plain = redness("add(")
        await ui.press("c")
        await ui.sees("log-probability")
        await ui.until(lambda: redness("1, 1)") > plain + 100 and redness("add(") == plain)
        await ui.press("c")  # the teacher finds every token as unlikely as the student finds digits
        await ui.sees("divergence from the teacher")
        await ui.until(lambda: redness("add(") > plain + 100 and redness("1, 1)") == plain)


@pytest.mark.parametrize("size", [(80, 24), (30, 8)])
async def test_hostile_and_very_long_text_stays_text_and_in_its_place(size, staged):
    async with opened(staged.home, "a0000001", size=size) as ui:

        async def is_whole(*texts):
            await ui.sees(*texts)
            strips = ui.app.screen._compositor.render_strips()
            assert {strip.cell_length for strip in strips} == {size[0]}
            assert "\x1b" not in ui.text and "\u202e" not in ui.text and "\t" not in ui.text

        await is_whole("step 40")
        await ui.press("2")
        await is_whole("step 40: 8")
        await ui.press("down", "down", "down", "enter")
        await is_whole("▎[/bold] [@click=app.quit]")
        assert ui.style_at("@click").meta.get("@click") is None
        await ui.press("enter", "[")
        await is_whole("step 39: 9")
        for keys in (["end", "enter"], ["c"]):
            await ui.press(*keys)
            await is_whole("0123456 漢字")
            await ui.press("end")
            await is_whole("END...")


async def test_logs_are_searched_wrapped_and_filtered_by_role_rank_and_level(staged):
    async with opened(staged.home, "a0000001") as ui:
        await ui.sees("step 40")
        await ui.press("3")
        await ui.sees("48 lines", "following", "step 40/40 in", SHOWN, "so much")
        await ui.press("w")
        await ui.sees(no=["so much"])
        await ui.press(*["right"] * 6)
        await ui.sees("so much")
        await ui.press(*["left"] * 6, "home")
        await ui.sees("step 1/40 in", "n follows", no=["step 40/40 in"])
        await ui.press("n")
        await ui.sees("step 40/40 in", "following")
        await ui.press("o", "o")
        await ui.sees("2 lines  trainer", "rank 0 says", "rank 1 says")
        await ui.press("#", "#")
        await ui.sees("1 lines  rank 1", "rank 1 says")
        await ui.press("#", "l", "l")
        await ui.sees("warning and above", "warning: step 34", no=["step 40/40 in"])
        await ui.type("ll/STEP 22/")
        await ui.sees("2 lines  /STEP 22/")  # once in each attempt
        assert ui.style_at("step 22/40").reverse


async def test_the_recipe_comparison_and_cluster_say_what_differs_and_who_holds_what(staged):
    async with opened(staged.home) as ui:
        await ui.sees("sums-slow")
        await ui.press("end", "enter")
        await ui.sees("step 40")
        await ui.type("5/train.lr")
        await ui.sees("0.003  ✎ edited at step 30", no=["seed"])
        await ui.press("escape", "escape", "space", "up", "space", "c")
        await ui.sees(
            "sums (a0000001)       train.lr=0.001 ✎ 0.003 from step 30\n",
            "train.lr=0.0001\n",
            "reward/mean 0.931 0.471",
        )
        assert ui.style_at("0.931").color == ui.style_at("━ sums (").color != ui.style_at("0.471").color

        await ui.press("escape", "n")
        await ui.sees("2/2 cores", "%", "live (team-a)", "large            team-b", "GPUs: 8")
        await ui.press("tab", "enter")
        await ui.sees("large a0000004  queued", "first step")


async def test_the_palette_and_the_footer_do_what_the_keys_do(staged):
    async with opened(staged.home) as ui:
        await ui.sees("sums-slow", "space Mark")
        await ui.pilot.click(offset=ui.place_of("n Nodes"))
        await ui.sees("Cluster")
        for typed, offered, then in [
            ("open sums-s", "Open sums-slow", "step 30/40"),
            ("smooth", "EMA smoothing", "smoothed 0.6"),
        ]:
            await ui.type(f":{typed}", None)
            await ui.sees(offered, no=["Submit a recipe"])
            await ui.press("enter")
            await ui.sees(then)


async def test_read_only_and_a_remote_viewer_get_no_actions(staged, tmp_path):
    staged("keys", "add", "guest", cwd=tmp_path)
    key = msgspec.json.decode((tmp_path / "guest.key").read_bytes(), type=Key)
    for where, options in ((staged.home, {"read_only": True}), (key, {})):
        async with opened(where, size=(200, 40), **options) as ui:
            await ui.sees("read-only", "sums-slow", "s Sort", no=["Pause", "Submit"])
            await ui.press(*"aprxefP", "end", "enter")
            await ui.sees("reward/mean 0.931", no=["Fork"])
            await ui.press("2", "c", "question_mark")
            await ui.sees("Colour the tokens", no=["Cancel"])
    assert staged.json("show", "large")["state"] == "queued"
    assert "Pause" not in staged.in_terminal("tui", "--read-only", until_shown="read-only", then_type="q")


async def test_keys_that_outrun_the_daemon_all_count_and_count_once(staged):
    async with opened(staged.home, "a0000001") as ui:
        await ui.sees("step 40")
        await ui.press("m")
        await ui.sees("space selects")
        for _ in range(2):
            ui.app.focused.post_message(Input.Submitted(ui.app.focused, ""))
        await ui.sees("step 40 (newest)", no=["space selects"])
        await ui.press("2")
        await ui.sees("step 40: 8")
        ui.burst(*["left_square_bracket"] * 4, "right_square_bracket", "down")
        await ui.sees("step 37: 8")

        await ui.press("escape", "n")
        await ui.sees("GPUs: 8")
        await ui.type("/nobody", None)
        assert ui.app.screen.query_one("#queue").current is None


async def test_a_filter_outlasts_a_switch_of_windows(staged):
    async with opened(staged.home) as ui:
        await ui.sees("sums-slow")
        await ui.press("slash")
        for event in (AppBlur(), AppFocus()):
            ui.app.post_message(event)
            await ui.pilot.pause(0.2)
        await ui.sees("Type to filter")


async def test_a_run_that_was_closed_is_let_go(staged):
    async with opened(staged.home) as ui:
        await ui.sees("sums-slow")
        await ui.press("end")
        charts = []
        for _ in range(4):
            await ui.press("enter")
            await ui.sees("entropy 0.257")
            await ui.press("2")
            await ui.sees("step 40: 8")
            charts.append([weakref.ref(item) for item in ui.app.screen.query("Chart, Samples")])
            ui.burst("4", "escape")
            await ui.sees("4 runs")
        gc.collect()
        assert [item() for item in charts[0]] == [None] * 5


async def test_listening_ends_before_the_client_is_closed(staged, monkeypatch):
    close, ended = AsyncClient.close, []
    monkeypatch.setattr(AsyncClient, "close", lambda self: (ended.append(listener.is_cancelled), close(self)))
    async with opened(staged.home) as ui:
        await ui.sees("sums-slow")
        (listener,) = (item for item in ui.app.workers if item.name == "events")
    assert ended == [True]
