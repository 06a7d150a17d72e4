"""Telling of a step while it is under way, for those who watch a long one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rlctl import events
from rlctl.engine.live_verbs import LiveVerbs
from rlctl.engine.recorder import Recorder

_SECONDS = 0.5


@contextlib.asynccontextmanager
async def reporting(verbs: LiveVerbs, record: Recorder, step: int, *, eval: bool) -> AsyncIterator[None]:
    async def report() -> None:
        told = None
        while True:
            await asyncio.sleep(_SECONDS)
            now = events.Progress(step, eval, verbs.clock.current(), verbs.asked, len(verbs.finished))
            if now != told:
                with contextlib.suppress(OSError):  # the step itself meets a full disk soon enough
                    record.progress(now, verbs.finished[told.done if told else 0 :], verbs.text)
                told = now

    verbs.asked, verbs.finished = 0, []
    task = asyncio.create_task(report())
    try:
        yield
    finally:
        task.cancel()
