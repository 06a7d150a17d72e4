"""The script that parses and runs what a model wrote in self-play. It is sent to the sandbox as text.

It reads the name of one of its functions and the arguments, and prints `[result, error]`. Its rules keep
tasks deterministic. They are not a security measure: that is the sandbox's job.
"""

import ast
import json
import os
import sys
from typing import Any

ALLOWED_MODULES = {
    *("array", "base64", "bisect", "cmath", "collections", "copy", "dataclasses", "decimal", "enum"),
    *("fractions", "functools", "heapq", "itertools", "json", "math", "operator", "re", "statistics"),
    *("string", "textwrap", "typing", "unicodedata"),
}
NONDETERMINISTIC = {"__import__", "eval", "exec", "hash", "id", "input", "open"}
MAX_OUTPUT_LENGTH = 2000
KEPT_STATEMENTS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)


class InvalidTask(Exception):
    pass


def cleaned(program: str, helpers: list[str]) -> str:
    """Strip comments and trial calls, which could give the answer away, and prepend the helpers."""
    tree = ast.parse(program)
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    tree.body = [
        node
        for node in tree.body
        if isinstance(node, KEPT_STATEMENTS)
        and not (isinstance(node, ast.Assign | ast.AnnAssign) and "f" in called_in(node))
    ]
    nodes = list(ast.walk(tree))
    helper_names = {f"g_{index}" for index in range(len(helpers))}
    bound = {getattr(node, "name", None) or getattr(node, "arg", None) for node in nodes}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)}
    used = {node.id for node in nodes if isinstance(node, ast.Name)} - bound
    for cause, culprits in (
        ("it redefines", helper_names & bound),
        ("it never calls", helper_names - called_in(tree)),
        ("it may not import", {name for name in modules if name.partition(".")[0] not in ALLOWED_MODULES}),
        ("it may not use", used & NONDETERMINISTIC),
    ):
        if culprits:
            raise InvalidTask(f"{cause} {min(culprits)}")
    if functions != ["f"]:
        raise InvalidTask("it must define one function, f")
    for node in nodes:
        for field in ("body", "orelse", "finalbody"):
            body = getattr(node, field, None)
            if isinstance(body, list) and body:
                setattr(node, field, [child for child in body if not is_docstring(child)] or [ast.Pass()])
    return "\n\n".join([*helpers, ast.unparse(tree)])


def is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def called_in(tree: ast.AST) -> set[str]:
    callees = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {callee.id for callee in callees if isinstance(callee, ast.Name)}


def as_helpers(programs: list[str]) -> list[str]:
    """Rename the programs' functions to g_0, g_1 and so on."""
    trees = [ast.parse(program) for program in programs]
    for index, tree in enumerate(trees):
        for node in ast.walk(tree):
            for field in ("id", "name", "arg"):
                if getattr(node, field, None) == "f":
                    setattr(node, field, f"g_{index}")
    return [ast.unparse(tree) for tree in trees]


def arguments(text: str) -> tuple[list[Any], dict[Any, Any], str]:
    """Parse an input. Only literals are allowed, so that it cannot be an object that equals anything."""
    try:
        call = ast.parse(text if text.startswith("f(") else f"f({text}\n)", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        return [ast.literal_eval(node) for node in call.args], keywords, ast.unparse(call)[2:-1]
    except (SyntaxError, ValueError):
        raise InvalidTask("an input is not a list of Python literals") from None


def outputs(program: str, inputs: list[str]) -> list[str]:
    """Return the repr of f's result for each input. Each call gets a fresh copy of the program."""
    results = []
    for text in inputs:
        positional, keywords, _ = arguments(text)
        namespace: dict[str, Any] = {"__name__": "task"}
        exec(compile(program, "task.py", "exec"), namespace)
        value = namespace["f"](*positional, **keywords)
        shown = repr(dict(value) if isinstance(value, dict) else value)
        if value is None or len(shown) > MAX_OUTPUT_LENGTH:
            raise InvalidTask("f returns nothing" if value is None else "the output is too long")
        literal(shown)
        results.append(shown)
    return results


def literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, ValueError):
        raise InvalidTask("the output is no Python literal") from None


def propose(program: str, helpers: list[str] | None, inputs: list[str]) -> list[Any]:
    """Validate a task. With `helpers=None`, the program has been validated before."""
    program = program if helpers is None else cleaned(program, helpers)
    return [program, [arguments(text)[2] for text in inputs], outputs(program, inputs)]


def equal(first: list[str], second: list[str]) -> bool:
    return [literal(text) for text in first] == [literal(text) for text in second]


def main() -> None:
    name, *given = json.load(sys.stdin)
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        outcome = [globals()[name](*given), None]
    except InvalidTask as error:
        outcome = [None, str(error)]
    except BaseException as error:
        outcome = [None, f"{type(error).__name__}: {error}"[:MAX_OUTPUT_LENGTH]]
    with answer:
        json.dump(outcome, answer)


if __name__ == "__main__":
    main()
