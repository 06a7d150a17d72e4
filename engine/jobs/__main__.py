"""`python -m rlctl.engine.jobs NAME FOLDER` turns FOLDER/request.json into FOLDER/result.json."""

import importlib
import json
import sys
from pathlib import Path

import msgspec

from rlctl.errors import RlctlError, explaining_files

name, folder = sys.argv[1], Path(sys.argv[2])
try:
    job = importlib.import_module(f"rlctl.engine.jobs.{name}")
    with explaining_files():
        value = job.run(**json.loads((folder / "request.json").read_bytes()))
    result = {"value": msgspec.to_builtins(value)}
except RlctlError as error:
    result = {"error": [error.exit_status, error.place, error.cause, error.fix]}
except KeyboardInterrupt:
    sys.exit(130)
(folder / "result.json").write_text(json.dumps(result))
