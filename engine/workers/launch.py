"""The interpreter of a Ray worker: `python -m rlctl.engine.workers.launch FOLDER SCRIPT ARGUMENTS`."""

import os
import sys
from pathlib import Path

from rlctl.run.folder import RunFolder
from rlctl.system.environment import Environment
from rlctl.system.node_environment import on_this_node
from rlctl.system.warm.proxy import run_warm

_PATIENCE_SECONDS = 8.0  # Ray kills a worker that has not registered in time, by default within 60 s
_READ_AT_START = ("PYTHON", "GLIBC_", "MALLOC_", "LD_")

environment = on_this_node(Environment.read(RunFolder(Path(sys.argv[1])).environment))
arguments = sys.argv[2:]
run_warm(environment, arguments, os.environ, patience_seconds=_PATIENCE_SECONDS)
# No fork server took the job. Start an interpreter with the variables that a fork server starts with.
early = {name: value for name, value in environment.variables.items() if name.startswith(_READ_AT_START)}
early.pop("PYTHONPATH", None)  # Ray's search path has the run's copy of rlctl in front
os.execve(sys.executable, [sys.executable, *arguments], os.environ | early)
