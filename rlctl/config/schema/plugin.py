"""The `[plugin]` table."""

from typing import Any

from rlctl.fields import FilePath, Table, Text


class Plugin(Table):
    path: FilePath | None = None
    """A Python file with your own advantage, loss or step. The run copies it, and the Python beside it."""
    advantage: Text | None = None
    """The name of the function that computes advantages, in place of the algorithm's estimator."""
    loss: Text | None = None
    """The name of the function that computes the policy loss, in place of `algorithm.loss`."""
    step: Text | None = None
    """The name of the async function that decides what a step samples, and sets the advantages."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments for these functions. Each function gets those that it has a parameter for."""

    @property
    def gives_advantages(self) -> bool:
        return bool(self.advantage or self.step)
