"""A job's process, which turns FOLDER/request.json into FOLDER/result.json."""

import atexit
import gc
import importlib
import json
import os
import sys
from pathlib import Path

import msgspec

from rlctl.errors import RlctlError, explaining_files
from rlctl.system import terminal

# Imports make about a million objects that all stay, and collecting every 700 takes a quarter of their time.
_OBJECTS_PER_COLLECTION = 200_000


def main(name: str, folder: Path) -> None:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    terminal.open_inherited()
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
    _exit_quickly()


def _exit_quickly() -> None:
    """Exit without freeing the modules of torch and transformers, which would take most of a second."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr, terminal.terminal()):
        stream.flush()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
