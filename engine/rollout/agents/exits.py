"""Turns the way in which an agent's process ended into the episode's reward or error."""

import json
import signal
from collections.abc import Callable
from typing import NamedTuple

from rlctl.config.recipe import Recipe
from rlctl.engine.rollout.agents.call_watch import CallWatch
from rlctl.engine.rollout.agents.programs import Outcome
from rlctl.engine.rollout.agents.supervisor import Report
from rlctl.system.user_code import finite

_STDERR_CHARACTERS = 2000
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second is a shell's status when its child is killed


class AgentExit(NamedTuple):
    reward: float | None
    """None after an error, and if the recipe has no reward of type `agent`."""
    error: str | None


class AgentKilled(Exception):
    """SIGKILL ended an agent, as when memory runs out. Its episode can be replayed, with a new backend."""

    def __init__(self) -> None:
        super().__init__("the agent was killed by SIGKILL, perhaps for lack of memory")


def judge_exit(
    recipe: Recipe, report: Report, calls: CallWatch, clean: Callable[[str], str], *, timed_out: bool
) -> AgentExit:
    """`clean` removes what is secret, or differs from run to run, from a text. Raises AgentKilled."""
    outcome = Outcome(*json.loads(report.outcome)) if report.outcome else None
    if timed_out:
        cause = f"went {recipe.agent.timeout_seconds:g} s without a completion (agent.timeout_seconds)"
    elif report.status in _KILLED:
        raise AgentKilled
    elif outcome and outcome.error:
        cause = outcome.error
    elif report.status < 0:
        cause = f"was ended by signal {-report.status} ({signal.strsignal(-report.status)})"
    elif report.status or (recipe.agent.path and not outcome):
        cause = f"exited with status {report.status}"
    elif not calls.has_result:
        cause = (
            "got no completion"
            if calls.first_call.is_set() or calls.last_refusal
            else "never called the model"
        )
    elif all(reward.type != "agent" for reward in recipe.reward):
        return AgentExit(None, None)
    else:
        reward = outcome.reward if outcome else _number(report.last_line)
        if reward is not None:
            return AgentExit(reward, None)
        if outcome:
            cause = f"returned {outcome.returned} as its reward, which is not a finite number"
        elif report.last_line:
            cause = f"printed {clean(report.last_line)!r:.200} as its reward, which is not a finite number"
        else:
            cause = "printed no reward"
    lines = [clean(f"the agent {cause}")]
    if calls.last_refusal:
        lines.append(clean(f"The last call that was refused: {calls.last_refusal.message}"))
        if calls.last_refusal.code == "context_length_exceeded":
            lines.append("Raise data.max_prompt_tokens for a longer context.")
    if report.stderr:
        lines.append(f"Its stderr ends:\n{clean(report.stderr)[-_STDERR_CHARACTERS:]}")
    return AgentExit(None, "\n".join(lines))


def _number(line: str) -> float | None:
    try:
        return finite(float(line))
    except ValueError:
        return None
