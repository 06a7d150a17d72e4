"""The driver's side of the user's tools: a host process for each table, and a fork for each session."""

import asyncio
from pathlib import Path
from typing import Any

from rlctl.config.schema.tool import EnvironmentTool, UserTool
from rlctl.engine.common.fork_host import Connection, ForkHost, UserCodeFailure
from rlctl.engine.common.user_processes import kill_group
from rlctl.errors import BadInput
from rlctl.run.code import copy_of

_TRIES = 3


class ToolHost(ForkHost):
    """The process that has loaded one `[[tool]]` table. `host.py` is its entry point."""

    def __init__(
        self,
        place: str,
        settings: UserTool | EnvironmentTool,
        code: Path,
        output: Path | None,
        max_forks: int,
    ) -> None:
        """`code` is the run's copy of the user's files, and `output` is the file for what they print."""
        super().__init__("rlctl.engine.rollout.tools.host", code.parents[1], output)
        self.place = place
        self.settings = settings
        assert settings.path
        self._path = Path(settings.path)
        self._copy = copy_of(place, settings.path, code)
        self.slots = asyncio.Semaphore(max_forks)
        self.schemas: list[dict[str, Any]] = []

    async def start(self) -> None:
        self.schemas = await self.launch(self.settings.model_dump() | {"path": str(self._copy)})

    def session(self) -> "Session":
        return Session(self)

    def refusal(self, cause: str) -> BadInput:
        """Return the error for a tool that does not work. It names the user's file, not the run's copy."""
        return BadInput(
            f"{self.place} ({self._path})",
            cause.replace(str(self._copy.parent), str(self._path.parent)),
            "Fix the file. A run has a copy of it, and of the Python files and packages beside it.",
        )


class Session:
    """A fork of a host, made at the first request. If it dies, the requests are replayed in a new fork."""

    def __init__(self, host: ToolHost) -> None:
        self._host = host
        self._history: list[object] = []
        self._fork: tuple[Connection, int] | None = None
        self._has_slot = False

    async def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the fork's `Adapter`. Raises UserCodeFailure."""
        message = (method, *arguments)
        seconds = self._host.settings.timeout_seconds
        await self.reserve()
        for _ in range(_TRIES):
            try:
                replayed = [] if self._fork else self._history
                self._fork = self._fork or await self._host.fork()
                for request in (*replayed, message):
                    response = await self._fork[0].ask(request, seconds)
            except TimeoutError:
                self._end(kill=True)
                raise UserCodeFailure(f"no answer within {seconds:g} s", timed_out=True) from None
            except ConnectionError:
                self._end(kill=False)
            except asyncio.CancelledError:
                self._end(kill=True)
                raise
            else:
                self._history.append(message)
                return response
        raise UserCodeFailure("its process died")

    @property
    def is_used(self) -> bool:
        return bool(self._history)

    async def reserve(self) -> None:
        if not self._has_slot:
            self._has_slot = await self._host.slots.acquire()

    def _end(self, *, kill: bool) -> None:
        """Let go of the fork. An idle fork needs no kill, since it exits when its connection closes."""
        if self._fork:
            connection, group = self._fork
            self._fork = None
            if kill:
                kill_group(group)
            connection.socket.close()

    def close(self) -> None:
        self._end(kill=False)
        if self._has_slot:
            self._has_slot = False
            self._host.slots.release()
