"""Starts and ends the processes that run the user's rewards and tools."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

LOADING_SECONDS = 300.0


async def start(
    command: Sequence[str],
    folder: Path | None,
    output: Path | None,
    defaults: Mapping[str, str],
    **streams: Any,
) -> asyncio.subprocess.Process:
    """Start a command in a new process group. It prints to `output`, or else to this process's stderr."""
    with output.open("ab") if output else contextlib.nullcontext(2) as printed:
        streams = {"stdout": printed, "stderr": printed} | streams
        return await asyncio.create_subprocess_exec(
            *command,
            **streams,
            process_group=0,
            cwd=folder,
            env={"OMP_NUM_THREADS": "1", **defaults, **os.environ},
        )


def kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
