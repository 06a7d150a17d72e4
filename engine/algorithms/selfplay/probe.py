"""The script that parses and runs what a model wrote in self-play. It is sent to the sandbox as text.

It reads the name of one of its functions and the arguments, and prints `[result, fault]`. Its rules keep
tasks deterministic. They are no defence: that is the sandbox's job.
"""

import ast
import json
import os
import sys
from typing import Any

MODULES = {
    *("array", "base64", "bisect", "cmath", "collections", "copy", "dataclasses", "decimal", "enum"),
    *("fractions", "functools", "heapq", "itertools", "json", "math", "operator", "re", "statistics"),
    *("string", "textwrap", "typing", "unicodedata"),
}
UNSTEADY = {"__import__", "eval", "exec", "hash", "id", "input", "open"}
LONGEST_OUTPUT = 2000
KEPT = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)


class Fault(Exception):
    pass


def tidied(program: str, helpers: list[str]) -> str:
    """Without comments and trial calls, which could give the answer away. `helpers` come first."""
    tree = ast.parse(program)
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    tree.body = [
        node
        for node in tree.body
        if isinstance(node, KEPT)
        and not (isinstance(node, ast.Assign | ast.AnnAssign) and "f" in called_in(node))
    ]
    nodes, names = list(ast.walk(tree)), {f"g_{index}" for index in range(len(helpers))}
    bound = {getattr(node, "name", None) or getattr(node, "arg", None) for node in nodes}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    modules = {one.name for node in nodes if isinstance(node, ast.Import) for one in node.names}
    modules |= {node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)}
    used = {node.id for node in nodes if isinstance(node, ast.Name)} - bound
    for cause, found in (
        ("it redefines", names & bound),
        ("it never calls", names - called_in(tree)),
        ("it may not import", {name for name in modules if name.partition(".")[0] not in MODULES}),
        ("it may not use", used & UNSTEADY),
    ):
        if found:
            raise Fault(f"{cause} {min(found)}")
    if functions != ["f"]:
        raise Fault("it must define one function, f")
    for node in nodes:
        for field in ("body", "orelse", "finalbody"):
            if isinstance(body := getattr(node, field, None), list) and body:
                setattr(node, field, [one for one in body if not is_remark(one)] or [ast.Pass()])
    return "\n\n".join([*helpers, ast.unparse(tree)])


def is_remark(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def called_in(tree: ast.AST) -> set[str]:
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {one.id for one in calls if isinstance(one, ast.Name)}


def as_helpers(programs: list[str]) -> list[str]:
    """With their functions renamed to g_0, g_1 and so on."""
    trees = [ast.parse(program) for program in programs]
    for index, tree in enumerate(trees):
        for node in ast.walk(tree):
            for field in ("id", "name", "arg"):
                if getattr(node, field, None) == "f":
                    setattr(node, field, f"g_{index}")
    return [ast.unparse(tree) for tree in trees]


def arguments(text: str) -> tuple[list[Any], dict[Any, Any], str]:
    """Literals only, so that an input cannot be an object that does as it is asked."""
    try:
        call = ast.parse(text if text.startswith("f(") else f"f({text}\n)", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError
        keywords = {one.arg: ast.literal_eval(one.value) for one in call.keywords}
        return [ast.literal_eval(one) for one in call.args], keywords, ast.unparse(call)[2:-1]
    except (SyntaxError, ValueError):
        raise Fault("an input is not a list of Python literals") from None


def outputs(program: str, inputs: list[str]) -> list[str]:
    """Each call has a fresh copy of the program."""
    found = []
    for text in inputs:
        positional, keywords, _ = arguments(text)
        exec(compile(program, "task.py", "exec"), space := dict[str, Any](__name__="task"))
        value = space["f"](*positional, **keywords)
        found.append(shown := repr(dict(value) if isinstance(value, dict) else value))
        if value is None or len(shown) > LONGEST_OUTPUT:
            raise Fault("f returns nothing" if value is None else "the output is too long")
        literal(shown)
    return found


def literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, ValueError):
        raise Fault("the output is no Python literal") from None


def propose(program: str, helpers: list[str] | None, inputs: list[str]) -> list[Any]:
    """With no list of helpers, the program has passed before."""
    program = program if helpers is None else tidied(program, helpers)
    return [program, [arguments(text)[2] for text in inputs], outputs(program, inputs)]


def equal(these: list[str], those: list[str]) -> bool:
    return [*map(literal, these)] == [*map(literal, those)]


def main() -> None:
    name, *given = json.load(sys.stdin)
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        outcome = [globals()[name](*given), None]
    except Fault as fault:
        outcome = [None, str(fault)]
    except BaseException as error:
        outcome = [None, f"{type(error).__name__}: {error}"[:LONGEST_OUTPUT]]
    with answer:
        json.dump(outcome, answer)


if __name__ == "__main__":
    main()
