"""One interface for the user's tools and environments. A host's requests name its methods."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rlctl.engine.rollout.tools.observations import NotText, first_messages, step_of
from rlctl.errors import describe
from rlctl.system.user_code import Awaiter, finite, load_callable

if TYPE_CHECKING:
    from rlctl.config.schema.tool import EnvironmentTool


class ToolResult(NamedTuple):
    text: str
    failed: bool = False
    reward: float | None = None
    unreadable: bool = False
    """The tool returned media, which is the tool's fault and not the model's. `text` has the cause."""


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


class EnvironmentAdapter(Adapter):
    def __init__(self, settings: "EnvironmentTool") -> None:
        self._class = load_callable(Path(settings.path), settings.class_name, "class")
        self._kwargs = settings.kwargs
        super().__init__(getattr(self._class, name, None) for name in ("reset", "step", "reward", "close"))
        if missing := [name for name in ("reset", "step") if not hasattr(self._class, name)]:
            raise TypeError(f"{settings.class_name} has no method {missing[0]!r}")

    def reset(self, ground_truth: Any, extra_info: Any, seed: int) -> list[dict[str, str]]:
        self._env = self._class(**self._kwargs)
        self._step_rewards = 0.0
        result = self.resolve(self._env.reset(ground_truth=ground_truth, extra_info=extra_info, seed=seed))
        return first_messages(result)

    def step(self, action: str) -> tuple[str, bool]:
        step = step_of(self.resolve(self._env.step(action)))
        if step.reward is None and not hasattr(self._env, "reward"):
            raise TypeError(f"{self._class.__name__} has no method 'reward', and step returned no reward")
        self._step_rewards += step.reward or 0.0
        return step.text, step.done

    def close(self) -> float:
        try:
            result = self.resolve(self._env.reward()) if hasattr(self._env, "reward") else 0.0
        finally:
            if hasattr(self._env, "close"):
                self.resolve(self._env.close())
        if (reward := finite(result)) is None:
            raise TypeError(f"reward returned {result!r:.200}, and not a finite number")
        return self._step_rewards + reward
