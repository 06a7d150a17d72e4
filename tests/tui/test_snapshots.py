"""Every screen at two sizes, as text. After a change that is meant, run with UPDATE_SNAPSHOTS=1."""

import os
import re
from pathlib import Path

import pytest

from rlctl.config.recipe import LIVE_KEYS
from tests.support.screens import opened

SNAPSHOTS = Path(__file__).parent / "snapshots"
# Each goes on from the one before: its name, the keys that lead to it, and what shows that it is complete.
TOUR = [
    ("runs", "down down", "▆▇▇▇"),
    ("help", "question_mark", "Compare the marked runs"),
    ("cancel", "escape up x", "Cancel live"),
    ("submit", "n a", "Submit a recipe"),
    ("charts", "escape end enter", "grad_norm 0.72"),
    ("charts-zoomed", "comma plus z s", "smoothed 0.6, zoomed"),
    ("metrics", "m", "space selects"),
    ("edit", "escape e", "train.min_lr"),
    ("fork", "escape f", "at step 20"),
    ("samples", "escape enter", "┃ add(1, 1)"),
    ("logs", "3", "step 40/40 in"),
    ("history", "4", "cause: lost_worker"),
    ("recipe", "5", "algorithm.clip_low"),
    ("compare", "escape space up space c", "entropy 0.257 0.429"),
    ("cluster", "escape n", "%"),
]


def steady(text):
    """Without the host's name and its load."""
    return (
        re.sub(r"(?m)^ .{12}( ready .*cores +)\S+ +\d+% \S+ [\d/]+ +", r" (host)      \1(load)  ", text)
        + "\n"
    )


@pytest.mark.daemon
@pytest.mark.parametrize("size", [(80, 24), (160, 48)], ids="{0[0]}x{0[1]}".format)
async def test_every_screen_looks_as_it_did(size, staged):
    async with opened(staged.home, size=size) as ui:
        await ui.sees("GPUs: 8")
        for name, keys, last in TOUR:
            await ui.press(*keys.split())
            await ui.sees(last)
            file = SNAPSHOTS / f"{name}-{size[0]}x{size[1]}.txt"
            if os.environ.get("UPDATE_SNAPSHOTS"):
                await ui.pilot.pause(1)
                file.write_text(steady(ui.text))
            await ui.until(lambda file=file: steady(ui.text) == file.read_text(), file.name, 10)


def test_the_edit_form_shows_every_live_key_of_the_runs_algorithm():
    of_rft = {
        f"algorithm.{key}" for key in ("rounds", "outcome_threshold", "process_threshold", "max_solve_rate")
    }
    assert set(LIVE_KEYS) - set((SNAPSHOTS / "edit-80x24.txt").read_text().split()) == of_rft
