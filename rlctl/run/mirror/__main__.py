"""`python -m rlctl.run.mirror FOLDER` uploads once. It reads a `Request`, and prints an `Outcome` last.

The upload has a process of its own, so that it takes no time from the driver, and can be killed if it hangs.
"""

import os
import sys
from pathlib import Path

import msgspec

from rlctl.errors import RlctlError, describe
from rlctl.run.folder import RunFolder
from rlctl.run.mirror.upload import Outcome, Request, Superseded, Upload
from rlctl.system.user_code import die_with_the_parent

die_with_the_parent()
try:
    upload = Upload(RunFolder(Path(sys.argv[1])), msgspec.json.decode(sys.stdin.buffer.read(), type=Request))
    upload.run()
    outcome = Outcome(warnings=upload.warnings)
except RlctlError as error:
    cause = error.cause if error.place == "checkpoint.mirror" else f"{error.place}: {error.cause}"
    outcome = Outcome(cause, is_superseded=isinstance(error, Superseded))
except OSError as error:
    outcome = Outcome(describe(error))
print(f"\n{msgspec.json.encode(outcome).decode()}", flush=True)
os._exit(0)  # a backend may print, or wait for its connections, at exit
