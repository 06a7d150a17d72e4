"""Running an engine job in a subprocess, so that torch and the user's code stay out of this one."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from rlctl.environment import Environment, python
from rlctl.errors import RlctlError, from_status

QUIET_SECONDS = 3600
"""How long a job that nobody can interrupt may take."""


def run_job(name: str, environment: Environment, *, quiet: bool = False, **request: Any) -> Any:
    """What the job prints is not its result, so it goes to stderr; if `quiet`, only into an error."""
    with tempfile.TemporaryDirectory(prefix="rlctl-job-") as scratch, tempfile.TemporaryFile() as printed:
        folder = Path(scratch)
        (folder / "request.json").write_text(json.dumps(msgspec.to_builtins(request)))
        try:
            status = subprocess.run(
                python("rlctl.engine.jobs", name, scratch, interpreter=environment.interpreter),
                stdin=subprocess.DEVNULL if quiet else None,
                stdout=printed if quiet else 2,
                stderr=printed if quiet else None,
                env=environment.whole(),
                timeout=QUIET_SECONDS if quiet else None,
            ).returncode
        except subprocess.TimeoutExpired:
            raise RlctlError(name, "it took over an hour", "Run it on the daemon's host.") from None
        if not (folder / "result.json").exists():
            printed.seek(max(0, printed.seek(0, 2) - 2**16))
            tail = environment.redact(printed.read().decode(errors="replace"))[-2000:]
            cause = f"its process ended with status {status}\n{tail}".strip()
            raise RlctlError(name, cause, "See what it printed above.")
        result = json.loads((folder / "result.json").read_bytes())
    if "error" in result:
        exit_status, *texts = result["error"]
        raise from_status(exit_status, *map(environment.redact, texts))
    return result["value"]
