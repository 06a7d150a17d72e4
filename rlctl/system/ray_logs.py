"""Limits the logs of a Ray that rlctl has started, which may run for months."""

import contextlib
import os
import re
from pathlib import Path

import psutil

ROTATION = {"RAY_ROTATION_MAX_BYTES": str(2**24), "RAY_ROTATION_BACKUP_COUNT": "1"}
"""The variables that rotate Ray's logs. By default each log may take six files of 512 MiB."""
KEPT_FILES = 500
# Ray writes about five files for each worker and driver, and one for each job, and deletes none of them.
_PROCESS_LOG = re.compile(r"(?:python-core-|worker-|event_).*[-_](\d+)\.[\w.]+|runtime_env_setup-.*")


def prune(ray_tmpdir: Path) -> None:
    """Delete all but the newest logs of the processes that have ended."""
    try:  # each Ray process that starts deletes this link and makes it again, so it is read only once
        session = ray_tmpdir / "ray" / (ray_tmpdir / "ray" / "session_latest").readlink()
    except FileNotFoundError:
        return
    ended = []
    for folder, _, names in os.walk(session / "logs"):
        for name in names:
            match = _PROCESS_LOG.fullmatch(name)
            if match and not (match[1] and psutil.pid_exists(int(match[1]))):
                path = Path(folder, name)
                with contextlib.suppress(FileNotFoundError):  # several workers of a node prune at once
                    ended.append((path.stat().st_mtime, path))
    for _, path in sorted(ended)[:-KEPT_FILES]:
        path.unlink(missing_ok=True)
