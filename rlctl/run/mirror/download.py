"""Fills a run's folder from its mirror. Every file is verified, and no name can leave its folder."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from rlctl.errors import BadInput
from rlctl.run import code, edits, events, journal
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from rlctl.run.mirror import commits, history
from rlctl.run.mirror.commits import DRAFT_MODEL, MODELS, Blob, Commit, Files, State
from rlctl.run.plan import Plan
from rlctl.system.files import sync, write_atomically
from rlctl.system.remote import downloads
from rlctl.system.remote.folder import TRANSFER_THREADS, Missing, RemoteFolder, is_inside
from rlctl.text.display import one_line

PLACE = "RUN"
_ID = re.compile(r"[a-f][0-9a-f]{7}")
_RUNS_SHOWN = 20


class _Damaged(Exception):
    """An object is missing, or fails its checksum. A store that cannot be reached raises `StoreError`."""


class Restored(NamedTuple):
    step: int
    """The step of the checkpoint from which the run continues, or 0."""
    finished: bool
    secret_names: list[str]


def locate(url: str) -> tuple[RemoteFolder, str]:
    """Return the mirror and the run's id. `url` is a run's own, or that of a mirror with one run."""
    parent, _, run = url.rstrip("/").rpartition("/")
    if _ID.fullmatch(run) and not parent.endswith("/"):
        store = RemoteFolder(PLACE, parent)
        if commits.markers(store, run):
            return store, run
    store = RemoteFolder(PLACE, url)
    names = store.files(enter=lambda name: bool(_ID.fullmatch(name.removesuffix("/commits"))))
    runs = sorted({name.partition("/")[0] for name in names if "/commits/" in name})
    if not runs:
        fix = "Give the recipe's checkpoint.mirror, or the URL that `rlctl show` printed."
        raise BadInput(url, "no run has been mirrored there", fix)
    if len(runs) > 1:
        shown = "".join(f"\n  {_describe(store, run)}" for run in runs[:_RUNS_SHOWN])
        raise BadInput(url, f"it holds {len(runs)} runs:{shown}", "Give the URL of one of them.")
    return store, runs[0]


def _describe(store: RemoteFolder, run: str) -> str:
    intact = filter(None, (commits.read_commit(store, marker) for marker in commits.markers(store, run)))
    commit = next(intact, Commit(name="damaged"))
    return f"{store.url_of(run)}: {one_line(commit.name, 64)}, step {max(commit.checkpoints, default=0)}"


class Download:
    def __init__(self, store: RemoteFolder, folder: RunFolder, warn: Callable[[str], None]) -> None:
        """`folder` is empty, and is named by the run's id."""
        self._store, self._folder, self._warn = store, folder, warn
        self._run = folder.root.name
        self._url = store.url_of(self._run)
        self._state = State(code_version=folder.code.name)

    def run(self) -> Restored:
        """Write everything but the environment. The history becomes the journal of attempt 1."""
        state, folder = self._state, self._folder
        with contextlib.suppress(Missing):
            state.predecessor = self._store.read(f"{self._run}/owner").decode(errors="replace")
        state.marker, commit = self._fetch_newest_commit()
        step = self._fetch_checkpoints(commit)
        self._relocate_plan(commit)
        self._fetch_history(commit, step)
        requested = edits.RequestedEdits.read(folder.requested_edits)
        requested.needed = {}  # the runs that waited for this run are not in this database
        requested.write(folder.requested_edits)
        state.commit = commit
        state.write(folder)
        for path in folder.root.rglob("*"):
            sync(path)
        return Restored(step, commit.finished, commit.secret_names)

    def _fetch(self, blob: Blob, target: Path, prefix: str = "") -> None:
        name = f"{prefix or f'{self._run}/objects'}/{blob.sha256}"
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(Missing):
            stored = self._store.file(name)
            if stored and stored.size == blob.size:
                self._store.download(name, target)
                if Blob.of(target) == blob:
                    return
        self._state.damaged.add(name)
        raise _Damaged(f"{self._store.url_of(name)} is missing or damaged")

    def _fetch_all(self, files: Files, target: Path, may_hold: Callable[[str], bool]) -> None:
        self._require_names(files, may_hold)
        with ThreadPoolExecutor(TRANSFER_THREADS) as pool:
            list(pool.map(self._fetch, files.values(), [target / name for name in files]))

    def _require_names(self, files: Files, may_hold: Callable[[str], bool]) -> None:
        for name in files:
            if not may_hold(name):
                cause = f"its commit lists {name!r:.200}, which rlctl never mirrors"
                raise BadInput(self._url, cause, "Do not use this mirror: something else has written to it.")

    def _fetch_newest_commit(self) -> tuple[str, Commit]:
        """Fetch the run's files and its code, from the newest commit that has all of them."""
        for marker in commits.markers(self._store, self._run):
            try:
                commit = commits.read_commit(self._store, marker)
                if not commit or not commit.code:
                    raise _Damaged(f"{self._store.url_of(marker)} is damaged, or was cut short")
                self._fetch_all(commit.files, self._folder.root, commits.is_mirrored)
                self._fetch_code(commit.code)
                return marker, commit
            except _Damaged as damage:
                self._warn(f"{damage}, so its commit is passed over")
                shutil.rmtree(self._folder.root)
                self._folder.root.mkdir(mode=0o700)
        raise BadInput(self._url, "it has no intact commit", "Restore the objects from the store's backup.")

    def _fetch_code(self, blob: Blob) -> None:
        bundle = self._folder.root / "code.msgpack"
        self._fetch(blob, bundle)
        user_code = msgspec.msgpack.decode(bundle.read_bytes(), type=code.Code)
        code.unpack(user_code, Plan.read(self._folder.plan).recipe.model_dump(mode="json"), self._folder.code)
        bundle.unlink()

    def _fetch_checkpoints(self, commit: Commit) -> int:
        """Fetch each intact checkpoint, drop the others from the commit, and return the step to resume at."""
        stored = CheckpointFolder(self._folder.checkpoints)
        had_trained = max(commit.checkpoints, default=0) > 0
        for step, checkpoint in sorted(commit.checkpoints.items(), reverse=True):
            try:
                self._fetch_all(
                    checkpoint.files, stored.path(step), lambda name: is_inside(name) and "/" not in name
                )
            except _Damaged as damage:
                self._warn(f"{damage}, so the checkpoint of step {step} is left out")
                shutil.rmtree(stored.path(step))
                del commit.checkpoints[step]
                commit.finished &= step < max(commit.checkpoints, default=0)
        step = max((manifest.step for manifest in stored.manifests() if manifest.resumable), default=0)
        if had_trained and not step:
            fix = "If the run is still going, it may have rotated them out: try again."
            raise BadInput(self._url, "none of its checkpoints is intact", fix)
        return step

    def _relocate_plan(self, commit: Commit) -> None:
        """Point the plan at this machine's copy of each model, and at the place where the mirror is now."""
        plan = msgspec.json.decode(self._folder.plan.read_bytes())
        for name, original in commits.model_folders(plan).items():
            folder = str(self._find_model(name, commit.models.get(name, {}), original))
            if name == DRAFT_MODEL:
                plan["draft_model"] = folder
            else:
                (plan["model"] if name == "model" else plan["scorers"][name])["folder"] = folder
        plan["recipe"]["checkpoint"]["mirror"] = self._store.url
        write_atomically(self._folder.plan, msgspec.json.format(msgspec.json.encode(plan)))

    def _find_model(self, name: str, files: Files, original: Path) -> Path:
        """Return the model's folder if that is still the same, or else a download."""
        self._require_names(files, is_inside)
        if all(_holds(original / file, blob) for file, blob in files.items()):
            return original
        folder = downloads.cache_folder(msgspec.to_builtins(files))

        def fetch(file: str) -> None:
            with downloads.exclusively(folder / file) as partial:
                if not _holds(folder / file, files[file]):
                    self._fetch(files[file], partial, MODELS)
                    sync(partial)
                    partial.replace(folder / file)

        try:
            with ThreadPoolExecutor(TRANSFER_THREADS) as pool:
                list(pool.map(fetch, files))
        except _Damaged as damage:
            raise BadInput(self._url, f"{name}: {damage}", f"Put the model back in {original}.") from None
        return folder

    def _fetch_history(self, commit: Commit, step: int) -> None:
        """Join the segments into one journal, which ends at the checkpoint."""
        self._folder.attempt(1).mkdir(parents=True)
        joined = journal.Journal(self._folder.journal(1))
        with tempfile.TemporaryDirectory(dir=self._folder.root) as scratch:
            for blob in list(commit.history):
                try:
                    self._fetch(blob, Path(scratch, "0"))
                except _Damaged as damage:
                    self._warn(f"{damage}, so some metrics, samples and logs are lost")
                    commit.history.remove(blob)
                    continue
                for entry in journal.read(Path(scratch)):
                    if not isinstance(entry.event, history.LEFT_OUT):
                        joined.append(journal.encode(entry.event, entry.time))
        if not commit.finished:
            joined.write(events.Rewind(step + 1 if step else 0))
        joined.write(events.Checkpoints(sorted(commit.checkpoints)))
        joined.write(events.Mirrored(self._url, sorted(commit.checkpoints)))
        joined.close()


def _holds(path: Path, blob: Blob) -> bool:
    try:
        return path.is_file() and path.stat().st_size == blob.size and Blob.of(path) == blob
    except OSError:
        return False
