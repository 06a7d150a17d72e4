"""Plays episodes on an OpenEnv server, each in a session of its own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from rlctl.config.schema.tool import EnvironmentTool
from rlctl.engine.rollout.tools.adapters import ToolResult
from rlctl.engine.rollout.tools.environment import row_options
from rlctl.engine.rollout.tools.mcp_results import tool_schema
from rlctl.engine.rollout.tools.observations import first_messages, step_of
from rlctl.engine.rollout.tools.openenv_messages import ActionFormat, InvalidAction, call_result, shown_part
from rlctl.engine.rollout.tools.openenv_sessions import SessionQueue
from rlctl.engine.rollout.tools.openenv_socket import (
    ErrorResponse,
    Socket,
    action_schema,
)
from rlctl.engine.rollout.tools.servers import Client, Connection, Server, ServerFailure, json_fault
from rlctl.system.user_code import finite


class OpenEnvServer(Server):
    settings: EnvironmentTool
    fix = "Start the OpenEnv server, give its address without a path such as /ws, and read its log."

    def __init__(self, place: str, settings: EnvironmentTool, describes: bool, max_sessions: int) -> None:
        """With `describes`, the first observation tells the model the schema of a JSON action."""
        assert settings.url
        super().__init__(place, settings, settings.url, max_sessions)
        self.url = settings.url
        self.describes = describes
        self.sessions = SessionQueue(self, self.url)

    def client(self) -> "OpenEnvClient":
        return OpenEnvClient(self)

    async def load(self) -> None:
        async with self.deadline():
            self.actions = ActionFormat(await action_schema(self.url, self.headers))
        if self.actions.is_tool_call:
            connection, response = await self.sessions.open("step", {"type": "list_tools"})
            connection.close()
            if not (tools := response["observation"].get("tools")):
                raise ServerFailure("its actions have no fields, and it lists no tools")
            self.schemas = [
                tool_schema(one["name"], one["description"], one["input_schema"]) for one in tools
            ]


@contextlib.contextmanager
def _reading_observation() -> Iterator[None]:
    """An observation that cannot be shown, such as an image, is the server's fault."""
    try:
        yield
    except TypeError as error:
        raise ServerFailure(str(error)) from None


class OpenEnvClient(Client):
    def __init__(self, server: OpenEnvServer) -> None:
        self._server = server
        self._connection: Connection[Socket] | None = None
        self._step_rewards = 0.0
        self._history: list[tuple[dict[str, Any], dict[str, Any]]] = []
        """The options of the reset and the accepted actions, each with its response."""

    async def reset(self, ground_truth: Any, extra_info: Any, seed: int) -> list[dict[str, str]]:
        server = self._server
        options = {"seed": seed} | server.settings.kwargs | row_options(ground_truth, extra_info)
        self._connection, response = await server.sessions.open("reset", options)
        self._history = [(options, response)]
        with _reading_observation():
            messages = first_messages(shown_part(response["observation"]))
        if server.describes and (instruction := server.actions.instruction):
            observed = messages.pop()["content"] + "\n\n" if messages else ""
            messages.append({"role": "user", "content": observed + instruction})
        return messages

    async def step(self, turn: str) -> tuple[str, bool]:
        if self._server.actions.is_tool_call:  # as with other tools, a turn without a call is the answer
            return "", True
        try:
            observation, reward, done = await self._act(self._server.actions.action(turn))
        except InvalidAction as error:
            return f"Error: the action is invalid: {error}", False
        self._step_rewards += reward or 0.0
        with _reading_observation():
            return step_of((shown_part(observation), done))[:2]

    async def call(self, name: str, arguments: dict[str, Any], extra_info: Any) -> ToolResult:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        try:
            observation, reward, done = await self._act(action)
        except InvalidAction as error:
            return ToolResult(f"Error: {error}", failed=True)
        with _reading_observation():
            return call_result(observation)._replace(reward=reward, ends_episode=done)

    async def close(self) -> float:
        """End the episode, and return its reward. The rewards of calls were returned with their results."""
        return self._step_rewards

    def disconnect(self, then: Callable[[], None]) -> None:
        if self._connection:
            self._connection.close(then)
        else:
            then()

    async def _act(self, action: dict[str, Any]) -> tuple[dict[str, Any], float | None, bool]:
        """Send an action, and return the observation, the reward and whether the episode is over."""
        if fault := json_fault(action):
            raise InvalidAction(fault)
        try:
            response = await self._step(action)
        except ErrorResponse as error:
            if error.is_failed_validator:
                await self._replay()
                raise InvalidAction("the server rejected its values") from None
            if faults := self._server.actions.faults(action, error.errors):
                raise InvalidAction(faults) from None
            raise
        self._history.append((action, response))
        reward = finite(given := response.get("reward"))
        if reward is None and given is not None:
            raise ServerFailure(f"the server gave the reward {given!r:.80}, and not a finite number")
        return response["observation"], reward, bool(response.get("done"))

    async def _step(self, action: dict[str, Any]) -> dict[str, Any]:
        assert self._connection
        async with self._server.deadline():
            return await (await self._connection.get()).ask("step", action)

    async def _replay(self) -> None:
        """Bring a new session to the state of the one that the server has ended."""
        self.disconnect(then=lambda: None)
        (options, _), *steps = self._history
        self._connection, opening = await self._server.sessions.open("reset", options)
        responses = [opening, *[await self._step(action) for action, _ in steps]]
        if any(
            shown_part(new["observation"]) != shown_part(old["observation"])
            for new, (_, old) in zip(responses, self._history, strict=True)
        ):
            raise ServerFailure("an invalid action ended the session, and a new session played differently")
