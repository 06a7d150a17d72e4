"""The recipe's `[tracking]` table: where a run's metrics are copied to."""

from typing import Annotated

from pydantic import Field

from rlctl.fields import Seconds, Table

WANDB_KEY = "WANDB_API_KEY"

_Folder = Annotated[str, Field(pattern=r"^[^\x00]+$")]
_WandbName = Annotated[str, Field(pattern=r"^[^/\\#?%:\x00-\x1f]{1,128}$")]
_Server = Annotated[str, Field(pattern=r"^https?://[\w.:/\[\]~-]+$")]  # with no password in it


class Tracking(Table):
    tensorboard: _Folder | None = None
    """A folder on the daemon's host, for TensorBoard's `--logdir`. Each run has `NAME-ID` in it."""
    wandb_project: _WandbName | None = None
    """A project of Weights & Biases. The key is `WANDB_API_KEY` of the shell that submits, kept secret."""
    wandb_entity: _WandbName | None = None
    """The team or user that has the project. The default is the key's own."""
    wandb_url: _Server | None = None
    """A W&B server of your own. The default is the public one."""
    wandb_offline: bool = False
    """Contact no server, and leave files for `wandb sync` in the run's folder. This needs no key."""
    timeout_seconds: Seconds = 60.0
    """How long a tracker may take to connect, or to finish, before it counts as down."""

    @property
    def trackers(self) -> list[str]:
        """Each is also the name of its library, and of the extra that installs it."""
        return ["tensorboard"] * bool(self.tensorboard) + ["wandb"] * bool(self.wandb_project)

    @property
    def uses_wandb_server(self) -> bool:
        return bool(self.wandb_project) and not self.wandb_offline
