"""Where rlctl keeps things: the state folder, a run's folder, and how a file is replaced safely."""

import contextlib
import errno
import hashlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from rlctl.errors import BadInput, Unreachable
from rlctl.urls import require_local

SHIPPED = Path(__file__).parent / "recipes"
# A Unix socket's path holds 107 bytes, and Ray's are up to 69 longer than this folder's.
_LONGEST_SOCKET_FOLDER = 38
_STATE_FILES = ("rlctl.db*", "settings.json*", "server.key*", "daemon.log*", "daemon.lock", "census.log")


@dataclass(frozen=True)
class Home:
    """One daemon's state. Two homes share nothing."""

    root: Path

    @classmethod
    def current(cls) -> "Home":
        root = require_local("RLCTL_HOME", os.environ.get("RLCTL_HOME", ""))
        if not root:
            import platformdirs

            root = platformdirs.user_data_dir("rlctl")
        return cls(Path(root).expanduser().resolve())

    def create(self) -> None:
        """Make the folder, and make rlctl's files in it private.

        A folder that exists keeps its mode, since the user may have other things in it.
        """
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for pattern in _STATE_FILES:
                for path in self.root.glob(pattern):
                    _make_private(path)
        except OSError as error:
            raise Unreachable(
                str(self.root),
                f"cannot be created, or its files made private ({error.strerror})",
                "Set RLCTL_HOME to a writable folder of your own.",
            ) from None

    @property
    def database(self) -> Path:
        return self.root / "rlctl.db"

    @property
    def lock(self) -> Path:
        return self.root / "daemon.lock"

    @property
    def log(self) -> Path:
        return self.root / "daemon.log"

    @property
    def settings(self) -> Path:
        return self.root / "settings.json"

    @property
    def server_key(self) -> Path:
        return self.root / "server.key"

    @property
    def ray(self) -> Path:
        return self.root / "ray"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    def sockets(self) -> Path:
        """A folder with a short path that only this user can enter."""
        self.create()
        folder = self.root / "tmp"
        if len(os.fsencode(folder)) > _LONGEST_SOCKET_FOLDER:
            # Not $TMPDIR or $XDG_RUNTIME_DIR: they differ between shells, and the second goes at logout.
            folder = Path("/tmp") / f"rlctl-{hashlib.sha256(os.fsencode(self.root)).hexdigest()[:16]}"
        return private_folder(folder)

    def endpoint(self, name: str) -> str:
        return f"ipc://{self.sockets() / name}"


@dataclass(frozen=True)
class RunFolder:
    """Everything that a run needs and makes."""

    root: Path

    @property
    def plan(self) -> Path:
        return self.root / "plan.json"

    @property
    def environment(self) -> Path:
        return self.root / "environment.json"

    @property
    def tuning(self) -> Path:
        return self.root / "tuning.json"

    @property
    def tokenizer(self) -> Path:
        return self.root / "tokenizer"

    @property
    def code(self) -> Path:
        """The newest version of the user's code. Those that were mended stay beside it."""
        numbers = (int(path.name) for path in (self.root / "code").glob("*") if path.name.isdecimal())
        return self.root / "code" / str(max(numbers, default=1))

    @property
    def library(self) -> Path:
        """A copy of each version of rlctl that an attempt has run."""
        return self.root / "library"

    @property
    def start(self) -> Path:
        """The weights that it starts from, if they are another run's."""
        return self.root / "start"

    @property
    def orders(self) -> Path:
        return self.root / "orders.json"

    @property
    def ledger(self) -> Path:
        return self.root / "ledger.json"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def rounds(self) -> Path:
        """What each round of rejection sampling selected, and the cache of its samples."""
        return self.root / "rounds"

    @property
    def seed_tasks(self) -> Path:
        return self.root / "seed-tasks.json"

    @property
    def tasks(self) -> Path:
        """Self-play's buffers after the newest step, for readers. A checkpoint has its own copy."""
        return self.root / "tasks.json"

    @property
    def metric_names(self) -> Path:
        """The name of each metric that the run has recorded, with its first step."""
        return self.root / "metric-names.json"

    @property
    def traces(self) -> Path:
        return self.root / "traces"

    @property
    def lock(self) -> Path:
        """Held by the driver for as long as it lives, so that two attempts never overlap."""
        return self.root / "driver.lock"

    def prompts(self, split: str) -> Path:
        return self.root / f"{split}.arrow"

    def attempt(self, number: int) -> Path:
        return self.root / "attempts" / str(number)

    def journal(self, attempt: int) -> Path:
        return self.attempt(attempt) / "journal"

    def output(self, attempt: int, role: str) -> Path:
        """What a process prints."""
        return self.attempt(attempt) / f"{role}.out"

    def pause_request(self, attempt: int) -> Path:
        return self.attempt(attempt) / "pause"

    def placement(self, attempt: int) -> Path:
        """The nodes that the daemon chose."""
        return self.attempt(attempt) / "nodes.json"

    def rendezvous(self, attempt: int) -> Path:
        """The file through which the trainers' ranks find one another."""
        return self.attempt(attempt) / "ranks"

    def pulse(self, attempt: int) -> Path:
        """Changes whenever the attempt makes progress, and says what it is doing."""
        return self.attempt(attempt) / "pulse"


def _make_private(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # SQLite's WAL and rotated logs come and go
        mode = path.stat().st_mode
        if stat.S_ISREG(mode) and mode & 0o077:
            path.chmod(mode & 0o700)


def private_file(path: Path) -> Path:
    """Create an empty file that only this user can read, or make an existing file so.

    An existing file is not opened, since closing it would drop this process's SQLite locks on it.
    """
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
    _make_private(path)
    return path


def private_folder(folder: Path) -> Path:
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise Unreachable(
            str(folder), "is not a private folder of this user", "Remove it, or use another RLCTL_HOME."
        )
    return folder


def require_writable(key: str, folder: Path) -> None:
    """Of a folder that a recipe names, which need not exist yet."""
    nearest = next(one for one in (folder, *folder.parents) if os.path.lexists(one))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput(key, f"{nearest} is no folder that can be written", "Give another.")


def disk_use(folder: Path) -> int:
    """Bytes under a folder, in which files may come and go meanwhile."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_storage_lost(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE)


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Write a file so that it is either whole or as it was. By default, only this user can read it."""
    partial = path.with_name(path.name + ".partial")
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(data)
    sync(partial)
    partial.replace(path)
    sync(path.parent)
