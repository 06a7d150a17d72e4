"""The `[[guard]]` tables, and the built-in guards."""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any, Literal, Self

from pydantic import model_validator

from rlctl.config.schema.metrics import METRICS, matches
from rlctl.errors import BadInput
from rlctl.fields import Name, Positive, Table, Window
from rlctl.text.display import number

_CONDITIONS = ("above", "below", "spike_factor", "gain_below")


class Guard(Table):
    name: Name | None = None
    """The guard's name. The default is the metric's name. Give the name of a built-in guard to change some of
    its keys."""
    metric: str
    """The metric to watch, such as `entropy` or `eval/reward`. Steps that lack the metric are not counted."""
    steps: Window = 1
    """The window: how many of the metric's latest values the condition looks at."""
    above: float | None = None
    """Fires when the last `steps` values are all above this."""
    below: float | None = None
    """Fires when the last `steps` values are all below this."""
    spike_factor: Positive | None = None
    """Fires when a value is more than this many times the median of the `steps` values before it. If `above`
    is set, the value must exceed that too."""
    gain_below: float | None = None
    """Fires when the mean of the last `steps` values, minus the mean of the `steps` values before them, is
    below this. A small number catches a plateau, and a negative number catches a drop."""
    action: Literal["warn", "pause", "stop", "off"] = "warn"
    """What happens when the guard fires. `pause` and `stop` write a checkpoint first. A stopped run counts as
    failed."""

    @model_validator(mode="before")
    @classmethod
    def _apply_built_in_defaults(cls, given: Any) -> Any:
        name = given.get("name") if isinstance(given, dict) else None
        if not isinstance(name, str) or name not in BUILT_IN:
            return given
        defaults = BUILT_IN[name]
        if any(key in given for key in _CONDITIONS):
            defaults = {key: value for key, value in defaults.items() if key not in _CONDITIONS}
        return defaults | given

    @model_validator(mode="after")
    def _check_condition_and_metric(self) -> Self:
        import difflib

        place = f"guard {self.title!r:.80}"
        given = [key for key in _CONDITIONS if getattr(self, key) is not None]
        if len(given) != 1 and given != ["above", "spike_factor"]:
            raise BadInput(place, "it needs one condition", f"Give one of: {', '.join(_CONDITIONS)}.")
        if not matches(self.metric, *METRICS):
            (close,) = difflib.get_close_matches(self.metric[:80], METRICS, 1, 0)
            raise BadInput(place, f"there is no metric {self.metric!r:.80}", f"Did you mean {close}?")
        return self

    @property
    def title(self) -> str:
        return self.name or self.metric

    @property
    def values_needed(self) -> int:
        """The number of recent values that the condition needs."""
        if self.gain_below is not None:
            return 2 * self.steps
        return self.steps + 1 if self.spike_factor else self.steps

    def violation(self, values: Sequence[float]) -> str:
        """Describe how the latest values meet the condition, or return "". A NaN meets every condition."""
        if len(values) < self.values_needed:
            return ""
        recent = values[-self.steps :]
        last = number(values[-1])
        span = f" for {self.steps} steps" if self.steps > 1 else ""
        if self.spike_factor:
            usual = median(values[:-1])
            if not values[-1] <= max(self.spike_factor * usual, self.above or 0):
                return f"{self.metric} jumped to {last}, from about {number(usual)}"
        elif self.gain_below is not None:
            before, now = (
                fmean(part) if all(map(math.isfinite, part)) else math.nan
                for part in (values[: self.steps], recent)
            )
            if not now - before >= self.gain_below:
                change = f"from {number(before)} to {number(now)}"
                return f"the mean of {self.metric} over {self.steps} steps went {change}"
        elif self.above is not None and not any(value <= self.above for value in recent):
            return f"{self.metric} was above {number(self.above)}{span}, and is {last}"
        elif self.below is not None and not any(value >= self.below for value in recent):
            return f"{self.metric} was below {number(self.below)}{span}, and is {last}"
        return ""


BUILT_IN: dict[str, dict[str, Any]] = {
    "entropy-collapse": {"metric": "entropy", "below": 0.01, "steps": 10},
    "kl-spike": {"metric": "kl", "spike_factor": 10.0, "above": 0.1, "steps": 10},
    "reward-stalled": {"metric": "reward/mean", "gain_below": 0.0, "steps": 50},
    "truncation": {"metric": "truncated_fraction", "above": 0.5, "steps": 10},
    "logprob-gap": {"metric": "logprob_gap/mean", "above": 0.05, "steps": 3},
    "nothing-trained": {"metric": "trained_tokens", "below": 1.0, "steps": 3},
    "gradient-not-finite": {"metric": "skipped_updates", "above": 0.0},
    "diverged": {"metric": "skipped_updates", "above": 0.0, "steps": 3, "action": "stop"},
    "true_on_policy": {"metric": "logprob_gap/max", "above": 0.0, "action": "stop"},
}
