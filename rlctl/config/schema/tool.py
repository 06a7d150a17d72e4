"""The `[[tool]]` tables, and the `[episode]` and `[sandbox]` tables, which set their limits."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rlctl.fields import Argument, Count, FilePath, Seconds, Table, Text, Url, Variable, name_pattern

ToolName = Annotated[str, *name_pattern(r"^[\w.-]{1,64}$")]


class CodeTool(Table):
    """Runs a Python program in the sandbox, and returns what it printed."""

    type: Literal["code"]
    name: ToolName = "python"
    """The name by which the model calls the tool."""


class UserTool(Table):
    """The base class of tools whose code is the user's, and runs in a process outside the sandbox."""

    path: FilePath
    """The Python file that defines the tool."""
    timeout_seconds: Seconds = 60.0
    """The deadline for one call. The process is killed when it passes."""


class FunctionTool(UserTool):
    """Your own typed function. Its signature and docstring give the schema."""

    type: Literal["python"]
    function: Text
    """The function's name, which is also the tool's name."""


class VerlTools(UserTool):
    """The tools that a verl tool config file lists."""

    type: Literal["verl"]
    path: FilePath
    """The tool config file, in YAML."""


class EnvironmentTool(Table):
    """A class with `reset` and `step`, such as a Gymnasium text environment, or an OpenEnv server. It answers
    each turn that calls no tool."""

    type: Literal["environment"]
    path: FilePath | None = None
    """The Python file that defines the environment."""
    class_name: Text = "Environment"
    """With `path`, the name of the environment's class, or of a function that returns the environment. A file
    that defines only one environment class does not need this key."""
    url: Url | None = None
    """In place of `path`, the address of an OpenEnv server."""
    key_secret: Variable | None = None
    """With `url`, the name of a variable in the submitting shell that holds a bearer token. The value is kept
    secret."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments for the class's constructor, or with `url`, for the server's `reset`."""
    timeout_seconds: Seconds = 60.0
    """The deadline for one `reset` or `step`."""


class McpTools(Table):
    """The tools of an MCP server."""

    type: Literal["mcp"]
    command: list[Argument] = []
    """A server that speaks on its standard input and output, and its arguments. It starts once for each
    episode that calls it, and no shell is used."""
    folder: FilePath | None = None
    """With `command`, the folder that it runs in a copy of. The default is the recipe's folder."""
    url: Url | None = None
    """In place of `command`, the address of a server's streamable HTTP endpoint."""
    key_secret: Variable | None = None
    """With `url`, the name of a variable in the submitting shell that holds a bearer token. The value is kept
    secret."""
    tools: list[Text] = []
    """The names of the tools that the model gets. By default it gets all of the server's tools."""
    timeout_seconds: Seconds = 60.0
    """The deadline for one call."""


Tool = Annotated[
    CodeTool | FunctionTool | VerlTools | EnvironmentTool | McpTools, Field(discriminator="type")
]


class Episode(Table):
    max_turns: Annotated[int, Field(ge=1, le=10_000)] = 16
    """The most turns that the model takes in an episode. Tool calls in the last turn are not run."""
    max_calls_per_turn: Annotated[int, Field(ge=1, le=1000)] = 8
    """The most tool calls that are run in one turn. The calls beyond that get a single error message."""
    max_tool_output_tokens: Annotated[int, Field(ge=2, le=2**20)] = 1024
    """The longest tool result. A longer result is truncated in the middle."""
    max_processes: Annotated[int, Field(ge=1, le=8192)] = 256
    """The most processes for each `[[tool]]` that runs your code, or connections for each server. Each
    running call takes a process, or for a stateful tool or a server, each episode does."""
    describe_tools: bool = True
    """Whether the tools' schemas are put in the prompt. Turn this off for a model that has learned its
    tools."""


class Sandbox(Table):
    isolation: bool = True
    """Whether the model's code is isolated. With `false` it runs with your permissions, so use that only on a
    disposable machine."""
    timeout_seconds: Seconds = 10.0
    """The deadline for one program."""
    memory_mib: Annotated[int, Field(ge=64, le=2**24)] = 1024
    """The address-space limit for each of a program's processes."""
    max_processes: Annotated[int, Field(ge=1, le=1024)] = 8
    """The most processes that a program may start in total, counting its first."""
    max_output_mib: Annotated[Count, Field(le=1024)] = 8
    """The size limit for a program's standard output, for its standard error, and for each file that it
    writes."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The most programs, or requests to `url`, that run at once. The default is the number of cores, or 32
    with `url`."""
    url: Url | None = None
    """A SandboxFusion or ScaleBox server, to use in place of the local sandbox."""
    key_secret: Variable | None = None
    """With `url`, the name of a variable in the submitting shell that holds a bearer token. The value is kept
    secret."""
    retries: Annotated[int, Field(ge=0, le=20)] = 4
    """With `url`, how often a request is retried after a lost connection, a timeout, a 5xx status or an error
    of the server itself. A rate limit is waited out for up to 10 minutes, whatever this value is."""
