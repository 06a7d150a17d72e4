"""Takes the README's screenshot: the UI on a real quickstart run that gets a live edit and loses its trainer.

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

SCREENSHOT = Path(__file__).parent.parent / "docs" / "tui.svg"
OVERRIDES = ("train.steps=24", "train.lr=6e-6", "eval.every_steps=6")


def wait_for_step(run: str, step: int) -> RunDetail:
    with Client(Home.current()) as client:
        while True:
            detail = client.ask(protocol.GetRun(run))
            if detail.step >= step:
                return detail
            assert detail.active, detail.reason
            time.sleep(1)


async def take_screenshot(run: str) -> str:
    async with Dashboard(Home.current(), run).run_test(size=(124, 32)) as pilot:
        await pilot.pause(3)
        await pilot.press("home", *["right"] * 9)
        await pilot.pause(1)
        return re.sub(r"@font-face \{.*?\}", "", pilot.app.export_screenshot(simplify=True), flags=re.DOTALL)


def main() -> None:
    with workspace():
        run = rlctl("submit", "quickstart", *(f"--set={override}" for override in OVERRIDES)).strip()
        rlctl("set", run, "train.lr=1.5e-5", "--at=9")
        trainer = next(worker for worker in wait_for_step(run, 15).workers if worker.role == "trainer")
        os.kill(trainer.pid, signal.SIGKILL)
        wait_for_step(run, 20)
        SCREENSHOT.write_text(asyncio.run(take_screenshot(run)))


if __name__ == "__main__":
    main()
