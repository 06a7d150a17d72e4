"""The options of `rlctl daemon start`, stored so that a daemon that starts on demand uses them too."""

from pathlib import Path

import msgspec

from rlctl.errors import too_new
from rlctl.system.files import write_atomically

FORMAT = 1
RAY_PORT, CLIENT_PORT = 6379, 7433
RAY_WORKER_PORTS = range(10002, 20000)  # Ray refuses these for its head


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    cpus: int | None = None
    gpus: list[str] | None = None
    """The chosen GPUs, or None if neither GPUs nor NPUs were chosen."""
    npus: list[str] = []
    head: str = ""
    """HOST:PORT at which other nodes join this daemon's own Ray."""
    ray: str = ""
    """HOST:PORT of a Ray that someone else runs."""
    token_file: str = ""
    """The file with that Ray's authentication token."""
    listen: str = ""
    """HOST:PORT for remote clients."""
    prometheus: str = ""
    """HOST:PORT at which the metrics are served."""
    runs: str = ""
    keep_days: float = 30.0
    keep_gib: float = 20.0

    @classmethod
    def read(cls, path: Path) -> "Settings":
        settings = msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()
        if settings.format != FORMAT:
            raise too_new(path)
        return settings

    def write(self, path: Path) -> None:
        write_atomically(path, msgspec.json.format(msgspec.json.encode(self)))


def split(address: str) -> tuple[str, int]:
    """Split HOST:PORT."""
    host, _, port = address.rpartition(":")
    return host, int(port)
