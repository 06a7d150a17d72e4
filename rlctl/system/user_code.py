"""Helpers for importing and calling the user's rewards, tools and plug-ins."""

import ctypes
import importlib.util
import inspect
import math
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rlctl.errors import describe
from rlctl.text.display import truncate_at_word

if TYPE_CHECKING:
    import asyncio

_PR_SET_PDEATHSIG = 1
_PACKAGE_FOLDER = str(Path(__file__).parents[1])
_COMMON_MODULES = ("asyncio", "fractions", "glob", "importlib.metadata", "secrets", "uuid", "zoneinfo")
"""With what they import, these are the standard modules that most libraries need."""


def make_importable(folder: Path) -> None:
    """Put a folder first on the path. A random.py in the folder does not replace the standard module."""
    names = {path.stem for path in folder.glob("*")}
    if (names & sys.stdlib_module_names) - sys.modules.keys():
        for name in _COMMON_MODULES:
            importlib.import_module(name)
    sys.path.insert(0, str(folder))


def load(path: Path) -> ModuleType:
    """Import a file by its path. The file may import the modules beside it."""
    make_importable(path.parent)
    # The file keeps its name only if that is free, so that a math.py does not replace the library.
    module_name = path.stem if path.stem not in sys.modules else "rlctl_user_code"
    return _execute(path, module_name)


def _execute(path: Path, module_name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(module_name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path.name} is not a Python file")
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def get_callable(module: ModuleType, name: str, kind: str = "function") -> Any:
    """Return a module's function or class. If it is missing, the error lists the ones that exist."""
    member = getattr(module, name, None)
    if not callable(member):
        is_kind = inspect.isclass if kind == "class" else inspect.isfunction
        available = [key for key, value in vars(module).items() if is_kind(value)]
        file = Path(module.__file__ or "").name
        raise ImportError(f"{file} has no {kind} {name!r}; it has: {', '.join(available) or 'none'}")
    return member


def load_callable(path: Path, name: str, kind: str = "function") -> Any:
    """Import a file, and return its function or class of this name.

    If the file is a package's `__init__.py`, the name may be a dotted path that starts with the package.
    """
    module_name, _, member = name.rpartition(".")
    if module_name and path.name == "__init__.py":
        _execute(path, module_name.partition(".")[0])
        return get_callable(importlib.import_module(module_name), member, kind)
    return get_callable(load(path), name, kind)


class Awaiter:
    """Takes what the user's code returned, and awaits it if the code is async.

    One event loop serves all calls, so that the code can keep a client.
    """

    def __init__(self, functions: Iterable[object]) -> None:
        """Import asyncio now if a function is async, and not within a deadline or in each fork."""
        self._loop: asyncio.AbstractEventLoop | None = None
        if any(map(inspect.iscoroutinefunction, functions)):
            importlib.import_module("asyncio")

    def __call__(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(result)


def accepted(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments that the function has parameters for."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


def format_user_error(error: BaseException) -> str:
    """Format an exception, followed by the last frames of its traceback that are outside rlctl."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE_FOLDER, "<frozen"))
    ]
    trace = "".join(traceback.format_list(frames[-6:]))
    return f"{truncate_at_word(describe(error), 2000)}\n{trace}".rstrip()


def finite(value: Any) -> float | None:
    """Return the value as a finite float, or None if it is not one. Text is never converted."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def die_with_the_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """Have the kernel kill this process when its parent dies, so that code that hangs is never orphaned."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by)
