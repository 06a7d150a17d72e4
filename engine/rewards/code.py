"""Computes the `code` reward: finds the program in a completion, and runs the row's tests on it."""

import re
import textwrap

from rlctl.engine.sandbox import suites
from rlctl.engine.sandbox.results import SandboxDown
from rlctl.engine.sandbox.service import BlockingSandbox
from rlctl.engine.sandbox.statements import BadTests
from rlctl.rewards.code import CodeReward
from rlctl.rewards.types import RewardInput, RewardOutput, Truth, failure, without_thinking

_FENCE = re.compile(r"(?sm)```[ \t]*([^\s`]*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*(?=\r?$|</)|\Z)")
_DEFINITION = re.compile(r"(?m)^(?:def|class) (\w+)")
_FAILURES_SHOWN = 3


def fenced_blocks(text: str, *languages: str) -> list[str]:
    """Return the fenced code blocks that are tagged with one of these languages."""
    return [textwrap.dedent(body) for tag, body in _FENCE.findall(text) if tag.lower() in languages]


def program_in(text: str, truth: Truth) -> str:
    """Return the last Python block, or all of a completion that has no blocks.

    A block that defines what the tests call is preferred to a later block that only uses it.
    """
    candidates = fenced_blocks(text, "python", "py", "python3") or fenced_blocks(text, "") or [text]
    if len(candidates) == 1:
        return candidates[0]
    suite = suites.read(truth.ground_truth, truth.extra_info)
    if isinstance(suite, suites.Streams):
        return candidates[-1]
    tested_names = set(suite.takes.values())

    def priority(block: str) -> tuple[bool, bool]:
        defined = set(_DEFINITION.findall(block))
        return bool(defined & tested_names), bool(defined)

    return max(reversed(candidates), key=priority)


def score_code(sandbox: BlockingSandbox, reward: CodeReward, sample: RewardInput) -> RewardOutput:
    try:
        code = program_in(without_thinking(sample), sample.truth)
        verdicts = sandbox.test(code, suites.read(sample.truth.ground_truth, sample.truth.extra_info, code))
    except BadTests as error:
        return failure(f"the row's answer {error}")
    except SandboxDown as error:
        return failure(f"the sandbox is down: {error}")
    failed = [verdict for verdict in verdicts if verdict.failure]
    pass_rate = 1 - len(failed) / len(verdicts)
    lines = [f"{len(failed)} of {len(verdicts)} tests failed."]
    lines += [f"{verdict.test}\n-> {verdict.failure}" for verdict in failed[:_FAILURES_SHOWN]]
    return RewardOutput(
        float(not failed) if reward.all_or_nothing else pass_rate,
        {"passed": pass_rate},
        timed_out=any(verdict.timed_out for verdict in verdicts),
        feedback="\n".join(lines).encode(errors="backslashreplace").decode() if failed else None,
    )
