"""The `[agent]` table."""

from typing import Annotated

from pydantic import Field

from rlctl.fields import Argument, FilePath, Seconds, Table, Text


class Agent(Table):
    command: list[Argument] = []
    """The agent's program and its arguments. It runs once for each episode, and no shell is used."""
    path: FilePath | None = None
    """In place of `command`, a Python file with the agent's function."""
    function: Text = "run"
    """With `path`, the name of the function, which may be async."""
    timeout_seconds: Seconds = 300.0
    """How long the agent may go on without a call to the model in progress. It is then killed."""
    max_calls: Annotated[int, Field(ge=1, le=10_000)] = 128
    """The most completions that an episode may ask for. Further calls are refused."""
    max_processes: Annotated[int, Field(ge=1, le=8192)] = 256
    """The most episodes that run at once."""
