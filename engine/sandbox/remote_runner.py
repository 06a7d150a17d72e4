"""The program that runs Python tests on a server that has only `/run_code`. It needs Python 3.10.

As in the local sandbox, the solution and its tests are two processes. So a solution cannot pass by exiting
with status 0, by printing, or by returning an object that equals everything.
"""

import json
import os
import random
import socket
import sys
import types

READY = "rlctl: the test runner has started\n"
_PACKAGE = "rlctl.engine.sandbox"


def main(sources: dict[str, str], code: str) -> None:
    """Test `code`. `sources` are the sandbox's modules, in import order. The tests come on stdin."""
    sys.modules[_PACKAGE] = types.ModuleType(_PACKAGE)
    for name, source in sources.items():
        module = sys.modules[f"{_PACKAGE}.{name}"] = types.ModuleType(f"{_PACKAGE}.{name}")
        exec(source, vars(module))
    program = sys.modules[f"{_PACKAGE}.program"]
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # each thread takes address space
    tests_end, solution_end = socket.socketpair()
    child = os.fork()
    random.seed(0)
    if child == 0:
        tests_end.close()
        devnull = os.open(os.devnull, os.O_RDWR)
        os.dup2(devnull, 0)
        os.dup2(devnull, 1)
        program.serve_solution(solution_end, code)
        os._exit(0)
    solution_end.close()
    print(READY, end="", flush=True)
    program.run_tests(tests_end, **json.load(sys.stdin))  # read after the fork, so the solution lacks them
    tests_end.shutdown(socket.SHUT_RDWR)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(status if status >= 0 else 128 - status)
