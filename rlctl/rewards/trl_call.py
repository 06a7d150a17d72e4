"""TRL's convention for a reward function: a list for each argument, and a list of rewards in return."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from rlctl.rewards.results import parse_result, shown, within_limits
from rlctl.rewards.types import RewardInput, RewardOutput, failure
from rlctl.system.user_code import finite
from rlctl.text.display import encodable

_UNPASSED_COLUMNS = ("prompt", "completion")


class _Logs:
    """Collects what one call passes to `log_metric` and `log_extra`."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._columns: defaultdict[str, list[str]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        if (number := finite(value)) is not None:
            self._metrics[encodable(str(name))].append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns[encodable(str(column))] += [encodable(str(value)) for value in _as_list(values)]

    def added_to(self, output: RewardOutput, index: int) -> RewardOutput:
        """Give the completion at `index` its value of each column, and the batch's mean of each metric."""
        if output.error:
            return output
        for column, values in self._columns.items():
            if len(values) != self._batch_size:
                counts = f"{len(values)} values of {column!r:.80} for {self._batch_size} completions"
                return failure(f"it gave log_extra {counts}")
        means = {name: sum(value / len(values) for value in values) for name, values in self._metrics.items()}
        logged = {column: values[index] for column, values in self._columns.items()}
        return within_limits(output._replace(extras=means | dict(output.extras), logged=logged))


def score_batch(call: Callable[[dict[str, Any]], Any], samples: Sequence[RewardInput]) -> list[RewardOutput]:
    """Score the samples with one call of the function. `call` takes the keyword arguments."""
    logs = _Logs(len(samples))
    result = call(_arguments(samples) | {"log_metric": logs.log_metric, "log_extra": logs.log_extra})
    is_list = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | set)
    if not is_list or getattr(result, "ndim", 1) == 0:
        cause = f"it returned {shown(result)}, and not a list with a reward for each completion"
        return [failure(cause)] * len(samples)
    rewards = _as_list(result)
    if len(rewards) != len(samples):
        return [failure(f"it returned {len(rewards)} rewards for {len(samples)} completions")] * len(samples)
    return [logs.added_to(_parse_reward(reward), index) for index, reward in enumerate(rewards)]


def _arguments(samples: Sequence[RewardInput]) -> dict[str, Any]:
    forms = [sample.trl for sample in samples if sample.trl]
    names = dict.fromkeys(name for form in forms for name in form.column_names)
    names |= dict.fromkeys(name for sample in samples for name in sample.origin.fields)
    columns = {
        name: [sample.origin.fields.get(name) for sample in samples]
        for name in names
        if name not in _UNPASSED_COLUMNS
    }
    return columns | {
        "prompts": [sample.prompt for sample in samples],
        "completions": [form.completion for form in forms],
        "completion_ids": [form.completion_ids for form in forms],
        "trainer_state": SimpleNamespace(**forms[0].trainer_state),
    }


def _as_list(values: Any) -> list[Any]:
    """An array or a tensor gives plain numbers."""
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _parse_reward(reward: Any) -> RewardOutput:
    """None and NaN mean that the reward does not apply."""
    is_nan = False
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        is_nan = math.isnan(reward)
    return RewardOutput(None) if reward is None or is_nan else parse_result(reward)
