"""The README's picture: the UI on a real quickstart run, which gets a live edit and loses its trainer.

python -m benchmarks.screenshot
"""

import asyncio
import os
import re
import signal
import time
from pathlib import Path

from benchmarks.harness import rlctl, workspace
from rlctl.client.connection import Client
from rlctl.rpc import protocol
from rlctl.rpc.reports import RunDetail
from rlctl.system.paths import Home
from rlctl.tui.app import Dashboard

PICTURE = Path(__file__).parent.parent / "docs" / "tui.svg"
CHANGES = ("train.steps=24", "train.lr=6e-6", "eval.every_steps=6")


def reach(run: str, step: int) -> RunDetail:
    with Client(Home.current()) as client:
        while (shown := client.ask(protocol.GetRun(run))).step < step:
            assert shown.active, shown.reason
            time.sleep(1)
    return shown


async def picture(run: str) -> str:
    async with Dashboard(Home.current(), run).run_test(size=(124, 32)) as pilot:
        await pilot.pause(3)
        await pilot.press("home", *["right"] * 9)
        await pilot.pause(1)
        return re.sub(r"@font-face \{.*?\}", "", pilot.app.export_screenshot(simplify=True), flags=re.DOTALL)


def main() -> None:
    with workspace():
        run = rlctl("submit", "quickstart", *(f"--set={change}" for change in CHANGES)).strip()
        rlctl("set", run, "train.lr=1.5e-5", "--at=9")
        trainer = next(one for one in reach(run, 15).workers if one.role == "trainer")
        os.kill(trainer.pid, signal.SIGKILL)
        reach(run, 20)
        PICTURE.write_text(asyncio.run(picture(run)))


if __name__ == "__main__":
    main()
