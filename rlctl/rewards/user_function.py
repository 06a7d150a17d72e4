"""Calls the user's reward function as verl or TRL would, depending on its parameters.

This is apart from `python.py` so that the function's process starts without pydantic.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlctl.rewards import trl_call
from rlctl.rewards.results import parse_result
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput, Signature
from rlctl.system.user_code import Awaiter, accepted, load_callable


class UserFunction:
    def __init__(self, settings: Mapping[str, Any], function: Callable[..., Any] | None = None) -> None:
        """Import the function that the keys of a `PythonReward` name, unless a `function` is given."""
        self._function = function or load_callable(Path(settings["path"]), settings["function"])
        self._kwargs = settings["kwargs"]
        self._resolve = Awaiter([self._function, type(self._function).__call__])
        self.signature = Signature(_parameter_names(self._function))

    def __call__(self, sample: RewardInput) -> RewardOutput:
        if self.signature.is_trl:
            return score_batch(self, [sample])[0]
        prompt = {"prompt": sample.prompt} if self.signature.takes_prompt else {}
        truth = sample.truth._asdict()
        result = self._function(solution_str=sample.response, **truth, **prompt | self._kwargs)
        return parse_result(self._resolve(result))

    def call_as_trl(self, arguments: dict[str, Any]) -> Any:
        keywords = accepted(self._function, arguments) | self._kwargs
        try:
            result = self._function(**keywords)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # raised in the function's own code
                raise
            raise TypeError(f"{error}. The arguments on offer are: {', '.join(arguments):.500}") from None
        return self._resolve(result)


def signature_of(function: RewardFunction) -> Signature:
    return function.signature if isinstance(function, UserFunction) else Signature()


def score_batch(function: RewardFunction, samples: Sequence[RewardInput]) -> list[RewardOutput]:
    """Score the samples with a reward of any type: in one call if the function is in TRL's signature."""
    if isinstance(function, UserFunction) and function.signature.is_trl:
        return trl_call.score_batch(function.call_as_trl, samples)
    return [function(sample) for sample in samples]


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # a function that is written in C may not tell
        return []
