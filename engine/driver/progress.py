"""Telling of a step while it is under way, for those who watch a long one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rlctl.engine.driver.context import DriverContext
from rlctl.engine.driver.recorder import Recorder
from rlctl.run import events

_SECONDS = 0.5


@contextlib.asynccontextmanager
async def reporting(
    context: DriverContext, record: Recorder, step: int, *, eval: bool
) -> AsyncIterator[None]:
    async def report() -> None:
        told, shown, counts = None, 0, context.counts
        while True:
            await asyncio.sleep(_SECONDS)
            asked = max(counts.asked + counts.to_come, counts.done)  # a reply from a cache was not asked for
            now = events.Progress(step, eval, context.clock.current(), asked, counts.done)
            if now != told:
                with contextlib.suppress(OSError):  # the step itself meets a full disk soon enough
                    record.progress(now, counts.finished[shown:], context.text)
                told, shown = now, len(counts.finished)

    context.begin(step)
    task = asyncio.create_task(report())
    try:
        yield
    finally:
        task.cancel()
