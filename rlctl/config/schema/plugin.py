"""The `[plugin]` table."""

from typing import Any

from rlctl.fields import Table, Text


class Plugin(Table):
    path: Text | None = None
    """A Python file with your own parts of an algorithm. The run keeps a copy, with the Python beside it."""
    advantage: Text | None = None
    """The function in it that takes the place of `algorithm.estimator`."""
    loss: Text | None = None
    """The function in it that takes the place of `algorithm.loss`."""
    step: Text | None = None
    """The coroutine function in it that takes the place of a whole step of `grpo`."""
    kwargs: dict[str, Any] = {}
    """Each of those is given the ones that it has a parameter for."""

    @property
    def gives_advantages(self) -> bool:
        return bool(self.advantage or self.step)
