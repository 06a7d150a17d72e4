"""Turns programs' output into test verdicts, for the local sandbox and a server's `/run_code`."""

import json
import math
from collections.abc import Callable

from rlctl.engine.sandbox.results import ProgramResult, Verdict, excerpt, mask_addresses
from rlctl.engine.sandbox.suites import Statements, Streams


def of_statements(suite: Statements, solution: ProgramResult, tests: ProgramResult) -> list[Verdict]:
    """Read the verdicts that `program.run_tests` printed. A test that it did not reach fails."""
    failures = [json.loads(line) for line in tests.stdout.split("\n")[:-1]]
    timed_out = "time" in (solution.limit, tests.limit)
    fallback = "it passed the time limit" if timed_out else solution.failure or tests.failure
    fallback = fallback or (failures[-1] if failures else None) or "the program ended before the test did"
    return [
        Verdict(name, failures[index]) if index < len(failures) else Verdict(name, fallback, timed_out)
        for index, name in enumerate(suite.names)
    ]


def of_streams(suite: Streams, run: Callable[[str], ProgramResult]) -> list[Verdict]:
    """Call `run` on each input. After a timeout, the remaining tests fail without being run, to save time."""
    verdicts: list[Verdict] = []
    for name, stdin, wanted in zip(suite.names, suite.inputs, suite.outputs, strict=True):
        if verdicts and verdicts[-1].timed_out:
            verdicts.append(verdicts[-1]._replace(test=name))
            continue
        result = run(stdin)
        mismatch = (
            None if _is_same(result.stdout, wanted) else f"got {excerpt(mask_addresses(result.stdout))!r}"
        )
        verdicts.append(Verdict(name, result.failure or mismatch, result.limit == "time"))
    return verdicts


def _is_same(printed: str, wanted: str) -> bool:
    """Compare outputs line by line and word by word. A decimal number has a tolerance of 1e-6."""
    got, expected = ([line.split() for line in text.strip().split("\n")] for text in (printed, wanted))
    return list(map(len, got)) == list(map(len, expected)) and all(
        word == wanted_word or _is_close(word, wanted_word)
        for lines in zip(got, expected, strict=True)
        for word, wanted_word in zip(*lines, strict=True)
    )


def _is_close(word: str, wanted: str) -> bool:
    try:
        return "." in wanted and math.isclose(float(word), float(wanted), rel_tol=1e-6, abs_tol=1e-6)
    except ValueError:
        return False
