"""The two kinds of agent, a command and a Python function, as an episode's process runs them."""

import contextlib
import inspect
import json
import os
import random
import re
import signal
import socket
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rlctl.engine.rollout.agents.warmup import prepare_tls_contexts, warm_up_openai
from rlctl.system.user_code import Awaiter, accepted, finite, format_user_error, load_callable

ARGUMENTS = ("row", "base_url", "api_key", "model", "seed")


class Outcome(NamedTuple):
    """What an episode's process says about itself, besides its output and its exit status."""

    reward: float | None = None
    returned: str = ""
    """The function's result, as text."""
    error: str = ""


class Program(Protocol):
    def run(self, row: dict[str, Any], seed: int) -> Outcome:
        """Play an episode in this process, which has the episode's folder, variables and streams."""


class Command:
    def __init__(self, arguments: list[str]) -> None:
        self._arguments = arguments

    def run(self, row: dict[str, Any], seed: int) -> Outcome:
        # A pipe would fill up if the agent never read it.
        with tempfile.TemporaryFile() as stdin:
            stdin.write(json.dumps(row).encode() + b"\n")
            stdin.seek(0)
            os.dup2(stdin.fileno(), 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program inherits that
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execv(self._arguments[0], self._arguments)
        except OSError as error:
            return Outcome(error=f"could not be started: {self._arguments[0]}: {error.strerror}")


class Function:
    """Each episode imports the agent's own modules anew, so a client made at import has the episode's key."""

    def __init__(self, file: str, name: str) -> None:
        self._file = file
        self._name = name

    def preload(self, folder: Path) -> None:
        """Import the agent in the host, check its function, and keep only the libraries that it imported."""
        os.chdir(folder)
        search_path = list(sys.path)
        function = self._load()
        _check_parameters(function, self._name)
        Awaiter([function])
        imports_openai = re.search(rb"(import|from) openai\b", (folder / self._file).read_bytes())
        prefix = f"{Path.cwd()}/"
        for name in [name for name, module in list(sys.modules.items()) if _is_under(module, prefix)]:
            del sys.modules[name]
        sys.path[:] = search_path
        if imports_openai or sys.modules.keys() & {"openai", "smolagents"}:  # smolagents imports it lazily
            warm_up_openai()
        prepare_tls_contexts()
        _shut_down_connections()
        if "numpy" in sys.modules:
            import numpy.random  # noqa: F401 (NumPy imports it lazily, which would be too late to seed it)

    def _load(self) -> Callable[..., Any]:
        sys.argv = [self._file]
        function: Callable[..., Any] = load_callable(Path.cwd() / self._file, self._name)
        return function

    def run(self, row: dict[str, Any], seed: int) -> Outcome:
        random.seed(seed)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed(seed % 2**32)
        variables = (os.environ[f"OPENAI_{name}"] for name in ("BASE_URL", "API_KEY", "MODEL"))
        arguments = dict(zip(ARGUMENTS, (row, *variables, seed), strict=True))
        try:
            function = self._load()
            result = Awaiter([function])(function(**accepted(function, arguments)))
            return Outcome(finite(result), f"{result!r:.200}")
        except BaseException as error:
            return Outcome(error=f"raised {format_user_error(error)}")


def _check_parameters(function: Callable[..., Any], name: str) -> None:
    try:
        inspect.signature(function).bind(**accepted(function, dict.fromkeys(ARGUMENTS)))
    except TypeError as error:
        raise TypeError(f"{name} can be given only {', '.join(ARGUMENTS)}, by keyword: {error}") from None


def _shut_down_connections() -> None:
    """End the TCP connections that a library's pool has kept, or all forks would send on the same ones."""
    for descriptor in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        with contextlib.suppress(OSError):
            if descriptor > 2 and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as kept:
                    if kept.family != socket.AF_UNIX and kept.getpeername():
                        kept.shutdown(socket.SHUT_RDWR)


def _is_under(module: object, prefix: str) -> bool:
    spec = inspect.getattr_static(module, "__spec__", None)  # a lazy module would load on `getattr`
    places = [getattr(spec, "origin", None), *(getattr(spec, "submodule_search_locations", None) or ())]
    return any(str(place).startswith(prefix) for place in places)
