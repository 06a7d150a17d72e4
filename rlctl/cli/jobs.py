"""Running an engine job in a subprocess, so that torch and the user's code stay out of this one."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from rlctl.environment import Environment, python
from rlctl.errors import RlctlError, from_status


def run_job(name: str, environment: Environment, **request: Any) -> Any:
    with tempfile.TemporaryDirectory(prefix="rlctl-job-") as scratch:
        folder = Path(scratch)
        (folder / "request.json").write_text(json.dumps(request))
        # What it prints is not this command's result, so it goes to stderr.
        status = subprocess.run(
            python("rlctl.engine.jobs", name, scratch), stdout=2, env=environment.whole()
        ).returncode
        if not (folder / "result.json").exists():
            raise RlctlError(name, f"its process ended with status {status}", "See what it printed above.")
        result = json.loads((folder / "result.json").read_bytes())
    if "error" in result:
        exit_status, *texts = result["error"]
        raise from_status(exit_status, *map(environment.redact, texts))
    return result["value"]
