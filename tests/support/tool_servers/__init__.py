"""Starts the real MCP and OpenEnv servers of this folder on loopback, and loads a recipe's tools."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

from rlctl.config.load import recipe_file
from rlctl.engine.rollout.tools.toolbox import EpisodeTools, Toolbox
from rlctl.rewards.types import Truth
from rlctl.run import code
from rlctl.system.environment import Environment
from tests.support.recipes import write_recipe

FOLDER = Path(__file__).parent
OPENENV = Path(sys.prefix) / "openenv"


@contextlib.contextmanager
def listening(script, **variables):
    """Yield a server's address. Requests wait in the socket's queue while the server starts."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, FOLDER / script, str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], env=os.environ | variables)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield url
    finally:
        process.kill()
        process.wait()


def openenv_games():
    assert (OPENENV / "installed").exists(), "Run `make .venv/openenv/installed`."
    offline = {"FASTMCP_CHECK_FOR_UPDATES": "off", "ENABLE_WEB_INTERFACE": "false"}
    return listening("openenv_games.py", PYTHONPATH=str(OPENENV), OTEL_SDK_DISABLED="true", **offline)


@contextlib.contextmanager
def dead_address():
    """Yield the address of a port that is reserved, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@contextlib.asynccontextmanager
async def toolbox_of(folder, *tools):
    """Yield the loaded tools of a recipe in `folder`, from a copy of its code. They print to tools.log."""
    recipe = recipe_file.load(str(write_recipe(folder, "org/model", tool=list(tools))))
    copy = folder / "runs" / "run" / "code"
    code.unpack(code.collect([recipe.model_dump()]), recipe.model_dump(), copy)
    redact = Environment.capture({}, recipe.secret_names).redact
    async with Toolbox(recipe, copy, None, folder / "tools.log", redact) as toolbox:
        yield toolbox


def episode(toolbox, ground_truth=None, **extra_info):
    return contextlib.closing(EpisodeTools(toolbox, Truth(None, ground_truth, extra_info)))
