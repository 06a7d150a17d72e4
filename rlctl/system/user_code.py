"""What the processes that run the user's rewards, tools and plug-ins have in common."""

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
from rlctl.text.display import whole_words

if TYPE_CHECKING:
    import asyncio

_PR_SET_PDEATHSIG = 1
_OURS = str(Path(__file__).parents[1])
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
    """Run a file, which may import those beside it."""
    make_importable(path.parent)
    # Its own name where that is free, so that a file called math.py does not replace the library.
    module_name = path.stem if path.stem not in sys.modules else "rlctl_user_code"
    spec = importlib.util.spec_from_file_location(module_name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path.name} is not a Python file")
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def take(module: ModuleType, name: str, kind: str = "function") -> Any:
    """A function or a class of a file."""
    if not callable(found := getattr(module, name, None)):
        fits = inspect.isclass if kind == "class" else inspect.isfunction
        own = [key for key, value in vars(module).items() if fits(value)]
        file = Path(module.__file__ or "").name
        raise ImportError(f"{file} has no {kind} {name!r}; it has: {', '.join(own) or 'none'}")
    return found


def find(path: Path, name: str, kind: str = "function") -> Any:
    return take(load(path), name, kind)


class Awaiter:
    """Called with what the user's code returned, it awaits that if the code is async.

    One event loop serves all calls, so that the code can keep a client.
    """

    def __init__(self, functions: Iterable[object]) -> None:
        """An async function has asyncio imported at once, and not within a deadline or in each fork."""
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
    """Those that the function has parameters for."""
    parameters = inspect.signature(function).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


def blame(error: BaseException) -> str:
    """The exception, then the frames that are not rlctl's own."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_OURS, "<frozen"))
    ]
    return "\n".join(
        [whole_words(describe(error), 2000), "".join(traceback.format_list(frames[-6:]))]
    ).rstrip()


def finite(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def die_with_the_parent() -> None:
    """Code that hangs must not outlive the one who would kill it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
