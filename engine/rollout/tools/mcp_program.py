"""Starts the program of an MCP server for an episode, in a copy of its folder."""

import asyncio
import contextlib
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from mcp import StdioServerParameters
from mcp.client import Transport
from mcp.client.stdio import stdio_client

from rlctl.config.schema.tool import McpTools
from rlctl.engine.common.working_copy import Original, resolve_command
from rlctl.system.environment import NO_TELEMETRY, python

_DEFAULT_VARIABLES = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "FASTMCP_CHECK_FOR_UPDATES": "off"}


class Program:
    def __init__(self, place: str, settings: McpTools, code: Path, output: Path | None) -> None:
        """`code` is the run's copy of the user's files, and `output` is the file for the server's stderr."""
        assert settings.folder
        self._source = Path(settings.folder)
        self._output = output
        self._original = Original(code / place, self._source)
        self._copies = code.resolve().with_name(f"{place}-episodes")
        self._used: set[int] = set()
        search_path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
        self._variables = _DEFAULT_VARIABLES | NO_TELEMETRY | dict(os.environ) | {"PATH": search_path}
        self._command = resolve_command(
            f"{place}.command", settings.command, code / place, self._source, search_path
        )

    @contextlib.asynccontextmanager
    async def transport(self) -> AsyncIterator[Transport]:
        """Yield a transport that starts the program. The next episode reuses its folder, once restored."""
        slot = min(set(range(len(self._used) + 1)) - self._used)
        folder = self._copies / str(slot)
        self._used.add(slot)
        await asyncio.to_thread(self._original.restore, folder)  # if cancelled, the thread keeps the slot
        supervisor = python("rlctl.engine.rollout.tools.supervisor", str(os.getpid()), *self._command)
        variables = self._variables | {"PWD": str(folder)}
        program = StdioServerParameters(command=supervisor[0], args=supervisor[1:], env=variables, cwd=folder)
        try:
            with self._output.open("a") if self._output else os.fdopen(os.dup(2), "w") as log:
                yield stdio_client(program, errlog=log)
        finally:
            self._used.remove(slot)

    def with_source_paths(self, text: str) -> str:
        """Name the user's folder in place of an episode's copy, which differs from run to run."""
        return re.sub(rf"{re.escape(str(self._copies))}/\d+", lambda _: str(self._source), text)

    def remove_copies(self) -> None:
        shutil.rmtree(self._copies, ignore_errors=True)
