"""Resumes a run with new settings, for `rlctl resume` and the Python API."""

from collections.abc import Sequence

from rlctl.client.connection import Client
from rlctl.config.layout_keys import sets_layout
from rlctl.rpc import protocol
from rlctl.rpc.reports import Run


def resume(
    client: Client, run: Run, overrides: Sequence[str], *, wait_for_nodes: bool = False
) -> tuple[Run, list[str]]:
    """Apply each `KEY=VALUE`, and queue the run. Returns the run, and the notes about a new layout."""
    if any(map(sets_layout, overrides)):
        request = protocol.ResumeWithLayout(run.id, list(overrides), wait_for_nodes)
        return client.ask(request, timeout=600)
    if overrides and not run.active:
        client.ask(protocol.EditRun(run.id, list(overrides)))
    return client.ask(protocol.Steer(run.id, "resume")), []
