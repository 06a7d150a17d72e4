"""Evaluates guards, which are conditions on a metric over some steps, as a pure function of the history."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rlctl.config.schema.guard import BUILT_IN, Guard
from rlctl.run.events import GuardFired


def active_guards(configured: Sequence[Guard], *, true_on_policy: Literal["auto"] | bool) -> list[Guard]:
    """Return the built-in and configured guards that are not off. A log-probability gap stops the run if
    `true_on_policy` is true, and only warns under `auto`."""
    guards = {name: Guard.model_validate({"name": name}) for name in BUILT_IN}
    if true_on_policy == "auto":
        guards["true_on_policy"] = Guard.model_validate({"name": "true_on_policy", "action": "warn"})
    guards |= {guard.title: guard for guard in configured}
    if not true_on_policy:
        del guards["true_on_policy"]
    return [guard for guard in guards.values() if guard.action != "off"]


def evaluate_guards(
    guards: Sequence[Guard], state: Mapping[str, Any], step: int, metrics: Mapping[str, float]
) -> tuple[dict[str, Any], list[GuardFired]]:
    """Return the guards' next state, as JSON values, and those that fire. A guard fires again only after its
    condition has cleared."""
    after = dict(state)
    fired = []
    for guard in guards:
        if guard.metric not in metrics:
            continue
        key = f"{guard.title} {guard.metric}"  # a fork may have other guards than its checkpoint
        before = state.get(key, {"values": [], "firing": False})
        values = [float(value) for value in (*before["values"], metrics[guard.metric])][
            -guard.values_needed :
        ]
        violation = guard.violation(values)
        if violation and not before["firing"] and guard.action != "off":
            fired.append(GuardFired(step, guard.title, guard.action, violation))
        if violation and guard.action == "stop":  # a resumed run starts with an empty window
            values = []
            violation = ""
        # The values are stored as text, since JSON has no NaN.
        after[key] = {"values": [repr(value) for value in values], "firing": bool(violation)}
    return after, fired
