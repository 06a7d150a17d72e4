"""Checks, with a run's own variables, that its mirror can be written."""

from rlctl.system.remote.folder import RemoteFolder


def run(url: str) -> None:
    RemoteFolder("checkpoint.mirror", url).require_writable()
