"""What rlctl needs of an inference server. `vllm.py` and `sglang.py` map it to each engine's API."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import DraftCounts, Request, keyed_bits
from rlctl.engine.inference.servers.config import ServerConfig


class ServerCompletion(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    """At the request's temperature. vLLM's are from after truncation, and SGLang's from before."""
    prefilled: int
    weight_versions: set[str]


class ScoredToken(NamedTuple):
    """One position of a given sequence, at temperature 1."""

    logprob: float
    top_logprobs: dict[int, float]


class Send(Protocol):
    async def __call__(self, route: str, body: object = None, key: str = "") -> Any:
        """POST a body, or GET if there is none. Returns the response's JSON, or its text."""


class ServerBackend(ABC):
    """New weights come a bucket at a time between `begin_weight_update` and `end_weight_update`, or by
    `update_weights_from_disk`. Either way the prefix cache is reset, and later completions carry the version.
    """

    address: Path | int
    """A socket file, or a port of the loopback address."""

    def __init__(self, config: ServerConfig, send: Send) -> None:
        self.config, self.send = config, send

    @abstractmethod
    def command(self) -> list[str]:
        """Return the arguments of the Python interpreter that runs the server."""

    @abstractmethod
    def variables(self) -> dict[str, str]: ...

    @abstractmethod
    async def sample(self, request: Request) -> ServerCompletion: ...

    @abstractmethod
    async def abort_all(self) -> None:
        """End the requests that the server has. Each call of `sample` returns its tokens so far."""

    @abstractmethod
    async def score(self, tokens: list[int], start: int, top_k: int) -> list[ScoredToken]:
        """Score each token from position `start` on."""

    @abstractmethod
    async def begin_weight_update(self) -> None: ...

    @abstractmethod
    async def load_bucket(self, bucket: Path) -> None: ...

    @abstractmethod
    async def end_weight_update(self, version: str) -> None: ...

    @abstractmethod
    async def update_weights_from_disk(self, folder: Path, version: str) -> None: ...

    @abstractmethod
    async def sleep(self) -> None:
        """Free the devices. The weights stay in host memory: no trainer has a draft model or vision tower."""

    @abstractmethod
    async def wake(self, *, weights: bool) -> None:
        """Bring back the weights, or else the KV cache and all the rest."""

    @abstractmethod
    async def draft_counts(self) -> DraftCounts:
        """Return the counts since the server started."""

    def sampling_parameters(self, request: Request) -> dict[str, Any]:
        """Return the parameters that both engines name alike, leaving none to the server's defaults."""
        sampling = request.sampling if request.sampling.truncates else Sampling(request.sampling.temperature)
        parameters = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": sampling.min_p,
            "n": 1,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "repetition_penalty": 1.0,
            "stop_token_ids": self.config.stop_tokens,
        }
        if self.config.banned_tokens:
            parameters["logit_bias"] = {str(token): -100.0 for token in self.config.banned_tokens}
        return parameters


def seed_of(request: Request) -> int:
    """Hash the request's key, since neighboring seeds can give a server the same samples."""
    return int(keyed_bits(request.position + 1, *request.key)[-1]) >> 1


def flags(*layers: Mapping[str, object], negated: bool) -> list[str]:
    """Merge layers of options, and the tables in them, into command-line flags.

    A later layer overrides an earlier one and comes after it, so it also wins over an abbreviation.
    `negated` says that a switch is turned off by `--no-NAME`, not by leaving it out.
    """

    def text(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value)

    merged: dict[str, object] = {}
    for layer in layers:
        for key, value in layer.items():
            name = key.replace("_", "-")
            earlier = merged.pop(name, None)
            merged[name] = earlier | value if isinstance(earlier, dict) and isinstance(value, dict) else value
    arguments = []
    for name, value in merged.items():
        if value is True:
            arguments.append(f"--{name}")
        elif value is False:
            arguments += [f"--no-{name}"] if negated else []
        elif isinstance(value, list):
            arguments += [f"--{name}", *(text(item) for item in value)]
        elif value is not None:
            arguments.append(f"--{name}={text(value)}")
    return arguments
