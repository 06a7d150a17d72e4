"""One interface for the user's tools and environments. A host's requests name its methods."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from rlctl.engine.rollout.tools.observations import NotText
from rlctl.errors import describe
from rlctl.system.user_code import Awaiter


class ToolResult(NamedTuple):
    text: str
    failed: bool = False
    reward: float | None = None
    unreadable: bool = False
    """The tool returned media, which is the tool's fault and not the model's. `text` has the cause."""
    ends_episode: bool = False
    """The tool belongs to an environment, which is done."""


class Adapter:
    """A tool that is loaded once in its host. Each fork of the host serves one episode, or one call."""

    def __init__(self, functions: Iterable[object]) -> None:
        """`functions` are the user's functions that will be called, which may be async."""
        self.schemas: list[dict[str, Any]] = []
        self.resolve = Awaiter(functions)

    def call(self, name: str, arguments: dict[str, Any], extra_info: Any) -> ToolResult:
        """Run a tool call. An exception becomes the result, which the model reads."""
        from pydantic_core import ValidationError  # an environment gets no calls, and starts without pydantic

        try:
            return self.execute(name, arguments, extra_info)
        except NotText as error:
            return ToolResult(str(error), failed=True, unreadable=True)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            return ToolResult(f"Error: {'; '.join(faults)}", failed=True)
        except (Exception, SystemExit) as error:
            return ToolResult(f"Error: {describe(error)}", failed=True)

    def execute(self, name: str, arguments: dict[str, Any], extra_info: Any) -> ToolResult:
        raise NotImplementedError

    def close(self) -> float:
        """End the episode, and return its reward."""
        return 0.0
