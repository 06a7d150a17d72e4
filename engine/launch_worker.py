"""What Ray runs as a worker's interpreter: `python -m rlctl.engine.launch_worker FOLDER SCRIPT ARGUMENTS`."""

import os
import sys
from pathlib import Path

from rlctl.environment import Environment
from rlctl.paths import RunFolder
from rlctl.warm.proxy import run_warm

folder, arguments = RunFolder(Path(sys.argv[1])), sys.argv[2:]
run_warm(Environment.read(folder.environment), arguments, os.environ)
os.execv(sys.executable, [sys.executable, *arguments])
