"""A disk cache of batches of completions and of scores, each named by a hash of all that it depends on.

Runs can therefore share a cache, and nothing in it goes stale. A damaged file counts as absent.
"""

import hashlib
import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.reward_errors import without_error_text
from rlctl.engine.common.trajectory import Request, Trajectory
from rlctl.rewards.types import RewardInput, Score
from rlctl.run.events import Segment
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.files import write_atomically

_FORMAT = 2
_CHECKSUM_BYTES = 32
_LOCATION_KEYS = {"path", "revision", "devices_per_node"}  # a reward model counts by its fingerprint


class _Completion(msgspec.Struct):
    segments: list[Segment]
    finish: str
    arrays: dict[str, bytes]
    text: str


class SampleCache:
    def __init__(self, root: Path, run: RunFolder, recipe: Recipe) -> None:
        plan = Plan.read(run.plan)
        self._root = root
        self._reward_key = [
            plan.versions["rlctl"],  # the code of the built-in rewards
            [reward.model_dump(mode="json", exclude=_LOCATION_KEYS) for reward in recipe.reward],
            [Path(reward.path).name for reward in recipe.reward if reward.type == "python"],
            [model.fingerprint for name, model in plan.scorers.items() if name.startswith("reward.")],
            {
                str(path.relative_to(run.code)): _hash(path.read_bytes()).hex()
                for path in sorted(run.code.rglob("*.py"))
            },
            [recipe.rollout.max_response_tokens, recipe.model.dtype, recipe.env.set],
        ]

    def read_completions(self, requests: Sequence[Request]) -> list[Trajectory]:
        """Return a completion for each request, or an empty list. A request's `model` is a fingerprint."""
        stored: list[_Completion] = self._read(self._path("replies", requests), list[_Completion])
        return [
            Trajectory(
                request.key,
                [Segment("prompt", request.prompt), *completion.segments],
                completion.finish,
                {name: np.frombuffer(data, "<f4") for name, data in completion.arrays.items()},
                completion.text,
            )
            for request, completion in zip(requests, stored, strict=False)
        ]

    def write_completions(self, requests: Sequence[Request], trajectories: Sequence[Trajectory]) -> None:
        stored = [
            _Completion(trajectory.segments[1:], trajectory.finish, trajectory.packed_arrays, trajectory.text)
            for trajectory in trajectories
        ]
        self._write(self._path("replies", requests), stored)

    def read_scores(self, inputs: Sequence[RewardInput]) -> list[Score]:
        return list(self._read(self._path("scores", [self._reward_key, inputs]), list[Score]))

    def write_scores(self, inputs: Sequence[RewardInput], scores: Sequence[Score]) -> None:
        stored = [without_error_text(score) for score in scores]
        self._write(self._path("scores", [self._reward_key, inputs]), stored)

    def _path(self, kind: str, key: object) -> Path:
        return self._root / f"{kind}-{_hash(json.dumps([_FORMAT, key], default=vars).encode()).hex()[:32]}"

    def _read(self, path: Path, kind: Any) -> Any:
        try:
            data = path.read_bytes()
        except (FileNotFoundError, PermissionError):  # another user's file counts as absent
            return []
        checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        return msgspec.msgpack.decode(body, type=kind) if checksum == _hash(body) else []

    def _write(self, path: Path, content: object) -> None:
        body = msgspec.msgpack.encode(content)
        self._root.mkdir(parents=True, exist_ok=True)
        # The temporary name is unique, since another run may be writing the same batch.
        temporary = path.with_suffix(f".{secrets.token_hex(4)}.partial")
        write_atomically(temporary, _hash(body) + body)
        try:
            temporary.replace(path)
        except PermissionError:  # another user's file, in a folder with the sticky bit
            temporary.unlink()


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
