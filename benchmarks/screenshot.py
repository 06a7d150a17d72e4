"""The README's picture: the UI on a real quickstart run, which gets a live edit and loses its trainer.

python -m benchmarks.screenshot
"""

import asyncio
import json
import os
import re
import signal
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import rlctl, workspace
from rlctl.paths import Home
from rlctl.tui.app import Dashboard

PICTURE = Path(__file__).parent.parent / "docs" / "tui.svg"
CHANGES = ("train.steps=48", "train.lr=6e-6", "eval.every_steps=6", "checkpoint.every_steps=12")


def reach(run: str, step: int) -> Any:
    while (shown := json.loads(rlctl("show", run, "--json")))["step"] < step:
        if shown["state"] == "failed":
            raise AssertionError(shown["reason"])
        time.sleep(2)
    return shown


async def picture(run: str) -> str:
    async with Dashboard(Home.current(), run).run_test(size=(124, 32)) as pilot:
        await pilot.pause(3)
        await pilot.press("home", "full_stop")
        await pilot.pause(1)
        return re.sub(r"@font-face \{.*?\}", "", pilot.app.export_screenshot(simplify=True), flags=re.DOTALL)


def main() -> None:
    with workspace():
        run = rlctl("submit", "quickstart", *(f"--set={change}" for change in CHANGES)).strip()
        rlctl("set", run, "train.lr=1.5e-5", "--at=9")
        trainer = next(one for one in reach(run, 27)["workers"] if one["role"] == "trainer")
        os.kill(trainer["pid"], signal.SIGKILL)
        reach(run, 40)
        PICTURE.write_text(asyncio.run(picture(run)))


if __name__ == "__main__":
    main()
