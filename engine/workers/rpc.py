"""Typed calls to a worker in another process.

A caller names the method itself, as in `group.call(rank, TrainWorker.train, batch, loss, lr)`, so mypy checks
the arguments and the result. Only the method's name is sent: unpickling the function would import torch
before the actor has set up the run's environment.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeAlias, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., object])
Method: TypeAlias = Callable[Concatenate[Any, P], R]
"""An unbound method of a worker, of one of its parts, or of a protocol in `interface.py`."""


@dataclass(frozen=True)
class Rpc:
    """Marks a method that other processes call, and says how its calls are supervised."""

    phase: str = "loading"
    """The key of `faults.OOM_REMEDIES` that is blamed for an OOM in the call."""
    setup: bool = False
    """A pool repeats the latest such call on the worker that replaces a lost one."""
    stateless: bool = False
    """The call needs no earlier request or weight sync, so a pool can retry it on a replacement."""
    starting: bool = False
    """The call gets the time limit of a start-up before it counts as a hang."""
    polling: bool = False
    """The call returns at once even if the worker is stuck, so its return is no sign of progress."""

    def __call__(self, method: F) -> F:
        vars(method)["rpc"] = self
        return method


class Call(NamedTuple):
    """A call as it crosses the process boundary."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rpc: Rpc

    @staticmethod
    def of(method: Method[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> "Call":
        if "rpc" not in vars(method):
            raise TypeError(
                f"{method.__qualname__} has no @Rpc; name the method of its protocol if it has one"
            )
        return Call(method.__name__, args, kwargs, vars(method)["rpc"])

    def is_to(self, method: Callable[..., object]) -> bool:
        return self.name == method.__name__

    def run(self, receivers: Iterable[object]) -> Any:
        """Run the call on the first of `receivers` that has the method: a worker, then the worker's parts."""
        for receiver in receivers:
            if hasattr(receiver, self.name):
                return getattr(receiver, self.name)(*self.args, **self.kwargs)
        raise AttributeError(f"this kind of worker has no method {self.name}")
