"""The libraries that a fork server imports, and whether a child may still inherit them."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

# Ray is missing because it reads its variables at import, and each worker has other values.
# peft is missing because it imports any installed quantization library, and some of those open a GPU.
MODULES = (
    *("asyncio", "msgspec", "psutil"),
    *("pydantic.main", "pydantic.type_adapter", "pydantic.fields", "pydantic.types"),
    *("annotated_types", "msgpack", "yaml", "platformdirs", "requests"),
    *("numpy.random", "numpy.typing", "pyarrow", "pyarrow.ipc", "jinja2.sandbox", "safetensors.torch"),
    *("torch", "torch.distributed.fsdp", "torch.distributed.tensor", "torch.profiler"),
    "transformers.generation.utils",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)
_HARMLESS_DEVICES = ("/dev/null", "/dev/random", "/dev/urandom")
_INSTALLATIONS = (".dist-info", ".egg-info", ".egg-link", ".pth")


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """Import libraries without the garbage collector, and leave their objects out of later collections.

    The collector would take a quarter of the time, and would later copy these pages in every child.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings report every frozen object as a leak


def preload() -> None:
    with without_collector():
        for name in MODULES:
            importlib.import_module(name)
        if mappings := sys.modules.get("transformers.conversion_mapping"):
            mappings.get_checkpoint_conversion_mapping("llama")  # the first call builds them all, in 0.2 s


def obstacle() -> str:
    """Return why a child of this process would differ from a new process, or an empty string.

    A GPU driver that was initialized, as by `torch.cuda.is_available()`, keeps its device file open. No
    child could then make a CUDA context.
    """
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the listing's own descriptor
            target = str(descriptor.readlink())
            if target.startswith("/dev/") and target not in _HARMLESS_DEVICES:
                return f"importing the libraries opened {target}"
    if threading.active_count() > 1:
        return f"importing the libraries started the thread {threading.enumerate()[-1].name}"
    return ""


class Snapshot:
    """The packages that were installed before the imports began, and the files that were imported."""

    def __init__(self) -> None:
        self._folders = [Path(folder) for folder in sys.path]
        self._packages = self._list(lambda entry: entry.suffix in _INSTALLATIONS)

    def note_imports(self) -> None:
        """Record the imported files. A folder that a library added is skipped: it may be generated."""
        added = tuple(f"{folder}/" for folder in sys.path if Path(folder) not in self._folders)
        modules = list(sys.modules.values())
        files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        self._files = [file for file in files if isinstance(file, str) and not file.startswith(added)]
        self._names = {name.partition(".")[0] for name in sys.modules}
        self._state = self._read()

    def is_current(self) -> bool:
        packages = self._list(lambda entry: entry.suffix in _INSTALLATIONS)
        return packages == self._packages and self._read() == self._state

    def _list(self, is_wanted: Callable[[Path], bool]) -> list[Path]:
        entries: list[Path] = []
        for folder in self._folders:
            with contextlib.suppress(OSError):
                entries += sorted(filter(is_wanted, folder.iterdir()))
        return entries

    def _read(self) -> list[object]:
        state: list[object] = []
        for file in self._files:
            with contextlib.suppress(OSError):
                status = os.stat(file)  # noqa: PTH116 (pathlib triples the time for these thousands of files)
                state.append((file, status.st_mtime_ns, status.st_size))
        # A new file may hide a module that was imported.
        return [*state, *self._list(lambda entry: entry.name.partition(".")[0] in self._names)]


def reseed() -> None:
    """Seed the generators from the system, as in a new process. Python's `random` does so by itself."""
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    importlib.import_module("multiprocessing").current_process().authkey = os.urandom(32)
