"""Runs a job inside a confined process: a script, a solution that serves its tests, or the tests.

This file and those that it imports also run on sandbox servers (`remote_runner.py`), so they use only the
standard library of Python 3.10.
"""

import ast
import builtins
import contextlib
import json
import linecache
import os
import random
import socket
import sys
import tempfile
import traceback
import types
from collections.abc import Callable
from typing import Any

from rlctl.engine.sandbox import bridge
from rlctl.engine.sandbox.results import mask_addresses

JOB, BRIDGE, FILES = 3, 4, 5
"""The file descriptors of the job and of the socket between a solution and its tests, and their count."""
VARIABLES = {
    "PATH": "/usr/bin:/bin",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "PYTHONINTMAXSTRDIGITS": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "MALLOC_ARENA_MAX": "1",  # each would take 64 MiB of the address space
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_FILE = "program.py"
_MAX_FAILURE_LENGTH = 300
# The names that contest sites predefine for a `class Solution`.
_CONTEST = """
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from typing import *
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *

class ListNode:
    def __init__(self, val=0, next=None):
        self.val, self.next = val, next

class TreeNode:
    def __init__(self, val=0, left=None, right=None):
        self.val, self.left, self.right = val, left, right
"""


def run() -> None:
    os.environ.clear()
    os.environ.update(VARIABLES, HOME=(scratch := os.getcwd()), TMPDIR=scratch)  # noqa: PTH109
    sys.argv[:], tempfile.tempdir = [_FILE], scratch
    sys.path.insert(0, scratch)
    random.seed(0)
    with os.fdopen(JOB, "rb") as file:
        job = json.load(file)
    if job["kind"] == "script":
        sys.stdout.reconfigure(line_buffering=job["eager"])  # type: ignore[union-attr]
        _execute(job["code"], "__main__")
        return
    connection = socket.socket(fileno=BRIDGE)
    if job["kind"] == "solution":
        serve_solution(connection, job["code"])
    else:
        run_tests(connection, job["takes"], job["steps"])
    os._exit(0)


def serve_solution(connection: socket.socket, code: str) -> None:
    """Run the solution, and answer the tests' calls until they close the connection."""
    if "class Solution" in code:
        exec(_CONTEST, names := dict[str, Any]())
        vars(builtins).update(names | vars(builtins))
    bridge.Peer(connection, _execute(code, "solution")).serve()


def _execute(code: str, name: str) -> dict[str, Any]:
    """Run code as Python runs a file, with none of rlctl's frames in a traceback. Returns its globals."""
    sys.modules[name] = module = types.ModuleType(name)
    linecache.cache[_FILE] = (len(code), None, code.splitlines(keepends=True), _FILE)
    try:
        exec(compile(code, _FILE, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)
    return vars(module)


def run_tests(connection: socket.socket, takes: dict[str, str], steps: list[tuple[str, bool]]) -> None:
    """Print a JSON line for each test: null, or why it failed. A failed setup step prints a last line."""
    solution = bridge.Peer(connection, None)
    verdicts = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    seen, missed = list[object](), list[str]()

    def keep(value: object) -> object:
        seen.append(value)
        return value

    def lacking(name: str) -> Callable[..., None]:
        def call(*_: object, **__: object) -> None:
            missed.append(f"NameError: name {name!r} is not defined")
            raise NameError(name)

        return call

    namespace: dict[str, Any] = {"__name__": "tests", "_keep": keep}
    for alias, name in takes.items():
        namespace[alias] = next(iter(solution.find(name)), getattr(builtins, name, lacking(name)))
    for source, is_test in steps:
        failure, seen[:], missed[:] = None, [], []
        try:
            exec(compile(_recording_left_operand(source), "tests.py", "exec"), namespace)
        except BaseException as error:
            failure = _describe_failure(error, seen)
        if solution.gone:  # this and a missing name count even if a test caught the error
            return
        failure = missed[0] if missed else failure
        if is_test or failure:
            print(json.dumps(failure and mask_addresses(failure)[:_MAX_FAILURE_LENGTH]), file=verdicts)
        if failure and not is_test:
            return


def _describe_failure(error: BaseException, seen: list[object]) -> str:
    with contextlib.suppress(Exception, bridge.Gone):
        if isinstance(error, AssertionError) and seen:
            return f"got {seen[0]!r}"
    return f"{type(error).__name__}: {error}".rstrip(": ")


def _recording_left_operand(source: str) -> ast.Module:
    match module := ast.parse(source):
        case ast.Module([ast.Assert(ast.Compare() as comparison)]):
            comparison.left = ast.Call(ast.Name("_keep", ast.Load()), [comparison.left], [])
    return ast.fix_missing_locations(module)
