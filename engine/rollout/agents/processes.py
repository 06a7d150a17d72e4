"""The driver's side of the user's agent: the endpoint, a host process, and a process for each episode."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

import psutil

from rlctl.config.recipe import Recipe
from rlctl.engine.common.fork_host import ForkHost, UserCodeFailure
from rlctl.engine.common.working_copy import resolve_command
from rlctl.engine.endpoint.types import ChatBackend
from rlctl.engine.rollout.agents.admission import Admission
from rlctl.engine.rollout.agents.call_watch import CallWatch
from rlctl.engine.rollout.agents.canned import CannedBackend
from rlctl.engine.rollout.agents.exits import AgentExit, AgentKilled, judge_exit
from rlctl.engine.rollout.agents.supervisor import Report, Request
from rlctl.engine.rollout.agents.variables import agent_variables
from rlctl.engine.sandbox.results import mask_addresses
from rlctl.errors import BadInput, RlctlError
from rlctl.run.agent_files import COPIED
from rlctl.system.processes import end_tagged
from rlctl.text.display import encodable

if TYPE_CHECKING:
    from rlctl.engine.endpoint.server import Endpoint

__all__ = ["AgentExit", "AgentKilled", "AgentProcesses"]

MODEL_NAME = "policy"
"""The model's own name is not used, since clients change their requests for names that they know."""
_EPISODE_TAG = "RLCTL_EPISODE"
_ENDING_SECONDS = 10.0
_IMPORT_KEY_REFUSAL = (
    "This key is no episode's: its client was made when a module outside the agent's folder was imported. "
    "Make the client in the agent's function, or use agent.command."
)


class AgentProcesses(ForkHost):
    """Runs a recipe's agent, once for each episode. Without an agent, nothing is started."""

    def __init__(
        self, recipe: Recipe, code: Path, output: Path | None = None, redact: Callable[[str], str] = str
    ) -> None:
        """`code` is the run's copy of the user's files. `output` gets what the agent's import prints."""
        self._copies = code.resolve().with_name("episodes")
        super().__init__("rlctl.engine.rollout.agents.host", self._copies, output)
        self._recipe = recipe
        self._code = code.resolve() / "agent"
        self._source = recipe.agent.source
        self.redact = redact
        self._cleanup = contextlib.AsyncExitStack()
        self._endpoint: Endpoint

    async def __aenter__(self) -> Self:
        """Load the agent, so that an agent that cannot be started is refused now."""
        if not self._recipe.has_agent:
            return self
        from rlctl.engine.endpoint.server import Endpoint

        self._admission = Admission(self._recipe.agent.max_processes)
        self._copies.mkdir(exist_ok=True)
        self._cleanup.callback(shutil.rmtree, self._copies, ignore_errors=True)
        try:
            self._endpoint = await self._cleanup.enter_async_context(Endpoint(MODEL_NAME))
            await self.start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()
        await self._cleanup.aclose()

    async def start(self) -> None:
        """Start the host. While it imports the agent, it has a key of its own for a canned model."""
        agent = self._recipe.agent
        canned = CannedBackend(max_calls=1000)
        key = self._cleanup.enter_context(self._endpoint.open_key(canned))
        variables = agent_variables(os.environ, self._endpoint.base_url, self._endpoint.model)
        settings = {
            "variables": variables | {"OPENAI_API_KEY": key, "RLCTL_SEED": "0"},
            "code": self._code,
            "source": self._source,
            "folder": self._copies / "host",
            "command": agent.command
            and resolve_command("agent.command", agent.command, self._code, self._source, variables["PATH"]),
            "file": Path(agent.path or "").name,
            "function": agent.function,
        }
        await self.launch(settings)
        canned.refusal = _IMPORT_KEY_REFUSAL

    def refusal(self, cause: str, fix: str = "Fix the agent.") -> BadInput:
        place = f"agent ({self._recipe.agent.path})" if self._recipe.agent.path else "agent.command"
        return BadInput(place, self._clean(cause), f"{fix} It runs in a copy of {self._source}. {COPIED}")

    async def run(self, row: dict[str, Any], seed: int, backend: ChatBackend) -> AgentExit:
        """Play an episode, whose calls go to `backend`. Raises AgentKilled."""
        calls = CallWatch(backend, self._recipe.agent.timeout_seconds)
        async with self._admission.admit(calls.first_call) as slot:
            folder = str(self._copies / str(slot))
            with self._endpoint.open_key(calls) as key:
                variables = {
                    "OPENAI_API_KEY": key,
                    "RLCTL_SEED": str(seed),
                    "PWD": folder,
                    _EPISODE_TAG: folder,
                }
                report, timed_out = await self._supervise(Request(row, seed, folder, variables), calls)

        def clean(text: str) -> str:
            return self._clean(text.replace(key, "<OPENAI_API_KEY>"))

        return judge_exit(self._recipe, report, calls, clean, timed_out=timed_out)

    async def _supervise(self, request: Request, calls: CallWatch) -> tuple[Report, bool]:
        """Return the supervisor's report, and whether the agent timed out. No process of it is then left."""
        connection, supervisor = await self.fork()
        report = asyncio.create_task(connection.ask(request, None))
        try:
            with calls.counting():
                await asyncio.wait([report, calls.timed_out], return_when=asyncio.FIRST_COMPLETED)
            timed_out = not report.done()
        finally:
            with connection.socket:
                try:
                    if not report.done():
                        connection.socket.shutdown(socket.SHUT_WR)
                        await asyncio.wait([report], timeout=_ENDING_SECONDS)
                finally:
                    is_lost = report.cancel() or isinstance(report.exception(), OSError)
                    await asyncio.wait([report])  # the socket must not be closed while the loop polls it
            if is_lost:
                await asyncio.to_thread(_kill_unsupervised, supervisor, request.folder)
        if is_lost:
            raise AgentKilled
        try:
            return Report(*report.result()), timed_out
        except UserCodeFailure as error:
            fix = "Check the free disk space and memory, or lower agent.max_processes."
            raise RlctlError("agent", f"an episode cannot be started: {error}", fix) from None

    def _clean(self, text: str) -> str:
        """Redact a text, and remove what differs from run to run: folders, the port and addresses."""
        text = re.sub(rf"{re.escape(str(self._copies))}/\w+", lambda _: str(self._source), text)
        text = re.sub(rf"(:|port[= ]|', ){urlsplit(self._endpoint.base_url).port}\b", r"\1<port>", text)
        return encodable(mask_addresses(self.redact(text)))


def _kill_unsupervised(session: int, tag: str) -> None:
    """Kill the processes of an episode whose supervisor has died or does not respond."""
    end_tagged(_EPISODE_TAG, tag, _ENDING_SECONDS)
    for pid in psutil.pids():  # a fork that has run no program does not show the tag
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, signal.SIGKILL)
