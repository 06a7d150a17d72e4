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
from rlctl.engine.common.trajectory import Request, Trajectory, pack, unpack
from rlctl.engine.data.prompts import Prompt
from rlctl.rewards.sources import covers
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


def _agent_key(run: RunFolder, plan: Plan, recipe: Recipe) -> list[object]:
    """Describe all that an agent's episode depends on, beside its row, its key and the weights."""
    files = [*sorted(run.code.rglob("*")), *sorted(run.tokenizer.iterdir())]
    contents = [path for path in files if path.is_file() and "__pycache__" not in path.parts]
    return [
        plan.versions["rlctl"],
        [(path.name, _hash(path.read_bytes()).hex()) for path in contents],
        recipe.model_dump(mode="json", include={"agent": True, "env": True, "reward": True}),
        [recipe.data.max_prompt_tokens, recipe.data.template_kwargs],
    ]


class SampleCache:
    def __init__(self, root: Path, run: RunFolder, recipe: Recipe) -> None:
        plan = Plan.read(run.plan)
        self._root = root
        self._rewards = recipe.reward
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
        self._agent_key = _agent_key(run, plan, recipe) if recipe.has_agent else None

    def read_trajectories(self, requests: Sequence[Request], rows: Sequence[Prompt]) -> list[Trajectory]:
        """Return a trajectory for each request, or an empty list. A request's `model` is a fingerprint."""
        path = self._trajectories_path(requests, rows)
        if self._agent_key:
            return list(self._read(path, list[Trajectory]))
        stored: list[_Completion] = self._read(path, list[_Completion])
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

    def write_trajectories(
        self, requests: Sequence[Request], rows: Sequence[Prompt], trajectories: Sequence[Trajectory]
    ) -> None:
        """An agent's episodes are not stored if one of them failed, so that they are played again."""
        path = self._trajectories_path(requests, rows)
        if self._agent_key:
            if not any(trajectory.error for trajectory in trajectories):
                self._write(path, trajectories)
            return
        stored = [
            _Completion(trajectory.segments[1:], trajectory.finish, trajectory.packed_arrays, trajectory.text)
            for trajectory in trajectories
        ]
        self._write(path, stored)

    def _trajectories_path(self, requests: Sequence[Request], rows: Sequence[Prompt]) -> Path:
        if self._agent_key:
            return self._path("episodes", [self._agent_key, requests, [row.fields for row in rows]])
        return self._path("replies", requests)

    def read_scores(self, inputs: Sequence[RewardInput]) -> list[Score]:
        return list(self._read(self._scores_path(inputs), list[Score]))

    def write_scores(self, inputs: Sequence[RewardInput], scores: Sequence[Score]) -> None:
        stored = [without_error_text(score) for score in scores]
        self._write(self._scores_path(inputs), stored)

    def _scores_path(self, inputs: Sequence[RewardInput]) -> Path:
        """A row's sources name its file. Only the rewards that they select count, so the data may move."""
        keys = [
            [
                sample._replace(origin=sample.origin._replace(sources=(), logged_as="")),
                [covers(reward, sample.origin.sources) for reward in self._rewards],
            ]
            for sample in inputs
        ]
        return self._path("scores", [self._reward_key, keys])

    def _path(self, kind: str, key: object) -> Path:
        return self._root / f"{kind}-{_hash(json.dumps([_FORMAT, key], default=vars).encode()).hex()[:32]}"

    def _read(self, path: Path, kind: Any) -> Any:
        try:
            data = path.read_bytes()
        except (FileNotFoundError, PermissionError):  # another user's file counts as absent
            return []
        checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        return unpack(body, kind) if checksum == _hash(body) else []

    def _write(self, path: Path, content: object) -> None:
        body = pack(content)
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
