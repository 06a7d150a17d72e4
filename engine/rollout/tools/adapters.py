"""The user's tools and environments, behind one interface. Its methods are what a host is asked."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rlctl.engine.rollout.tools.observations import NotText, first_messages, step_of
from rlctl.errors import describe
from rlctl.system.user_code import Awaiter, find, finite

if TYPE_CHECKING:
    from rlctl.config.schema.tool import EnvironmentTool


class Said(NamedTuple):
    """What a call gave."""

    text: str
    failed: bool = False
    reward: float | None = None
    unreadable: bool = False
    """The result is no text, which is the tool's fault and not the model's. `text` says why."""


class Adapter:
    """Loaded once. Each fork of its process serves one episode, or one call."""

    def __init__(self, functions: Iterable[object]) -> None:
        """`functions` are those of the user's that will be called. They may be async."""
        self.schemas: list[dict[str, Any]] = []
        self.settled = Awaiter(functions)

    def call(self, name: str, arguments: dict[str, Any], extra_info: Any) -> Said:
        """An exception is an answer too, which the model gets to read."""
        from pydantic_core import ValidationError  # an environment gets no calls, and starts without pydantic

        try:
            return self.execute(name, arguments, extra_info)
        except NotText as error:
            return Said(str(error), failed=True, unreadable=True)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
            return Said(f"Error: {'; '.join(faults)}", failed=True)
        except (Exception, SystemExit) as error:
            return Said(f"Error: {describe(error)}", failed=True)

    def execute(self, name: str, arguments: dict[str, Any], extra_info: Any) -> Said:
        raise NotImplementedError

    def close(self) -> float:
        """The episode is over. Returns the reward for the whole of it."""
        return 0.0


class Environment(Adapter):
    def __init__(self, settings: "EnvironmentTool") -> None:
        self._kind, self._kwargs = find(Path(settings.path), settings.class_name, "class"), settings.kwargs
        super().__init__(getattr(self._kind, name, None) for name in ("reset", "step", "reward", "close"))
        if missing := [name for name in ("reset", "step") if not hasattr(self._kind, name)]:
            raise TypeError(f"{settings.class_name} has no method {missing[0]!r}")

    def reset(self, ground_truth: Any, extra_info: Any, seed: int) -> list[dict[str, str]]:
        self._own, self._step_rewards = self._kind(**self._kwargs), 0.0
        opening = self.settled(self._own.reset(ground_truth=ground_truth, extra_info=extra_info, seed=seed))
        return first_messages(opening)

    def step(self, action: str) -> tuple[str, bool]:
        step = step_of(self.settled(self._own.step(action)))
        if step.reward is None and not hasattr(self._own, "reward"):
            raise TypeError(f"{self._kind.__name__} has no method 'reward', and step returned no reward")
        self._step_rewards += step.reward or 0.0
        return step.text, step.done

    def close(self) -> float:
        try:
            result = self.settled(self._own.reward()) if hasattr(self._own, "reward") else 0.0
        finally:
            self.settled(getattr(self._own, "close", int)())
        if (number := finite(result)) is None:
            raise TypeError(f"reward returned {result!r:.200}, and not a finite number")
        return self._step_rewards + number
