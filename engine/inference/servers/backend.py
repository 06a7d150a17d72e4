"""What rlctl needs of a server, which each kind says in its own words."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rlctl.config.schema.engine import Engine
from rlctl.config.schema.rollout import Rollout
from rlctl.engine.common.trajectory import Request, keyed_bits


@dataclass(frozen=True)
class Launch:
    """All that decides how a replica starts."""

    settings: Engine
    model: str
    dtype: str
    accelerator: str
    trust_remote_code: bool
    longest: int
    """Tokens in a sequence."""
    batch_size: int
    cache_tokens: int
    """On a CPU, whose memory is not the server's to fill."""
    token_bytes: int
    """In the cache."""
    top_k: int
    """The most of a position's likeliest tokens that are asked for."""
    draft_model: str | None
    stop_tokens: list[int]
    banned_tokens: range
    folder: Path = field(compare=False)
    """Its own, and private."""

    @property
    def rollout(self) -> Rollout:
        """A teacher has the defaults."""
        return self.settings if isinstance(self.settings, Rollout) else Rollout()


class Sampled(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    """At the request's temperature."""
    prefilled: int
    labels: set[str]
    """Of the weights that wrote it."""


class Scored(NamedTuple):
    """One position of a given sequence, at temperature 1."""

    logprob: float
    likeliest: dict[int, float]


class Send(Protocol):
    async def __call__(self, route: str, body: object = None, key: str = "") -> Any:
        """POST a body, or with none, GET. Returns the answer's JSON, or its text."""


class ServerBackend(ABC):
    """New weights come by `open`, `take` for each bucket and `close`, or by `reload`. Either way the cache of
    prefixes is emptied, and later replies carry the label."""

    address: Path | int
    """A socket file, or a port of the loopback address."""

    def __init__(self, launch: Launch, send: Send) -> None:
        self.launch, self.send = launch, send

    @abstractmethod
    def command(self) -> list[str]:
        """The interpreter's arguments."""

    @abstractmethod
    def variables(self) -> dict[str, str]: ...

    @abstractmethod
    async def sample(self, request: Request) -> Sampled: ...

    @abstractmethod
    async def score(self, tokens: list[int], start: int, top_k: int) -> list[Scored]:
        """Each token from `start` on."""

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def take(self, bucket: Path) -> None: ...

    @abstractmethod
    async def close(self, label: str) -> None: ...

    @abstractmethod
    async def reload(self, folder: Path, label: str) -> None: ...

    @abstractmethod
    async def sleep(self) -> None:
        """The weights wait in the host's memory: the trainer has no draft model or vision tower to send."""

    @abstractmethod
    async def wake(self, *, weights: bool) -> None:
        """The weights, or all the rest."""

    @abstractmethod
    async def guesses(self) -> tuple[int, int]:
        """Tokens that were guessed ahead since it started, and those of them that were accepted."""

    def parameters(self, request: Request) -> dict[str, Any]:
        """What both kinds name alike. Nothing is left to the defaults of the server or the model."""
        banned = {"logit_bias": dict.fromkeys(map(str, self.launch.banned_tokens), -100.0)}
        return {
            "temperature": request.temperature,
            "top_p": 1.0,
            "top_k": -1,
            "min_p": 0.0,
            "n": 1,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "repetition_penalty": 1.0,
            "stop_token_ids": self.launch.stop_tokens,
            **(banned if self.launch.banned_tokens else {}),
        }


def seed_of(request: Request) -> int:
    """Hashed, since neighbouring seeds can give a server the same samples."""
    return int(keyed_bits(1, *request.key)[0]) >> 1


def flags(*layers: Mapping[str, object], negated: bool) -> list[str]:
    """A later layer overrides an earlier one, and comes after it, so it also wins over an abbreviation.
    Tables are merged. `negated` says that a switch is turned off by `--no-NAME`, not by leaving it out."""
    merged: dict[str, object] = {}
    for name, value in (item for layer in layers for item in layer.items()):
        earlier = merged.pop(name := name.replace("_", "-"), None)
        merged[name] = earlier | value if isinstance(earlier, dict) and isinstance(value, dict) else value

    def words(name: str, value: object) -> Iterator[str]:
        if isinstance(value, bool):
            yield from [f"--{name}"] if value else [f"--no-{name}"] * negated
        elif isinstance(value, list):
            yield from (f"--{name}", *(one if isinstance(one, str) else json.dumps(one) for one in value))
        elif value is not None:
            yield f"--{name}={value if isinstance(value, str) else json.dumps(value)}"

    return [word for item in merged.items() for word in words(*item)]
