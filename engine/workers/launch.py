"""The interpreter of a Ray worker: `python -m rlctl.engine.workers.launch FOLDER SCRIPT ARGUMENTS`."""

import os
import sys
from pathlib import Path

from rlctl.run.folder import RunFolder
from rlctl.system.environment import Environment
from rlctl.system.warm.proxy import run_warm

_PATIENCE_SECONDS = 8.0  # Ray kills a worker that has not registered within 15 s
_READ_AT_START = ("PYTHON", "GLIBC_", "MALLOC_")

environment, arguments = Environment.read(RunFolder(Path(sys.argv[1])).environment), sys.argv[2:]
run_warm(environment, arguments, os.environ, patience_seconds=_PATIENCE_SECONDS)
# A fork server starts with these too. The search path is Ray's, which has the run's copy of rlctl in front.
early = {name: value for name, value in environment.variables.items() if name.startswith(_READ_AT_START)}
early.pop("PYTHONPATH", None)
os.execve(sys.executable, [sys.executable, *arguments], os.environ | early)
