"""The words for a run's edits, to follow the value of an edited key."""

import json

from rlctl.rpc.reports import RunDetail
from rlctl.text.display import one_line


def _shown(value: object) -> str:
    return one_line(json.dumps(value), 80)


def applied(run: RunDetail) -> dict[str, list[str]]:
    """For each key, the values that it was given, in order."""
    marks: dict[str, list[str]] = {}
    for edit in run.edits:
        for key, value in edit.values.items():
            marks.setdefault(key, []).append(f"{_shown(value)} from step {edit.step}")
    return marks


def pending(run: RunDetail) -> dict[str, list[str]]:
    """For each key, the values that were asked for and are not in force yet."""
    marks: dict[str, list[str]] = {}
    for edit in run.pending_edits:
        when = f"pending for step {edit.step}" if edit.step else "pending"
        for key, value in edit.values.items():
            marks.setdefault(key, []).append(f"{_shown(value)} {when}")
    return marks
