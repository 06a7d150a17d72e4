"""Checks what a recipe's trackers need before a run is queued. No server is contacted."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rlctl.errors import BadInput
from rlctl.system.environment import Environment
from rlctl.system.files import require_writable

if TYPE_CHECKING:
    from rlctl.config.schema.tracking import Tracking

_FIND = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)"
_KEYS = {"tensorboard": "tracking.tensorboard", "wandb": "tracking.wandb_project"}


def require_ready(tracking: "Tracking", environment: Environment) -> None:
    """Check the trackers' libraries, API key and folder. This runs on the daemon's host."""
    from rlctl.config.schema.tracking import WANDB_KEY

    for name in tracking.trackers:
        command = [environment.interpreter, "-P", "-c", _FIND, name]
        if subprocess.run(command, env=environment.variables, capture_output=True).returncode:
            fix = f"Run `{environment.interpreter} -m pip install {name}`, or install rlctl's `{name}` extra."
            raise BadInput(_KEYS[name], f"{name} is not installed", fix)
    if tracking.uses_wandb_server and not environment.secrets.get(WANDB_KEY):
        fix = f"Export {WANDB_KEY} in the shell that submits, or set tracking.wandb_offline = true."
        raise BadInput("tracking.wandb_project", f"{WANDB_KEY} is not set", fix)
    if tracking.tensorboard:
        require_writable("tracking.tensorboard", Path(tracking.tensorboard))


def require_same_destination(tracking: "Tracking", variables: Mapping[str, str]) -> None:
    """Refuse wandb's own variables, which rlctl ignores, so that the API key cannot go to the wrong
    server."""
    if not tracking.uses_wandb_server:
        return
    for key, name in (("wandb_url", "WANDB_BASE_URL"), ("wandb_entity", "WANDB_ENTITY")):
        if variables.get(name) and not getattr(tracking, key):
            cause = f"{name} is set, but only the recipe says where metrics go"
            raise BadInput(f"tracking.{key}", cause, f"Give tracking.{key} that value, or unset {name}.")
    if variables.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        cause = f"WANDB_MODE is {variables['WANDB_MODE']}, but only the recipe says where metrics go"
        raise BadInput("tracking.wandb_offline", cause, "Set it to true, or unset WANDB_MODE.")
