"""Batches of samples and of scores on disk, each named by a hash of all that it depends on.

So runs can share a folder, and nothing in it goes stale. A file that is damaged counts as absent.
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
from rlctl.engine.common.trajectory import Request, Trajectory
from rlctl.rewards.types import RewardInput, Score
from rlctl.run.events import Segment
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.files import write_atomically

_FORMAT = 2
_CHECK_BYTES = 32
_PLACES = {"path", "revision", "devices_per_node"}  # what is found there counts, not where


class _Reply(msgspec.Struct):
    segments: list[Segment]
    finish: str
    arrays: dict[str, bytes]
    text: str


class SampleCache:
    def __init__(self, root: Path, run: RunFolder, recipe: Recipe) -> None:
        self._root, plan = root, Plan.read(run.plan)
        self._rewards = [
            plan.versions["rlctl"],  # the code of the built-in rewards
            [reward.model_dump(mode="json", exclude=_PLACES) for reward in recipe.reward],
            [Path(reward.path).name for reward in recipe.reward if reward.type == "python"],
            [one.fingerprint for name, one in plan.scorers.items() if name.startswith("reward.")],
            {
                str(path.relative_to(run.code)): _hash(path.read_bytes()).hex()
                for path in sorted(run.code.rglob("*.py"))
            },
            [recipe.rollout.max_response_tokens, recipe.model.dtype, recipe.env.set],
        ]

    def replies(self, requests: Sequence[Request]) -> list[Trajectory]:
        """None, or one for each request. A request's `model` is a fingerprint."""
        stored: list[_Reply] = self._read(self._path("replies", requests), list[_Reply])
        return [
            Trajectory(
                request.key,
                [Segment("prompt", request.prompt), *one.segments],
                one.finish,
                {name: np.frombuffer(data, "<f4") for name, data in one.arrays.items()},
                one.text,
            )
            for request, one in zip(requests, stored, strict=False)
        ]

    def keep_replies(self, requests: Sequence[Request], replies: Sequence[Trajectory]) -> None:
        stored = [_Reply(one.segments[1:], one.finish, one.packed_arrays, one.text) for one in replies]
        self._write(self._path("replies", requests), stored)

    def scores(self, cases: Sequence[RewardInput]) -> list[Score]:
        return list(self._read(self._path("scores", [self._rewards, cases]), list[Score]))

    def keep_scores(self, cases: Sequence[RewardInput], scores: Sequence[Score]) -> None:
        """An error's words are left out: they may hold a secret, and it is tried again anyway."""
        stored = [Score(None, error="failed") if score.error else score for score in scores]
        self._write(self._path("scores", [self._rewards, cases]), stored)

    def _path(self, kind: str, causes: object) -> Path:
        return self._root / f"{kind}-{_hash(json.dumps([_FORMAT, causes], default=vars).encode()).hex()[:32]}"

    def _read(self, path: Path, kind: Any) -> Any:
        try:
            data = path.read_bytes()
        except (FileNotFoundError, PermissionError):  # another user's file counts as absent
            return []
        check, body = data[:_CHECK_BYTES], data[_CHECK_BYTES:]
        return msgspec.msgpack.decode(body, type=kind) if check == _hash(body) else []

    def _write(self, path: Path, content: object) -> None:
        body = msgspec.msgpack.encode(content)
        self._root.mkdir(parents=True, exist_ok=True)
        # A name of its own at first, since another run may be writing the same batch.
        write_atomically(own := path.with_suffix(f".{secrets.token_hex(4)}.partial"), _hash(body) + body)
        try:
            own.replace(path)
        except PermissionError:  # another user's file, in a folder with the sticky bit
            own.unlink()


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
