"""The `[tracking]` table, which copies a run's metrics to TensorBoard or W&B."""

from typing import Annotated

from pydantic import Field

from rlctl.fields import IsPath, Seconds, Table

WANDB_KEY = "WANDB_API_KEY"

_Folder = Annotated[str, Field(pattern=r"^[^\x00]+$"), IsPath("output")]
_WandbName = Annotated[str, Field(pattern=r"^[^/\\#?%:\x00-\x1f]{1,128}$")]
_Server = Annotated[str, Field(pattern=r"^https?://[\w.:/\[\]~-]+$")]  # with no password in it


class Tracking(Table):
    tensorboard: _Folder | None = None
    """A folder on the daemon's host, for TensorBoard's `--logdir`. Each run writes to `NAME-ID` in this
    folder."""
    wandb_project: _WandbName | None = None
    """The Weights & Biases project to log to. The API key is taken from `WANDB_API_KEY` in the submitting
    shell, and is kept secret."""
    wandb_entity: _WandbName | None = None
    """The team or user that owns the project. The default is the API key's default entity."""
    wandb_url: _Server | None = None
    """The URL of a self-hosted W&B server. The default is the public server."""
    wandb_offline: bool = False
    """Whether to contact no server, and leave files for `wandb sync` in the run's folder. This needs no API
    key."""
    timeout_seconds: Seconds = 60.0
    """How long a tracker may take to connect, or to finish, before it counts as down."""

    @property
    def trackers(self) -> list[str]:
        """The trackers in use. Each name is also that of a library, and of the extra that installs it."""
        destinations = {"tensorboard": self.tensorboard, "wandb": self.wandb_project}
        return [name for name, destination in destinations.items() if destination]

    @property
    def uses_wandb_server(self) -> bool:
        return bool(self.wandb_project) and not self.wandb_offline
