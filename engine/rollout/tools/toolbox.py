"""A recipe's tools, and what one episode has of them."""

import resource
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from rlctl.config.recipe import Recipe
from rlctl.config.schema.tool import CodeTool, EnvironmentTool, FunctionTool
from rlctl.engine.chat.tool_calls import Call
from rlctl.engine.common.concurrency import gather_or_cancel
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.rollout.tools.adapters import Said
from rlctl.engine.rollout.tools.sessions import Failed, Host, Session
from rlctl.engine.sandbox.results import SandboxDown, steady
from rlctl.engine.sandbox.service import SandboxService
from rlctl.errors import BadInput
from rlctl.rewards.types import Truth
from rlctl.text.display import encodable


class Broken(Exception):
    """An episode cannot go on, through no fault of the model's."""


def _interpreter_schema(name: str) -> dict[str, Any]:
    code = {"type": "string", "description": "The program."}
    function = {
        "name": name,
        "description": "Run a Python program, and get what it prints. Nothing is kept between calls.",
        "parameters": {"type": "object", "properties": {"code": code}, "required": ["code"]},
    }
    return {"type": "function", "function": function}


class Toolbox:
    def __init__(
        self,
        recipe: Recipe,
        code: Path,
        sandbox: SandboxService,
        output: Path | None = None,
        redact: Callable[[str], str] = str,
    ) -> None:
        self.sandbox, self.redact, self._tables = sandbox, redact, recipe.tool
        self.hosts = {
            index: Host(f"tool.{index}", one, code, output, recipe.episode.max_processes)
            for index, one in enumerate(recipe.tool)
            if not isinstance(one, CodeTool)
        }
        hosts = self.hosts.values()
        self.environment = next((one for one in hosts if isinstance(one.settings, EnvironmentTool)), None)
        self.schemas: list[dict[str, Any]] = []
        self.owners: dict[str, Host | None] = {}
        """By the name that the model calls. The interpreter has no host."""

    async def __aenter__(self) -> Self:
        """Load every tool, so that one that cannot be loaded is found now."""
        if self.hosts:  # each fork takes a socket
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        try:
            await gather_or_cancel(host.start() for host in self.hosts.values())
            for index, table in enumerate(self._tables):
                own = (
                    [_interpreter_schema(table.name)]
                    if isinstance(table, CodeTool)
                    else self.hosts[index].schemas
                )
                for name in (schema["function"]["name"] for schema in own):
                    if name in self.owners:
                        raise BadInput(f"tool.{index}", f"two tools are called {name!r}", "Rename one.")
                    self.owners[name] = self.hosts.get(index)
                self.schemas += own
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for host in self.hosts.values():
            await host.stop()


class Kit:
    """One episode's. Its methods raise Broken."""

    def __init__(self, box: Toolbox, truth: Truth) -> None:
        self._box, self._truth = box, truth
        stateful = (host for host in box.hosts.values() if not isinstance(host.settings, FunctionTool))
        self._sessions = {host: Session(host) for host in stateful}
        self.counts = Counter[str]()
        self.tool_rewards: list[float] = []

    async def reset(self, seed: int) -> Messages:
        """The environment's first observation, if there is one."""
        if not (host := self._box.environment):
            return []
        messages = await self._ask(host, "reset", *self._truth[1:], seed)
        return [message | {"content": self._clean(message["content"])} for message in messages]

    async def step(self, action: str) -> str | None:
        """What answers a turn that called no tool. None ends the episode."""
        if not (host := self._box.environment):
            return None
        observation, done = await self._ask(host, "step", action)
        return None if done else self._clean(observation)

    async def call(self, call: Call) -> str:
        try:
            said = await self._call(call)
        except Failed as error:
            said = Said(f"Error: {error}", failed=True)
            self.counts["tools/timeouts"] += error.timed_out
        if said.unreadable:
            raise Broken(f"the tool {call.name}: {said.text}")
        self.counts.update({"tools/calls": 1, "tools/errors": said.failed})
        self.tool_rewards += [] if said.reward is None else [said.reward]
        return self._clean(said.text)

    async def _call(self, call: Call) -> Said:
        if call.name not in self._box.owners:
            names = ", ".join(self._box.owners)
            return Said(f"Error: there is no tool {call.name!r:.80}. The tools are: {names}.", failed=True)
        if not (host := self._box.owners[call.name]):
            return await self._interpret(call.arguments)
        if host in self._sessions:
            session = await self._session(host)
            return Said(*await session.ask("call", call.name, call.arguments, self._truth.extra_info))
        with closing(Session(host)) as session:
            return Said(*await session.ask("call", call.name, call.arguments, None))

    async def _interpret(self, arguments: dict[str, Any]) -> Said:
        if not isinstance(code := arguments.get("code"), str):
            return Said("Error: code: it is required, and must be text", failed=True)
        try:
            result = await self._box.sandbox.run(code, eager=True)
        except SandboxDown as error:
            raise Broken(f"the sandbox is down: {error}") from None
        self.counts["tools/timeouts"] += result.limit == "time"
        silent = result.limit or (result.status and not result.stderr.strip())
        parts = [result.stdout.rstrip(), result.stderr.rstrip(), f"Error: {result.trouble}" * bool(silent)]
        return Said(steady("\n".join(filter(None, parts))) or "(nothing was printed)", bool(result.trouble))

    async def finish(self) -> float:
        """What the episode has earned."""
        used = [host for host, session in self._sessions.items() if session.is_used]
        return sum(self.tool_rewards) + sum([float(await self._ask(host, "close")) for host in used])

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()

    async def _session(self, host: Host) -> Session:
        """Room is taken at every host at once, in one order, or two episodes could wait for each other."""
        for session in self._sessions.values():
            await session.reserve()
        return self._sessions[host]

    async def _ask(self, host: Host, *message: object) -> Any:
        try:
            return await (await self._session(host)).ask(*message)
        except Failed as error:
            raise Broken(f"{host.place}, in {message[0]}: {error}") from None

    def _clean(self, text: str) -> str:
        return encodable(self._box.redact(text))
