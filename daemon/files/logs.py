"""Sets up the daemon's log, which is rotated at a fixed size."""

import io
import logging
import os
from logging.handlers import RotatingFileHandler
from pathlib import Path

from rlctl.system.files import private_file

MAX_BYTES = 2**23
"""The size limit of `daemon.log`, and of the older `daemon.log.1`."""


class _RotatingOutput(RotatingFileHandler):
    """Also redirects stdout and stderr to each new file, since libraries and crashes print there."""

    def _open(self) -> io.TextIOWrapper:
        private_file(Path(self.baseFilename))
        stream = super()._open()
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)
        return stream


def start_logging(path: Path) -> None:
    """Log to standard error. If that is the file at `path`, as it is in the background, rotate the file."""
    handler: logging.Handler = logging.StreamHandler()
    if path.exists() and os.path.samestat(path.stat(), os.fstat(2)):
        handler = _RotatingOutput(path, maxBytes=MAX_BYTES, backupCount=1, errors="backslashreplace")
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler]
    )
