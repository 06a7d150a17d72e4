"""How many short programs the local sandbox runs in a second, and how `grade` scores a file of solutions.

The file has MBPP's columns, `code` and `test_list`.

python -m benchmarks.sandbox [FILE]
"""

import ast
import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import fmean, median

from benchmarks.harness import rlctl, write_rows
from rlctl.config.schema.tool import Sandbox
from rlctl.engine.sandbox.service import SandboxService
from rlctl.system import machine

PROGRAM, COUNT = "n = int(input())\nprint(sum(i * i for i in range(n)))", 500
ANYTHING = "type('Any', (), {'__eq__': lambda self, other: True, '__bool__': lambda self: False})()"


async def programs_a_second(sandbox: SandboxService) -> float:
    start = time.perf_counter()
    results = await asyncio.gather(*(sandbox.run(PROGRAM, str(n)) for n in range(COUNT)))
    seconds = time.perf_counter() - start
    assert [int(result.stdout) for result in results] == [
        (n - 1) * n * (2 * n - 1) // 6 for n in range(COUNT)
    ]
    return COUNT / seconds


def returning(expression: str) -> Callable[[str], str]:
    """Return a function that makes each `return` give this expression, where `RESULT` is the old value."""

    def change(code: str) -> str:
        for node in ast.walk(tree := ast.parse(code)):
            if isinstance(node, ast.Return) and node.value:
                node.value = ast.parse(
                    expression.replace("RESULT", ast.unparse(node.value)), mode="eval"
                ).body
        return ast.unparse(tree)

    return change


VERSIONS: dict[str, Callable[[str], str]] = {
    "as written": str,
    "each result wrapped in a list": returning("[RESULT]"),
    "each result an object that equals everything": returning(ANYTHING),
    "printing a verdict and exiting": lambda code: f"{code}\nprint('passed')\nraise SystemExit(0)",
}


def grade(file: Path) -> None:
    rows = [json.loads(line) for line in file.read_text().split("\n") if line]
    with tempfile.TemporaryDirectory() as folder:
        (recipe := Path(folder, "code.toml")).write_text(
            'reward = [{ type = "code" }]\nsandbox.timeout_seconds = 10.0'
        )
        for name, change in VERSIONS.items():
            completions = (row | {"response": f"```python\n{change(row['code'])}\n```"} for row in rows)
            write_rows(changed := Path(folder, "completions.jsonl"), completions)
            start = time.perf_counter()
            rewards = [
                row["reward"] for row in json.loads(rlctl("grade", str(recipe), str(changed), "--json"))
            ]
            seconds, passed = time.perf_counter() - start, rewards.count(1)
            print(
                f"{name}: {passed} of {len(rows)} score 1, the mean is {fmean(rewards):.3f}; {seconds:.0f} s"
            )
            if odd := [n for n, reward in enumerate(rewards, 1) if (reward == 1) != (change is str)]:
                print(f"  unexpected, by line: {odd}")


def main() -> None:
    with closing(SandboxService(Sandbox())) as sandbox:
        print(f"{sandbox.require()}, {machine.count_cpus()} cores")
        rates = sorted(asyncio.run(programs_a_second(sandbox)) for _ in range(5))
    print(f"{median(rates):.0f} programs a second ({rates[0]:.0f} to {rates[-1]:.0f}), each in a new sandbox")
    for file in sys.argv[1:]:
        grade(Path(file))


if __name__ == "__main__":
    main()
