"""Where Triton keeps its compiled kernels from one run to the next.

Triton names a kernel by its source text, its constants, the GPU and Triton's own build, and not by the path
of its file. So runs share kernels, although each imports them from its own copy of rlctl.
"""

import contextlib
import os
import tempfile
from pathlib import Path


def choose_triton_cache() -> None:
    """Use the run's own $HOME, or a temporary folder if the cache there cannot be written.

    Triton reads $HOME when it is imported, which may be before the process has the run's variables.
    """
    home = os.environ.setdefault("TRITON_HOME", os.path.expanduser("~"))  # noqa: PTH111 (Path.home can raise)
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="rlctl-triton-")
