"""The `[agent]` table."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from rlctl.fields import Argument, FilePath, Seconds, Table, Text


class Agent(Table):
    command: list[Argument] = []
    """The agent's program and its arguments. It runs once for each episode, and no shell is used."""
    folder: FilePath | None = None
    """With `command`, the folder that it runs in a copy of. The default is the folder of the recipe file that
    sets `command`."""
    path: FilePath | None = None
    """In place of `command`, a Python file with the agent's function. It runs in a copy of the file's
    folder."""
    function: Text = "run"
    """With `path`, the name of the function, which may be async."""
    timeout_seconds: Seconds = 300.0
    """How long the agent may go on without a call to the model in progress. It is then killed."""
    max_calls: Annotated[int, Field(ge=1, le=10_000)] = 128
    """The most completions that an episode may ask for. Further calls are refused."""
    max_processes: Annotated[int, Field(ge=1, le=8192)] = 256
    """The most episodes that run at once."""

    @property
    def source(self) -> Path:
        """The folder that a run copies."""
        return Path(self.path).parent if self.path else Path(self.folder or ".")
