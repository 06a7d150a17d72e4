"""Guards: conditions on a metric over some steps. Judging them is a pure function of the run's history."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rlctl.config.schema.guard import BUILT_IN, Guard
from rlctl.run.events import Fired


def in_force(own: Sequence[Guard], *, true_on_policy: Literal["auto"] | bool) -> list[Guard]:
    """A gap in a run that should have none stops it if that was demanded, and is warned of under `auto`."""
    guards = {name: Guard.model_validate({"name": name}) for name in BUILT_IN}
    if true_on_policy == "auto":
        guards["true_on_policy"] = Guard.model_validate({"name": "true_on_policy", "action": "warn"})
    guards |= {one.title: one for one in own}
    if not true_on_policy:
        del guards["true_on_policy"]
    return [guard for guard in guards.values() if guard.action != "off"]


def judge(
    guards: Sequence[Guard], state: Mapping[str, Any], step: int, metrics: Mapping[str, float]
) -> tuple[dict[str, Any], list[Fired]]:
    """The next state, in JSON values, and the guards that fire. One fires again only after it was clear."""
    after, fired = dict(state), []
    for guard in (guard for guard in guards if guard.metric in metrics):
        key = f"{guard.title} {guard.metric}"  # a fork may have other guards than its checkpoint
        before = state.get(key, {"values": [], "firing": False})
        values = [*map(float, before["values"]), float(metrics[guard.metric])][-guard.memory :]
        trouble = guard.trouble(values)
        if trouble and not before["firing"] and guard.action != "off":
            fired.append(Fired(step, guard.title, guard.action, trouble))
        if trouble and guard.action == "stop":  # if the run is resumed, it has to clear itself anew
            values, trouble = [], ""
        after[key] = {"values": list(map(repr, values)), "firing": bool(trouble)}  # JSON has no NaN
    return after, fired
