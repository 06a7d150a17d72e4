"""`python -m rlctl.engine.jobs NAME PID FOLDER` runs a job, in a warm process if FOLDER has an environment.

PID is the process that waits for the result. The job ends when that process does.
"""

import os
import sys
from pathlib import Path

import psutil

from rlctl.engine.jobs import execute
from rlctl.system import terminal
from rlctl.system.environment import Environment
from rlctl.system.user_code import die_with_the_parent
from rlctl.system.warm.proxy import run_warm

name, parent, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
die_with_the_parent()
if not psutil.pid_exists(parent):  # the parent ended before that call
    sys.exit(1)
if (stored := folder / "environment.json").exists():
    try:
        arguments = ["-m", execute.__name__, name, str(folder)]
        run_warm(Environment.read(stored), arguments, os.environ, [terminal.VARIABLE])
    except KeyboardInterrupt:
        sys.exit(130)
execute.main(name, folder)
