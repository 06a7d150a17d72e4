"""The format of a mirror, and what a run's folder remembers of it. Under `checkpoint.mirror` there are:

ID/objects/SHA256           the run's files, each named by its contents, so that none is ever changed
ID/commits/N-SHA256.json    a commit: the list of the files, written after all of them
ID/owner                    the token of the one run folder that may write here
models/SHA256               the files of models, which all runs share
"""

import hashlib
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from rlctl.errors import too_new
from rlctl.run.checkpoints import Digest, Manifest
from rlctl.run.folder import RunFolder
from rlctl.system.files import write_atomically
from rlctl.system.remote.folder import RemoteFolder, is_inside

FORMAT = 1
MODELS = "models"
DRAFT_MODEL = "draft"
_MARKER = re.compile(r"(\d{1,12})-([0-9a-f]{64})\.json")
_MIRRORED = re.compile(r"[^/]+\.(json|arrow)|(tokenizer|start)/.+|rounds/round-\d+\.(arrow|jsonl)")


class Blob(msgspec.Struct, frozen=True):
    """The contents of a file."""

    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: int

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


Files = dict[str, Blob]


class MirroredCheckpoint(msgspec.Struct, frozen=True):
    score: float | None
    files: Files

    def manifest(self, step: int) -> Manifest:
        """Return as much of the manifest as rotation reads."""
        return Manifest(
            step, {}, self.score, {name: Digest(blob.size, 0) for name, blob in self.files.items()}
        )


class Commit(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    name: str = ""
    finished: bool = False
    """Whether the run had done its last step."""
    secret_names: list[str] = []
    files: Files = {}
    """The plan, the prompts, the edits and the like, by their paths in the run's folder."""
    code: Blob | None = None
    """The user's code, as a `Code` in msgpack."""
    history: list[Blob] = []
    """Segments of a journal, in order."""
    checkpoints: dict[Annotated[int, msgspec.Meta(ge=0)], MirroredCheckpoint] = {}
    models: dict[str, Files] = {}
    """The files of each model, by the names that `model_folders` gives."""

    def blobs_beside_checkpoints(self) -> Iterator[Blob]:
        yield from (*self.files.values(), *self.history)
        if self.code:
            yield self.code


class State(msgspec.Struct, kw_only=True):
    """What a run's folder knows of its mirror."""

    format: int = FORMAT
    token: str = msgspec.field(default_factory=lambda: secrets.token_hex(16))
    predecessor: str = ""
    """In a folder that was restored, the token of the folder whose mirror it may take over."""
    marker: str = ""
    commit: Commit = msgspec.field(default_factory=Commit)
    history_start: tuple[int, int] = (0, 0)
    """The first journal, and the first of its segments, that `commit` lacks."""
    code_version: str = ""
    large_files: dict[str, tuple[int, Blob]] = {}
    """The modification time and the contents of each file that is too large to hash again and again."""
    damaged: set[str] = set()
    """The objects that failed their checksum, and so must be sent again though the store lists them."""

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        if not folder.mirror_state.exists():
            return cls()
        return msgspec.convert(
            _fields(folder.mirror_state.read_bytes(), folder.mirror_state), cls, str_keys=True
        )

    def write(self, folder: RunFolder) -> None:
        folder.mirror_state.parent.mkdir(exist_ok=True)
        write_atomically(folder.mirror_state, msgspec.json.encode(self))


def _fields(data: bytes, place: object) -> dict[str, Any]:
    fields = msgspec.json.decode(data, type=dict[str, Any])
    if fields.get("format") != FORMAT:
        raise too_new(place)
    return fields


def is_mirrored(name: str) -> bool:
    """Whether a path of a run's folder belongs in `Commit.files`. The environment holds the run's secrets."""
    environment = RunFolder(Path()).environment.name
    return is_inside(name) and bool(_MIRRORED.fullmatch(name)) and name.lower() != environment


def model_folders(plan: dict[str, Any]) -> dict[str, Path]:
    """Return the folder of each model in the fields of a plan."""
    folders = {name: info["folder"] for name, info in ({"model": plan["model"]} | plan["scorers"]).items()}
    return {name: Path(path) for name, path in (folders | {DRAFT_MODEL: plan["draft_model"]}).items() if path}


def markers(store: RemoteFolder, run: str) -> dict[str, int]:
    """Return the name and the number of each of a run's commits, newest first."""
    matches = {
        name: _MARKER.fullmatch(name.rpartition("/")[2]) for name in store.files_if_any(f"{run}/commits")
    }
    numbers = {name: int(match[1]) for name, match in matches.items() if match}
    return dict(sorted(numbers.items(), key=lambda item: -item[1]))


def write_commit(store: RemoteFolder, run: str, number: int, commit: Commit) -> str:
    data = msgspec.json.encode(commit)
    marker = f"{run}/commits/{number:06}-{hashlib.sha256(data).hexdigest()}.json"
    store.write(marker, data)
    return marker


def read_commit(store: RemoteFolder, marker: str) -> Commit | None:
    """Return a commit, or None if it is damaged or was cut short."""
    data = store.read(marker)
    if not marker.endswith(f"-{hashlib.sha256(data).hexdigest()}.json"):
        return None
    try:
        return msgspec.convert(_fields(data, store.url_of(marker)), Commit, str_keys=True)
    except msgspec.DecodeError:
        return None
