"""The driver's side of the user's tools: a host for each table, and a fork of it for each session."""

import asyncio
import json
import socket
from pathlib import Path
from typing import Any

from rlctl.config.schema.tool import UserTool
from rlctl.engine.common.user_processes import LOADING_SECONDS, kill_group, start
from rlctl.errors import BadInput
from rlctl.run.code import copy_of
from rlctl.system.environment import python

_LONGEST_ANSWER = 2**26
_TRIES = 3


class Failed(Exception):
    """The user's code raised, died or took too long."""

    def __init__(self, cause: str, *, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.timed_out = timed_out


class _Line:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self.end = end

    async def ask(self, message: object, seconds: float) -> Any:
        """With no message, only listen. Raises Failed, TimeoutError, or ConnectionError if it died."""
        loop, data = asyncio.get_running_loop(), bytearray()
        async with asyncio.timeout(seconds):
            if message:
                await loop.sock_sendall(self.end, json.dumps(message, default=str).encode() + b"\n")
            while not data.endswith(b"\n"):
                if not (more := await loop.sock_recv(self.end, 2**16)) or len(data) > _LONGEST_ANSWER:
                    raise ConnectionError
                data += more
        if "error" in (answer := json.loads(data)):
            raise Failed(answer["error"])
        return answer["value"]


class Host:
    def __init__(self, place: str, settings: UserTool, code: Path, output: Path | None, forks: int) -> None:
        """`code` is the run's copy of the user's files; `output` takes what they print."""
        self.place, self.settings, self._output, self._folder = place, settings, output, code.parents[1]
        self._copy = copy_of(place, settings.path, code)
        self._process: asyncio.subprocess.Process | None = None
        self._turn, self.room = asyncio.Lock(), asyncio.Semaphore(forks)
        self.schemas: list[dict[str, Any]] = []

    async def start(self) -> None:
        for _ in range(_TRIES):
            await self.stop()
            ours, theirs = socket.socketpair()
            with theirs:
                self._line = _Line(ours)
                self._process = await start(
                    python("rlctl.engine.rollout.tools.host", str(theirs.fileno())),
                    self._folder,
                    self._output,
                    {"PYTHONHASHSEED": "0"},
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            try:
                settings = self.settings.model_dump() | {"path": str(self._copy)}
                self.schemas = await self._line.ask(settings, LOADING_SECONDS)
                return
            except (Failed, TimeoutError) as error:
                cause = str(error) or f"it took over {LOADING_SECONDS:g} s"
                break
            except ConnectionError:
                cause = "its process died"
        raise self.refusal(f"it cannot be loaded: {cause}")

    def refusal(self, cause: str) -> BadInput:
        """Speaks of the user's own file, not of the run's copy."""
        return BadInput(
            f"{self.place} ({self.settings.path})",
            cause.replace(str(self._copy.parent), str(Path(self.settings.path).parent)),
            "Mend the file. A run has a copy of it, and of the Python files and packages beside it.",
        )

    async def stop(self) -> None:
        if process := self._process:
            self._process = None
            self._line.end.close()
            if process.returncode is None:
                kill_group(process.pid)
            await process.wait()

    async def fork(self) -> tuple[_Line, int]:
        """Returns its line and its process id. A host that has died is started again."""
        async with self._turn:
            for _ in range(_TRIES):
                ours, theirs = socket.socketpair()
                try:
                    with theirs:
                        socket.send_fds(self._line.end, [b"1"], [theirs.fileno()])
                    return (line := _Line(ours)), await line.ask(None, LOADING_SECONDS)
                except OSError:
                    ours.close()
                    await self.start()
        raise self.refusal("its process dies whenever it forks")


class Session:
    """A process of its own, from the first question on. If that is lost, another is asked the same again."""

    def __init__(self, host: Host) -> None:
        self._host, self._history = host, list[object]()
        self._fork: tuple[_Line, int] | None = None
        self.has_room = False

    async def ask(self, *message: object) -> Any:
        """Raises Failed."""
        seconds = self._host.settings.timeout_seconds
        await self.reserve()
        for _ in range(_TRIES):
            try:
                earlier = [] if self._fork else self._history
                self._fork = self._fork or await self._host.fork()
                for one in (*earlier, message):
                    answer = await self._fork[0].ask(one, seconds)
            except TimeoutError:
                self._end(kill=True)
                raise Failed(f"no answer within {seconds:g} s", timed_out=True) from None
            except ConnectionError:
                self._end(kill=False)
            except asyncio.CancelledError:
                self._end(kill=True)
                raise
            else:
                self._history.append(message)
                return answer
        raise Failed("its process died")

    @property
    def is_used(self) -> bool:
        return bool(self._history)

    async def reserve(self) -> None:
        if not self.has_room:
            self.has_room = await self._host.room.acquire()

    def _end(self, *, kill: bool) -> None:
        """An idle fork ends when its line does."""
        if self._fork:
            (line, group), self._fork = self._fork, None
            if kill:
                kill_group(group)
            line.end.close()

    def close(self) -> None:
        self._end(kill=False)
        if self.has_room:
            self.has_room = False
            self._host.room.release()
