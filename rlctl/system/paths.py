"""The locations of rlctl's package, its home folder and its sockets."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from rlctl.errors import Unreachable
from rlctl.system.files import make_private, private_folder
from rlctl.text.urls import require_local

PACKAGE = Path(__file__).parents[1]
SHIPPED = PACKAGE / "recipes"
_ENGINE_PACKAGES = ("config", "engine", "rewards", "run", "system", "text")
# A Unix socket's path holds 107 bytes, and Ray's are up to 69 longer than this folder's.
_LONGEST_SOCKET_FOLDER = 38
_STATE_FILES = (
    *("rlctl.db*", "settings.json*", "server.key*", "daemon.log*", "daemon.lock", "census.log"),
    "ray/token",
)


@dataclass(frozen=True)
class Home:
    """The folder with one daemon's state. Two homes share nothing."""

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
                    make_private(path)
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
        """Return the folder for sockets, which has a short path and which only this user can enter."""
        self.create()
        folder = self.root / "tmp"
        if len(os.fsencode(folder)) > _LONGEST_SOCKET_FOLDER:
            # Not $TMPDIR or $XDG_RUNTIME_DIR: they differ between shells, and the second goes at logout.
            folder = Path("/tmp") / f"rlctl-{hashlib.sha256(os.fsencode(self.root)).hexdigest()[:16]}"
        return private_folder(folder)

    def endpoint(self, name: str) -> str:
        return f"ipc://{self.sockets() / name}"


def engine_sources(package: Path) -> list[Path]:
    """The source files that a run's processes can import, relative to the folder of the package."""
    sources = list(package.glob("*.py"))
    for name in _ENGINE_PACKAGES:
        sources += (package / name).rglob("*.py")
    return sorted(path.relative_to(package) for path in sources)
