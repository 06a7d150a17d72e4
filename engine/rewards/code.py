"""The reward for code: the share of a row's tests that a reply's program passes."""

import re
import textwrap

from rlctl.engine.sandbox import suites
from rlctl.engine.sandbox.results import SandboxDown
from rlctl.engine.sandbox.service import Blocking
from rlctl.engine.sandbox.statements import BadTests
from rlctl.rewards.code import CodeReward
from rlctl.rewards.types import RewardInput, RewardOutput, Truth, without_thinking

_FENCE = re.compile(r"(?sm)```[ \t]*([^\s`]*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*(?=\r?$|</)|\Z)")
_DEFINITION = re.compile(r"(?m)^(?:def|class) (\w+)")
_FAILURES_SHOWN = 3


def blocks(text: str, *languages: str) -> list[str]:
    """The fenced blocks that have one of these marks."""
    return [textwrap.dedent(body) for mark, body in _FENCE.findall(text) if mark.lower() in languages]


def program_in(text: str, truth: Truth) -> str:
    """The last block of Python, but one that defines what the tests call before one that only uses it. A
    reply without blocks is taken whole."""
    found = blocks(text, "python", "py", "python3") or blocks(text, "") or [text]
    if len(found) == 1 or isinstance(
        suite := suites.read(truth.ground_truth, truth.extra_info), suites.Streams
    ):
        return found[-1]
    wanted = set(suite.takes.values())
    return max(
        reversed(found), key=lambda one: (bool(wanted & {*(own := _DEFINITION.findall(one))}), bool(own))
    )


def grade_code(sandbox: Blocking, reward: CodeReward, case: RewardInput) -> RewardOutput:
    try:
        code = program_in(without_thinking(case), case.truth)
        verdicts = sandbox.test(code, suites.read(case.truth.ground_truth, case.truth.extra_info, code))
    except BadTests as error:
        return RewardOutput(0.0, {}, f"the row's answer {error}")
    except SandboxDown as error:
        return RewardOutput(0.0, {}, f"the sandbox is down: {error}")
    failed = [one for one in verdicts if one.failure]
    share = 1 - len(failed) / len(verdicts)
    lines = [f"{len(failed)} of {len(verdicts)} tests failed."]
    lines += [f"{one.test}\n-> {one.failure}" for one in failed[:_FAILURES_SHOWN]]
    return RewardOutput(
        float(not failed) if reward.all_or_nothing else share,
        {"passed": share},
        timed_out=any(one.timed_out for one in verdicts),
        feedback="\n".join(lines).encode(errors="backslashreplace").decode() if failed else None,
    )
