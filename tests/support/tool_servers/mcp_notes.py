"""An MCP server on the official SDK. With a socket's file descriptor as its argument, it serves HTTP."""

import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ImageContent

KEY = "key-of-the-notes-server"


class PagedServer(MCPServer):
    async def _handle_list_tools(self, context, params):
        result = await super()._handle_list_tools(context, params)
        start = int(params.cursor) if params and params.cursor else 0
        result.next_cursor = str(start + 2) if start + 2 < len(result.tools) else None
        result.tools = result.tools[start : start + 2]
        return result


server = PagedServer("notes", log_level="ERROR")


@server.tool()
def note(text: str) -> str:
    """Keep a note."""
    with Path("notes.txt").open("a") as notes:
        print(text, file=notes)
    print(f"noted {text}", file=sys.stderr, flush=True)
    return " ".join(Path("notes.txt").read_text().split())


@server.tool()
def measure() -> CallToolResult:
    return CallToolResult(content=[], structured_content={"width": 3})


@server.tool()
def draw() -> CallToolResult:
    return CallToolResult(content=[ImageContent(data="AAAA", mime_type="image/png")])


@server.tool()
def spawn() -> str:
    child = subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    return f"{os.getpid()} {child.pid}"


@server.tool()
async def misbehave(how: str) -> str:
    if how == "hang":
        await asyncio.Event().wait()
    if how == "exit":
        os._exit(1)
    raise ToolError(f"{KEY} is refused")


def with_key(app):
    async def checked(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http" and headers.get(b"authorization") != f"Bearer {KEY}".encode():
            status = 401
        elif scope.get("query_string") == b"no-handshake" and b"mcp-protocol-version" not in headers:
            status = 400
        else:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": status})
        return await send({"type": "http.response.body"})

    return checked


if __name__ == "__main__" and sys.argv[1:]:
    import uvicorn

    config = uvicorn.Config(with_key(server.streamable_http_app()), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
elif __name__ == "__main__":
    server.run()
