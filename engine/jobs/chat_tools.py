"""Runs a served model's tools for `rlctl chat`: `python -m rlctl.engine.jobs.chat_tools FOLDER DESCRIPTOR`.

Each message on the socket is a line of JSON. `rlctl/client/tool_process.py` is the other side.
"""

import asyncio
import json
import socket
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.chat.tool_calls import Call
from rlctl.engine.models import files
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rollout.tools.toolbox import EpisodeError, EpisodeTools, Toolbox
from rlctl.errors import RlctlError
from rlctl.rewards.types import Truth
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment
from rlctl.system.remote.variables import credentials_withheld

_MAX_MESSAGE_BYTES = 2**26


class _ToolServer:
    def __init__(self, folder: RunFolder, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._folder, self._reader, self._writer = folder, reader, writer
        plan = Plan.read(folder.plan)
        self._recipe = plan.recipe
        tokenizer = files.load_tokenizer(folder.tokenizer, plan.model.trusted)
        self._renderer = Renderer(tokenizer, self._recipe, plan.model.stop_tokens, plan.rendered_at)

    def send(self, **message: object) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")

    async def run(self) -> None:
        """Send the tools' schemas, and then run calls until the socket closes."""
        folder = self._folder
        redact = Environment.read(folder.environment).redact
        async with (
            RewardPool(self._recipe) as pool,
            Toolbox(self._recipe, folder.code, pool.sandbox, folder.chat_output, redact) as toolbox,
        ):
            self.send(schemas=toolbox.schemas)
            while not self._reader.at_eof():
                with closing(EpisodeTools(toolbox, Truth(None, None, {}))) as tools:
                    await self._conversation(tools)

    async def _conversation(self, tools: EpisodeTools) -> None:
        """Run calls until the history is cleared. Any message cancels the call before it."""
        running: asyncio.Task[None] | None = None
        while True:
            message = json.loads(await self._reader.readline() or '{"type": "clear"}')
            if running:
                running.cancel()
                await asyncio.wait([running])
            if message["type"] == "clear":
                return
            if message["type"] == "call":
                running = asyncio.create_task(self._call(tools, message))

    async def _call(self, tools: EpisodeTools, message: dict[str, Any]) -> None:
        try:
            result = await tools.call(Call(message["name"], message["arguments"]))
        except (EpisodeError, RlctlError) as error:
            result = f"Error: {error}"
        limit = self._recipe.episode.max_tool_output_tokens
        self.send(id=message["id"], result=self._renderer.truncate_middle(result, limit))


async def main(folder: RunFolder, connection: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=connection, limit=_MAX_MESSAGE_BYTES)
    server = _ToolServer(folder, reader, writer)
    try:
        await server.run()
    except RlctlError as error:
        server.send(error=[error.exit_status, error.place, error.cause, error.fix])
        await writer.drain()


if __name__ == "__main__":
    run_folder = RunFolder(Path(sys.argv[1]))
    recipe = Plan.read(run_folder.plan).recipe
    with credentials_withheld(recipe.store_schemes, recipe.named_secrets):
        asyncio.run(main(run_folder, socket.socket(fileno=int(sys.argv[2]))))
