"""Brings a run's mirror up to date. A kill at any moment leaves the last commit and all that it lists."""

import copy
import shutil
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from rlctl.config.schema.checkpoint import Checkpoint
from rlctl.errors import RlctlError
from rlctl.run import checkpoints, code
from rlctl.run.checkpoints import MANIFEST, CheckpointFolder, link_or_copy
from rlctl.run.folder import RunFolder
from rlctl.run.mirror import commits, history
from rlctl.run.mirror.commits import MODELS, Blob, Files, MirroredCheckpoint, State
from rlctl.system import model_files
from rlctl.system.remote.folder import TRANSFER_THREADS, Missing, RemoteFolder

_LARGE_BYTES = 2**20


class Superseded(RlctlError):
    """Another run folder writes to the mirror."""


class Request(msgspec.Struct, frozen=True):
    """What the driver wants mirrored."""

    rules: dict[str, object]
    """The `[checkpoint]` table, as rotation applies it."""
    steps: list[int]
    """The checkpoints in the run's folder."""
    spared: set[int]
    finished: bool
    secret_names: list[str] = []
    history_end: history.Position = (0, 0)
    """The segment that the driver is writing. The earlier segments have every event up to `steps`."""


class Outcome(msgspec.Struct, frozen=True):
    error: str = ""
    is_superseded: bool = False
    warnings: list[str] = []


class Upload:
    def __init__(self, folder: RunFolder, request: Request) -> None:
        self._folder, self._request = folder, request
        self._rules = Checkpoint.model_validate(request.rules)
        self._run = folder.root.name
        self._objects = f"{self._run}/objects"
        self._checkpoints = CheckpointFolder(folder.checkpoints)
        # Files are sent from hard links, which outlast rotation. A later attempt clears `partial*` away.
        self._staging = folder.checkpoints / "partial-mirror"
        self._state = State.read(folder)
        self._commit = copy.deepcopy(self._state.commit)
        self._store = RemoteFolder("checkpoint.mirror", str(self._rules.mirror))
        self._sizes: dict[str, int | None] = {}
        """The size of each object in the store."""
        self.warnings: list[str] = []

    def run(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir(parents=True)
        try:
            self._upload()
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _upload(self) -> None:
        request, commit = self._request, self._commit
        self._state.write(self._folder)  # the token must outlast a kill before the store has it
        self._require_ownership()
        for prefix in (self._objects, MODELS):
            self._sizes |= {name: file.size for name, file in self._store.files_if_any(prefix).items()}
        self._forget_what_is_lost()
        newest = max(request.steps, default=0)
        if max(commit.checkpoints, default=0) > newest and not request.finished:
            self.warnings.append(
                f"it has step {max(commit.checkpoints)}, which this folder has lost. It is left as it is "
                "until the run is there again, so that `rlctl resume URL` can continue from it"
            )
            return
        commit.checkpoints = {step: kept for step, kept in commit.checkpoints.items() if step <= newest}
        wanted = [step for step in sorted(request.steps, reverse=True) if not self._has_checkpoint(step)]
        # The newest checkpoint is committed first, and the run is never committed without it.
        if newest in wanted and not self._add_checkpoint(wanted.pop(0), is_newest=True):
            return
        self._add_run_files()
        self._publish()
        for step in wanted:
            if self._add_checkpoint(step, is_newest=False):
                self._publish()

    def _require_ownership(self) -> None:
        name, state = f"{self._run}/owner", self._state
        try:
            owner = self._store.read(name).decode(errors="replace")
        except Missing:
            owner = ""
        if owner in ("", state.predecessor):
            self._store.write(name, state.token.encode())
        elif owner != state.token:
            cause = "the run was restored from there, and that copy of the run now writes to the mirror"
            raise Superseded(self._store.url_of(self._run), cause)

    def _is_stored(self, blobs: Iterable[Blob], prefix: str = "") -> bool:
        names = ((f"{prefix or self._objects}/{blob.sha256}", blob.size) for blob in blobs)
        return all(self._sizes.get(name) == size and name not in self._state.damaged for name, size in names)

    def _forget_what_is_lost(self) -> None:
        """Drop from the commit what was deleted from the store. It is sent again if the folder has it."""
        commit, is_stored = self._commit, self._is_stored
        commit.checkpoints = {
            step: saved for step, saved in commit.checkpoints.items() if is_stored(saved.files.values())
        }
        commit.models = {
            name: files for name, files in commit.models.items() if is_stored(files.values(), MODELS)
        }
        commit.code = commit.code if commit.code and is_stored([commit.code]) else None
        if not is_stored(commit.history):  # it stays in the commit, as a mount that was away may come back
            self.warnings.append("a part of the run's metrics, samples and logs is missing from the store")

    def _send(self, paths: Mapping[str, Path], prefix: str = "") -> Files:
        """Upload the files that the store lacks. The files must not change meanwhile."""
        prefix = prefix or self._objects

        def send(blob: Blob, path: Path) -> None:
            if not self._is_stored([blob], prefix):
                name = f"{prefix}/{blob.sha256}"
                self._store.upload(path, name)
                self._sizes[name] = blob.size
                self._state.damaged.discard(name)

        with ThreadPoolExecutor(TRANSFER_THREADS) as pool:
            files = dict(zip(paths, pool.map(Blob.of, paths.values()), strict=True))
            distinct = {blob: paths[name] for name, blob in files.items()}
            list(pool.map(send, distinct, distinct.values()))
        return files

    def _has_checkpoint(self, step: int) -> bool:
        """Compare the manifests, since a step can be saved again, for example with its optimizer state."""
        mirrored = self._commit.checkpoints.get(step)
        try:
            manifest = Blob.of(self._checkpoints.path(step) / MANIFEST)
        except FileNotFoundError:
            return False
        return mirrored is not None and mirrored.files.get(MANIFEST) == manifest

    def _add_checkpoint(self, step: int, *, is_newest: bool) -> bool:
        """Upload a checkpoint, unless it is damaged or has been rotated out since the request."""
        source, staged = self._checkpoints.path(step), self._staging / str(step)
        try:
            shutil.copytree(source, staged, copy_function=link_or_copy)
        except OSError:
            if source.exists():
                raise
            return False
        manifest = checkpoints.verify(staged)
        if not manifest:
            if is_newest:
                raise RlctlError(str(source), "this checkpoint is damaged")
            self.warnings.append(f"{source} is damaged, and is left out")
            return False
        files = self._send({name: staged / name for name in (*manifest.files, MANIFEST)})
        self._commit.checkpoints[step] = MirroredCheckpoint(manifest.score, files)
        shutil.rmtree(staged)
        return True

    def _add_run_files(self) -> None:
        folder, commit, state = self._folder, self._commit, self._state
        plan = msgspec.json.decode(folder.plan.read_bytes())
        commit.name, commit.finished = plan["name"], self._request.finished
        commit.secret_names = self._request.secret_names
        for name, path in commits.model_folders(plan).items():
            if name not in commit.models:
                paths = {file: path / file for file in model_files.in_folder(path)}
                commit.models[name] = self._send(paths, MODELS)
        if not commit.code or state.code_version != folder.code.name:
            bundle = self._staging / "code"
            bundle.write_bytes(msgspec.msgpack.encode(code.stored(plan["recipe"], folder.code)))
            commit.code, state.code_version = self._send({"code": bundle})["code"], folder.code.name
        commit.files = self._send_files()
        end = self._request.history_end
        sealed = [
            path for start, path in history.segments(folder).items() if state.history_start <= start < end
        ]
        commit.history += self._send({str(path): path for path in sealed if path.stat().st_size}).values()
        state.history_start = max(end, state.history_start)

    def _send_files(self) -> Files:
        """Upload the plan, the prompts and the like. Each is replaced only by a rename."""
        folder, known = self._folder, self._state.large_files
        paths = [
            *folder.root.iterdir(),
            *folder.tokenizer.rglob("*"),
            *folder.start.glob("*"),
            *folder.rounds.glob("*"),
        ]
        unchanged: Files = {}
        staged: dict[str, Path] = {}
        # In this order, the applied edits are copied before the requested edits, which must include them.
        for index, path in enumerate(sorted(paths, key=lambda path: path != folder.applied_edits)):
            name = str(path.relative_to(folder.root))
            if not commits.is_mirrored(name) or not path.is_file():
                continue
            modified, blob = known.get(name, (0, None))
            if blob and modified == path.stat().st_mtime_ns and self._is_stored([blob]):
                unchanged[name] = blob
            else:
                staged[name] = self._staging / f"file-{index}"
                link_or_copy(path, staged[name])
        sent = self._send(staged)
        for name, blob in sent.items():
            if blob.size >= _LARGE_BYTES:
                known[name] = staged[name].stat().st_mtime_ns, blob
        return unchanged | sent

    def _publish(self) -> None:
        """Write the commit, and only then delete what the commit and its predecessor no longer need."""
        commit, state, request = self._commit, self._state, self._request
        manifests = [checkpoint.manifest(step) for step, checkpoint in commit.checkpoints.items()]
        keep = checkpoints.steps_to_keep(
            manifests, self._rules, request.spared, unfinished=not request.finished
        )
        for step in commit.checkpoints.keys() - keep - set(request.steps):
            del commit.checkpoints[step]
        self._require_ownership()
        markers = commits.markers(self._store, self._run)
        previous_marker, previous = state.marker, state.commit
        state.marker = commits.write_commit(
            self._store, self._run, 1 + max(markers.values(), default=0), commit
        )
        state.commit = copy.deepcopy(commit)
        state.write(self._folder)

        for start, path in history.segments(self._folder).items():
            if start < state.history_start:
                path.unlink()
        # The previous commit stands in for this one if this one is damaged.
        for marker in markers.keys() - {previous_marker}:
            self._store.delete(marker)
        needed = [*commit.blobs_beside_checkpoints(), *previous.blobs_beside_checkpoints()]
        needed += [blob for checkpoint in commit.checkpoints.values() for blob in checkpoint.files.values()]
        for name in self._sizes.keys() - {f"{self._objects}/{blob.sha256}" for blob in needed}:
            if name.startswith(f"{self._objects}/"):
                self._store.delete(name)
                del self._sizes[name]
