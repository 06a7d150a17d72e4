"""Adapts the user's environment class, whether it was written for rlctl or for Gymnasium."""

import inspect
import random
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rlctl.engine.rollout.tools.adapters import Adapter
from rlctl.engine.rollout.tools.observations import first_messages, require_text, step_of
from rlctl.system.user_code import accepted, finite, get_callable, load

if TYPE_CHECKING:
    from rlctl.config.schema.tool import EnvironmentTool

_DEFAULT_CLASS = "Environment"
_REQUIRED_METHODS = ("reset", "step")
_UNEXPECTED_KEYWORD = re.compile(r"unexpected keyword argument '(\w+)'")


def row_options(ground_truth: Any, extra_info: Any) -> dict[str, Any]:
    """Return a row's answer and other columns as the options of a reset."""
    options = dict(extra_info) if isinstance(extra_info, dict) else {}
    return options if ground_truth is None else {"ground_truth": ground_truth} | options


def _find_constructor(module: ModuleType, name: str) -> Any:
    """Return the class or function of this name. The default name also finds a file's only environment."""
    if name == _DEFAULT_CLASS and not hasattr(module, name):
        classes = {
            member
            for member in vars(module).values()
            if inspect.isclass(member)
            and member.__module__ == module.__name__
            and all(hasattr(member, method) for method in _REQUIRED_METHODS)
        }
        if len(classes) == 1:
            return classes.pop()
    return get_callable(module, name, "class")


def _require_methods(environment: object, name: str) -> None:
    if missing := [method for method in _REQUIRED_METHODS if not hasattr(environment, method)]:
        raise TypeError(f"{name} has no method {missing[0]!r}")


def _has_final_reward(environment: Any) -> bool:
    """Detect the method `reward()`. In Gymnasium the name may be a number, or a wrapper's `reward(value)`."""
    if not callable(method := getattr(environment, "reward", None)):
        return False
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True


def _seed_global_generators(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


class EnvironmentAdapter(Adapter):
    def __init__(self, settings: "EnvironmentTool") -> None:
        assert settings.path
        self._constructor = _find_constructor(load(Path(settings.path)), settings.class_name)
        self._kwargs = settings.kwargs
        methods = [getattr(self._constructor, name, None) for name in ("reset", "step", "reward", "close")]
        super().__init__([self._constructor, *methods])
        if inspect.isclass(self._constructor):
            _require_methods(self._constructor, self._constructor.__name__)

    def reset(self, ground_truth: Any, extra_info: Any, seed: int) -> list[dict[str, str]]:
        self._env = self.resolve(self._constructor(**self._kwargs))
        _require_methods(self._env, type(self._env).__name__)
        self._step_rewards = 0.0
        offered = {"ground_truth": ground_truth, "extra_info": extra_info, "seed": seed}
        offered["options"] = row_options(ground_truth, extra_info) or None
        keywords = accepted(self._env.reset, offered)
        while True:
            if "seed" not in keywords:  # a group's episodes must still start from the same state
                _seed_global_generators(seed)
            try:
                result = self.resolve(self._env.reset(**keywords))
                break
            except TypeError as error:
                # A wrapper's `**kwargs` takes every keyword, and the environment inside it does not.
                rejected = _UNEXPECTED_KEYWORD.search(str(error))
                named = inspect.signature(self._env.reset).parameters
                if not rejected or rejected[1] not in keywords or rejected[1] in named:
                    raise
                del keywords[rejected[1]]
        if "ground_truth" not in keywords or hasattr(self._env, "observation_space"):
            require_text(result)
        return first_messages(result)

    def step(self, action: str) -> tuple[str, bool]:
        step = step_of(self.resolve(self._env.step(action)))
        if step.reward is None and not _has_final_reward(self._env):
            name = type(self._env).__name__
            raise TypeError(f"{name} has no method 'reward' without arguments, and step returned no reward")
        self._step_rewards += step.reward or 0.0
        return step.text, step.done

    def close(self) -> float:
        try:
            result = self.resolve(self._env.reward()) if _has_final_reward(self._env) else 0.0
        finally:
            if hasattr(self._env, "close"):
                self.resolve(self._env.close())
        if (reward := finite(result)) is None:
            raise TypeError(f"reward returned {result!r:.200}, and not a finite number")
        return self._step_rewards + reward
