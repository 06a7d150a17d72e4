"""Calls the tools of an MCP server through the official SDK, on a new connection for each episode."""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import httpx2
import mcp
from mcp.client import Transport
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from rlctl.config.schema.tool import McpTools
from rlctl.engine.common.fork_host import UserCodeFailure
from rlctl.engine.common.user_processes import LOADING_SECONDS
from rlctl.engine.rollout.tools.adapters import ToolResult
from rlctl.engine.rollout.tools.mcp_program import Program
from rlctl.engine.rollout.tools.mcp_results import tool_result, tool_schema
from rlctl.engine.rollout.tools.servers import Client, Connection, Server, ServerFailure, cause_of, json_fault
from rlctl.errors import BadInput
from rlctl.run.agent_files import COPIED
from rlctl.system.machine import count_cpus

_MAX_PAGES = 1000
_REFUSALS = (401, 403, 429)


class _HandshakeRejected(ServerFailure):
    """The server answered the first request with an error."""


class McpServer(Server):
    settings: McpTools

    def __init__(
        self, place: str, settings: McpTools, code: Path, output: Path | None, max_sessions: int
    ) -> None:
        """`code` is the run's copy of the user's files, and `output` is the file for the server's stderr."""
        super().__init__(place, settings, settings.url or shlex.join(settings.command), max_sessions)
        self.program = Program(place, settings, code, output) if settings.command else None
        self.mode = "legacy"
        """The handshake is tried first. Only it gives a session over HTTP, and a server on version 1 of the
        SDK logs pages of errors when it is asked for the newer protocol."""
        self.tls = httpx2.create_ssl_context()  # shared, since reading the certificates is slow
        # Hundreds of programs that start at once would all miss their deadline.
        self.starts = asyncio.Semaphore(max_sessions if settings.url else count_cpus())
        self.fix = (
            "Start the server, and give the address of its streamable HTTP endpoint. It often ends in /mcp."
            if settings.url
            else f"It must serve MCP on stdin and stdout, and runs in a copy of {settings.folder}. {COPIED}"
        )

    def client(self) -> "McpClient":
        return McpClient(self)

    async def stop(self) -> None:
        await super().stop()
        if self.program:
            self.program.remove_copies()

    async def load(self) -> None:
        try:
            listed = await self._list_tools()
        except _HandshakeRejected:
            self.mode = "auto"
            listed = await self._list_tools()
        if not listed:
            raise ServerFailure("the server has no tools")
        names = [tool.name for tool in listed]
        if missing := [name for name in self.settings.tools if name not in names]:
            cause = f"the server has no tool {missing[0]!r}"
            raise BadInput(f"{self.place}.tools", cause, f"Choose from: {', '.join(names)}.")
        self.schemas = [
            tool_schema(tool.name, tool.description, tool.input_schema)
            for tool in listed
            if tool.name in (self.settings.tools or names)
        ]

    async def _list_tools(self) -> list[mcp.Tool]:
        client = self.client()
        try:
            return await client.list_tools()
        finally:
            client.disconnect(then=lambda: None)


class McpClient(Client):
    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._settings = server.settings
        self._connection: Connection[mcp.Client] | None = None
        self._http_failure = ""

    async def list_tools(self) -> list[mcp.Tool]:
        client = await self._connect()
        tools: list[mcp.Tool] = []
        cursor = None
        for _ in range(_MAX_PAGES):
            async with self._server.deadline():
                page = await client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
        raise ServerFailure(f"its list of tools has over {_MAX_PAGES} pages")

    async def call(self, name: str, arguments: dict[str, Any], extra_info: Any) -> ToolResult:
        if fault := json_fault(arguments):
            return ToolResult(f"Error: {fault}", failed=True)
        client = await self._connect()
        self._http_failure = ""
        seconds = self._settings.timeout_seconds
        try:
            async with asyncio.timeout(seconds):
                result = await client.call_tool(name, arguments)
        except TimeoutError:
            raise UserCodeFailure(f"no answer within {seconds:g} s", timed_out=True) from None
        except MCPError as error:
            if self._http_failure or isinstance(error, ConnectionClosedError | SessionNotFoundError):
                raise ServerFailure(self._http_failure or f"the server is gone: {error}") from None
            return ToolResult(f"Error: {error}", failed=True)
        except Exception as error:  # such as a response that is not a tool's result
            raise ServerFailure(cause_of(error)) from None
        content = [part.model_dump(mode="json") for part in result.content]
        shown = tool_result(content, result.structured_content, result.is_error)
        program = self._server.program
        return shown._replace(text=program.with_source_paths(shown.text)) if program else shown

    async def close(self) -> float:
        """End the episode. MCP tools give no reward."""
        return 0.0

    def disconnect(self, then: Callable[[], None]) -> None:
        if self._connection:
            self._connection.close(then)
        else:
            then()

    async def _connect(self) -> mcp.Client:
        if self._connection:
            return await self._connection.get()
        seconds = self._settings.timeout_seconds if self._settings.url else LOADING_SECONDS
        async with self._server.starts:
            self._connection = Connection(self._server, self._open())
            try:
                async with asyncio.timeout(seconds):
                    return await self._connection.get()
            except TimeoutError:
                raise ServerFailure(f"the server did not answer within {seconds:g} s") from None
            except ServerFailure as error:
                cause = error.__cause__
                is_answer = isinstance(cause, MCPError) and not isinstance(cause, ConnectionClosedError)
                kind = _HandshakeRejected if is_answer else ServerFailure
                raise kind(self._http_failure or f"no connection to the server ({error})") from None

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[mcp.Client]:
        program = self._server.program
        async with (
            program.transport() if program else self._http_transport() as transport,
            # The model is shown what the server returned, even if that breaks the tool's output schema.
            mcp.Client(transport, mode=self._server.mode, validate_tool_results=False) as client,
        ):
            yield client

    @contextlib.asynccontextmanager
    async def _http_transport(self) -> AsyncIterator[Transport]:
        server = self._server
        assert server.settings.url
        async with httpx2.AsyncClient(
            headers=server.headers,
            verify=server.tls,
            timeout=httpx2.Timeout(None),  # connecting and each call have their own deadline
            event_hooks={"response": [self._note_status]},
        ) as http:
            yield streamable_http_client(
                server.settings.url, http_client=http, keep_open_on_network_error=True
            )

    async def _note_status(self, response: httpx2.Response) -> None:
        """Keep a status that is the server's fault. The SDK reports it as it does a wrong argument."""
        if response.request.method == "POST" and (
            response.is_server_error or response.status_code in _REFUSALS
        ):
            self._http_failure = f"the server answered {response.status_code} {response.reason_phrase}"
