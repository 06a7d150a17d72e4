"""A recipe's tools and environment, and one episode's sessions with them."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from rlctl.config.recipe import Recipe
from rlctl.config.schema.tool import CodeTool, EnvironmentTool, Episode, FunctionTool, McpTools, UserTool
from rlctl.engine.chat.tool_calls import Call
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.fork_host import UserCodeFailure
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.rollout.tools.adapters import ToolResult
from rlctl.engine.rollout.tools.servers import Server, ServerFailure, ServerSession
from rlctl.engine.rollout.tools.sessions import Session, ToolHost
from rlctl.engine.sandbox.results import SandboxDown, mask_addresses
from rlctl.engine.sandbox.service import SandboxService
from rlctl.errors import BadInput
from rlctl.rewards.types import Truth
from rlctl.text.display import encodable

Host = ToolHost | Server


class EpisodeError(Exception):
    """An episode cannot go on, through no fault of the model's."""


def _interpreter_schema(name: str) -> dict[str, Any]:
    code = {"type": "string", "description": "The program."}
    function = {
        "name": name,
        "description": "Run a Python program, and get what it prints. Nothing is kept between calls.",
        "parameters": {"type": "object", "properties": {"code": code}, "required": ["code"]},
    }
    return {"type": "function", "function": function}


def _host(
    place: str, table: UserTool | EnvironmentTool | McpTools, limits: Episode, code: Path, output: Path | None
) -> Host:
    """Return what runs a table. A server's client library is slow to import, so only its users do."""
    if isinstance(table, McpTools):
        from rlctl.engine.rollout.tools.mcp_server import McpServer

        return McpServer(place, table, code, output, limits.max_processes)
    if isinstance(table, EnvironmentTool) and table.url:
        from rlctl.engine.rollout.tools.openenv_server import OpenEnvServer

        return OpenEnvServer(place, table, limits.describe_tools, limits.max_processes)
    return ToolHost(place, table, code, output, limits.max_processes)


class Toolbox:
    """Loads each `[[tool]]` table, in a host process or from its server, and collects the tools' schemas."""

    def __init__(
        self,
        recipe: Recipe,
        code: Path,
        sandbox: SandboxService,
        output: Path | None = None,
        redact: Callable[[str], str] = str,
    ) -> None:
        self.sandbox = sandbox
        self.redact = redact
        self._tables = recipe.tool
        self.hosts = {
            index: _host(f"tool.{index}", table, recipe.episode, code, output)
            for index, table in enumerate(recipe.tool)
            if not isinstance(table, CodeTool)
        }
        hosts = self.hosts.values()
        self.environment = next((host for host in hosts if isinstance(host.settings, EnvironmentTool)), None)
        self.schemas: list[dict[str, Any]] = []
        self.owners: dict[str, Host | None] = {}
        """The host of each tool, by the name that the model calls. The code interpreter has no host."""

    async def __aenter__(self) -> Self:
        """Load every tool, so that a tool that cannot be loaded is refused now."""
        try:
            await gather_or_cancel(host.start() for host in self.hosts.values())
            for index, table in enumerate(self._tables):
                if isinstance(table, CodeTool):
                    schemas = [_interpreter_schema(table.name)]
                else:
                    schemas = self.hosts[index].schemas
                for name in (schema["function"]["name"] for schema in schemas):
                    if name in self.owners:
                        raise BadInput(f"tool.{index}", f"two tools are called {name!r}", "Rename one.")
                    self.owners[name] = self.hosts.get(index)
                self.schemas += schemas
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for host in self.hosts.values():
            await host.stop()


class EpisodeTools:
    """One episode's sessions with the tools and the environment. The methods raise EpisodeError."""

    def __init__(self, toolbox: Toolbox, truth: Truth) -> None:
        self._toolbox = toolbox
        self._truth = truth
        stateful = (host for host in toolbox.hosts.values() if not isinstance(host.settings, FunctionTool))
        self._sessions = {host: host.session() for host in stateful}
        self.counts = Counter[str]()
        self.tool_rewards: list[float] = []
        self.is_over = False
        """Whether a call to the environment's own tools has ended the episode."""

    async def reset(self, seed: int) -> Messages:
        """Reset the environment, if there is one, and return its first observation."""
        if not (host := self._toolbox.environment):
            return []
        messages = await self._ask(host, "reset", self._truth.ground_truth, self._truth.extra_info, seed)
        return [message | {"content": self._sanitize(message["content"])} for message in messages]

    async def step(self, action: str) -> str | None:
        """Return the observation for a turn that called no tool. None ends the episode."""
        if not (host := self._toolbox.environment):
            return None
        observation, done = await self._ask(host, "step", action)
        return None if done else self._sanitize(observation)

    async def call(self, call: Call) -> str:
        if self.is_over:
            return "Error: the episode is over."
        try:
            result = await self._call(call)
        except ServerFailure as error:
            raise EpisodeError(f"the tool {call.name}: {error}") from None
        except UserCodeFailure as error:
            result = ToolResult(f"Error: {error}", failed=True)
            self.counts["tools/timeouts"] += 1 if error.timed_out else 0
        if result.unreadable:
            raise EpisodeError(f"the tool {call.name}: {result.text}")
        self.counts.update({"tools/calls": 1, "tools/errors": 1 if result.failed else 0})
        if result.reward is not None:
            self.tool_rewards.append(result.reward)
        self.is_over = result.ends_episode
        return self._sanitize(result.text)

    async def _call(self, call: Call) -> ToolResult:
        if call.name not in self._toolbox.owners:
            names = ", ".join(self._toolbox.owners)
            return ToolResult(
                f"Error: there is no tool {call.name!r:.80}. The tools are: {names}.", failed=True
            )
        if not (host := self._toolbox.owners[call.name]):
            return await self._run_code(call.arguments)
        if host in self._sessions:
            session = await self._session(host)
            return ToolResult(*await session.ask("call", call.name, call.arguments, self._truth.extra_info))
        with closing(host.session()) as session:
            return ToolResult(*await session.ask("call", call.name, call.arguments, None))

    async def _run_code(self, arguments: dict[str, Any]) -> ToolResult:
        if not isinstance(code := arguments.get("code"), str):
            return ToolResult("Error: code: it is required, and must be text", failed=True)
        try:
            result = await self._toolbox.sandbox.run(code, eager=True)
        except SandboxDown as error:
            raise EpisodeError(f"the sandbox is down: {error}") from None
        self.counts["tools/timeouts"] += 1 if result.limit == "time" else 0
        parts = [result.stdout.rstrip(), result.stderr.rstrip()]
        if result.limit or (result.status and not result.stderr.strip()):  # stderr does not show the failure
            parts.append(f"Error: {result.failure}")
        return ToolResult(
            mask_addresses("\n".join(filter(None, parts))) or "(nothing was printed)", bool(result.failure)
        )

    async def finish(self) -> float:
        """End the sessions that were used, and return the episode's total reward from them."""
        used = [host for host, session in self._sessions.items() if session.is_used]
        return sum(self.tool_rewards) + sum([float(await self._ask(host, "close")) for host in used])

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()

    async def _session(self, host: Host) -> Session | ServerSession:
        """Return a host's session. Slots are reserved at every host, in one order, to avoid a deadlock."""
        for session in self._sessions.values():
            await session.reserve()
        return self._sessions[host]

    async def _ask(self, host: Host, method: str, *arguments: object) -> Any:
        try:
            return await (await self._session(host)).ask(method, *arguments)
        except UserCodeFailure as error:
            raise EpisodeError(f"{host.place}, in {method}: {error}") from None

    def _sanitize(self, text: str) -> str:
        return encodable(self._toolbox.redact(text))
