"""Formats a run's recipe and its live edits, key by key."""

import json
from typing import Any

from rlctl.rpc.reports import RunDetail
from rlctl.text.display import one_line


def flatten(table: Any, prefix: str = "") -> dict[str, str]:
    """Return the dotted keys that `--set` takes, each with its value as text."""
    if isinstance(table, list) and any(isinstance(item, dict) for item in table):
        table = dict(enumerate(table))
    if isinstance(table, dict):
        return {k: v for name, inner in table.items() for k, v in flatten(inner, f"{prefix}.{name}").items()}
    if table is None:
        return {}
    return {one_line(prefix[1:], 80): one_line(json.dumps(table, ensure_ascii=False), 2000)}


def edit_notes(run: RunDetail, *, pending_only: bool = False) -> dict[str, list[str]]:
    """Describe each key's edits in order: those that were applied, then those that are pending."""
    edits = [] if pending_only else [(edit.values, f"from step {edit.step}") for edit in run.edits]
    for pending in run.pending_edits:
        edits.append((pending.values, f"pending for step {pending.step}" if pending.step else "pending"))
    notes: dict[str, list[str]] = {}
    for values, when in edits:
        for key, value in values.items():
            notes.setdefault(key, []).append(f"{one_line(json.dumps(value), 80)} {when}")
    return notes
