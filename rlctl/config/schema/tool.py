"""The recipe's `[[tool]]` tables, and `[episode]` and `[sandbox]`, which have their limits."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rlctl.fields import Count, Seconds, Table, Text, Url, Variable, name_pattern

ToolName = Annotated[str, *name_pattern(r"^[\w.-]{1,64}$")]


class CodeTool(Table):
    """Runs a Python program in the sandbox, and returns what it printed."""

    type: Literal["code"]
    name: ToolName = "python"
    """What the model calls it."""


class UserTool(Table):
    """One whose code is the user's, and runs in a process outside the sandbox."""

    path: Text
    """The Python file."""
    timeout_seconds: Seconds = 60.0
    """The deadline for one call. The process is killed when it passes."""


class FunctionTool(UserTool):
    """Your own typed function. Its signature and docstring give the schema."""

    type: Literal["python"]
    function: Text
    """The function's name, which the model calls it by."""


class VerlTools(UserTool):
    """The classes that a tool file of verl's lists."""

    type: Literal["verl"]
    path: Text
    """The YAML file."""


class EnvironmentTool(UserTool):
    """Your own class with `reset`, `step` and usually `reward`. It answers each turn that calls no tool."""

    type: Literal["environment"]
    class_name: Text = "Environment"
    """The class's name."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments for making one."""


Tool = Annotated[CodeTool | FunctionTool | VerlTools | EnvironmentTool, Field(discriminator="type")]


class Episode(Table):
    max_turns: Annotated[int, Field(ge=1, le=10_000)] = 16
    """The model's turns. Tool calls in the last one are not run."""
    max_calls_per_turn: Annotated[int, Field(ge=1, le=1000)] = 8
    """Further calls get one error message."""
    max_tool_output_tokens: Annotated[int, Field(ge=2, le=2**20)] = 1024
    """A longer result loses its middle."""
    max_processes: Annotated[int, Field(ge=1, le=8192)] = 256
    """For each `[[tool]]` of your own: one for each call under way, or with state, for each episode."""
    describe_tools: bool = True
    """Put the schemas in the prompt. Turn it off for a model that has learnt its tools."""


class Sandbox(Table):
    isolation: bool = True
    """With `false`, a model's code runs with all of your rights. Only for a machine that you can lose."""
    timeout_seconds: Seconds = 10.0
    """The deadline for one program."""
    memory_mib: Annotated[int, Field(ge=64, le=2**24)] = 1024
    """The address space of each of a program's processes."""
    max_processes: Annotated[int, Field(ge=1, le=1024)] = 8
    """Processes that a program may have started in all, with its first."""
    max_output_mib: Annotated[Count, Field(le=1024)] = 8
    """The size of a program's standard output, of its standard error, and of each file that it writes."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Programs, or requests, at once. The default is the number of cores, and with `url`, 32."""
    url: Url | None = None
    """A SandboxFusion or ScaleBox server, to use in place of the local sandbox."""
    key_secret: Variable | None = None
    """With `url`, a variable of the submitting shell that holds a bearer token. It is kept secret."""
    retries: Annotated[int, Field(ge=0, le=20)] = 4
    """With `url`, for a lost connection, a timeout, 5xx and the server's own errors. A rate limit is waited
    out for up to 10 minutes, whatever this is."""
