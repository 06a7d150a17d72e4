"""Splits Python tests into test steps and setup steps, and finds the names that they take from a solution."""

import ast
import builtins
import re
import symtable
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeGuard

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Tests often use these without importing them. A solution does not get to say what they mean.
_IMPLICIT_IMPORTS = {
    **{
        name: f"from collections import {name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")
    },
    **{name: f"from math import {name}" for name in ("inf", "nan", "isclose")},
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    **{name: f"from typing import {name}" for name in ("List", "Dict", "Tuple", "Optional", "Any")},
}
_MODULES = {name: f"import {name}" for name in (*sys.stdlib_module_names, "numpy", "pytest")}
_MODULES["np"] = "import numpy as np"
_UNSUPPORTED = {"patch", "redirect_stdout", "redirect_stderr"}


class BadTests(Exception):
    """A row's tests cannot be used. The text continues a sentence that begins with their column's name."""


class Step(NamedTuple):
    source: str
    is_test: bool = False
    shown: str = ""
    """The text that feedback shows in place of the source."""


Parsed = tuple[list[Step], dict[str, str]]


def from_source(source: str, entry: str, code: str) -> Parsed:
    """Parse tests. `check` is given `entry`, or else the last function in `code`."""
    rewriter = _Rewriter()
    tree = rewriter.visit(_parse(source))
    body = list(_unguarded(tree.body))
    nodes = list(ast.walk(tree))
    if used := _UNSUPPORTED & {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}:
        raise BadTests(f"uses {min(used)}, which cannot reach into the program's sandbox")
    calls = Counter(getattr(node.func, "id", "") for node in nodes if isinstance(node, ast.Call))
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    if (check := functions.get("check")) and len(check.args.args) == 1 and calls["check"] <= 1:
        body = _with_check_inlined(body, check, calls["check"], entry, code, rewriter.takes)
    helpers: set[str] = set()
    for _ in functions:  # a helper may call another helper
        helpers |= {name for name, node in functions.items() if _can_fail(node.body, helpers)}
    named = [step for node in body for step in _named_tests(node, calls)]
    repeats = {step.source for step in named}
    steps = [Step(ast.unparse(node), _can_fail([node], helpers)) for node in body]
    steps = [step for step in steps if step.source not in repeats]
    return _with_names(steps + named, rewriter.takes)


def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError as error:
        raise BadTests(f"is not valid Python ({error})") from None


class _Rewriter(ast.NodeTransformer):
    """Removes `from solution import f`, `solution.f` and calls that start a test runner."""

    def __init__(self) -> None:
        self.takes: dict[str, str] = {}
        self._is_imported = False

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module != "solution":
            return ast.Pass() if node.module == "__future__" else node
        self.takes |= {alias.asname or alias.name: alias.name for alias in node.names if alias.name != "*"}
        return ast.Pass()

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if re.search(r"(unittest|pytest)\.main\(", ast.unparse(node)):
            return ast.Pass()
        return self.generic_visit(node)

    def visit_Import(self, node: ast.Import) -> ast.AST:
        if ast.unparse(node) != "import solution":
            return node
        self._is_imported = True
        return ast.Pass()

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if not self._is_imported or not isinstance(node.value, ast.Name) or node.value.id != "solution":
            return self.generic_visit(node)
        alias = f"solution_{node.attr}"
        self.takes[alias] = node.attr
        return ast.Name(alias, node.ctx)


def _unguarded(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield statements, also those under `if __name__ == "__main__"`. A bare comparison becomes an assert."""
    for node in body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            yield from _unguarded(node.body)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare):
            yield ast.Assert(node.value)
        else:
            yield node


def _with_check_inlined(
    body: list[ast.stmt], check: ast.FunctionDef, calls: int, entry: str, code: str, takes: dict[str, str]
) -> list[ast.stmt]:
    """Inline the body of `def check(candidate)`, so that each of its asserts is a test."""
    candidate = check.args.args[0].arg
    rest = []
    for node in body:
        match node:
            case ast.Expr(ast.Call(ast.Name("check"), [argument])):
                entry = ast.unparse(argument)
            case _:
                rest.append(node)
    if calls and len(rest) == len(body):  # another test calls it
        return body
    if entry and (not entry.isidentifier() or entry in _globals(ast.unparse(ast.Module(rest, [])))[1]):
        rest += _parse(f"{candidate} = {entry}").body
    else:
        takes[candidate] = takes.get(entry, entry) or ["", *re.findall(r"(?m)^def (\w+)", code)][-1]
    try:
        compile(ast.unparse(ast.Module(check.body, [])), "", "exec")
    except SyntaxError:  # it has a `return`, or a `nonlocal`
        return rest + _parse(f"check({candidate})").body
    return rest + check.body


def _can_fail(nodes: Sequence[ast.AST], helpers: set[str]) -> bool:
    """Whether running these statements checks anything."""
    for node in nodes:
        if isinstance(node, ast.Assert | ast.Raise):
            return True
        if isinstance(node, ast.Call):
            name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
            if name in helpers or name.startswith(("assert", "raises")):
                return True
        if not isinstance(node, _DEFINITIONS) and _can_fail([*ast.iter_child_nodes(node)], helpers):
            return True
    return False


def _is_test(node: ast.stmt, parameters: int, calls: Counter[str]) -> TypeGuard[ast.FunctionDef]:
    """Detect a test function. With extra parameters, it is a helper if it is called, or needs fixtures."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or not node.name.startswith("test"):
        return False
    if any(re.search(r"\.skip(\(|$)", ast.unparse(decorator)) for decorator in node.decorator_list):
        return False
    fits = len(node.args.args) - len(node.args.defaults) == parameters
    if isinstance(node, ast.AsyncFunctionDef) or not (fits or calls[node.name]):
        raise BadTests("has a test that is async or takes fixtures, which only a test runner could call")
    return fits


def _named_tests(node: ast.stmt, calls: Counter[str]) -> Iterator[Step]:
    """Yield a step for each function and method whose name begins with `test`."""
    if _is_test(node, 0, calls):
        yield Step(f"{node.name}()", True, ast.unparse(node))
    if not isinstance(node, ast.ClassDef):
        return
    is_unittest = any(ast.unparse(base).endswith("TestCase") for base in node.bases)
    if is_unittest:
        yield Step(f"{node.name}.setUpClass()")
    elif not node.name.startswith("Test"):
        return
    opening = f"_case = {node.name}()\n"
    for method in node.body:
        if isinstance(method, ast.FunctionDef) and method.name == "setup_method":
            opening += f"_case.setup_method({'None' if len(method.args.args) > 1 else ''})\n"
    for method in node.body:
        if _is_test(method, 1, calls):
            source = (
                f"{node.name}({method.name!r}).debug()" if is_unittest else f"{opening}_case.{method.name}()"
            )
            yield Step(source, True, ast.unparse(method))


def _globals(source: str) -> tuple[set[str], set[str]]:
    """Return the global names that the source reads, and the global names that it binds."""
    read, bound, scopes = set(), set(), [symtable.symtable(source, "tests.py", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
        for symbol in scope.get_symbols():
            if symbol.is_global() and symbol.is_referenced():
                read.add(symbol.get_name())
            if symbol.is_global() and (symbol.is_assigned() or symbol.is_imported()):
                bound.add(symbol.get_name())
    return read, bound


def _with_names(steps: list[Step], takes: dict[str, str]) -> Parsed:
    """Resolve the names that the tests use but do not define: import standard names, and take the rest from
    the solution. If all are standard, as in a task to write `sum`, the solution's definitions come first."""
    if not any(step.is_test for step in steps):
        raise BadTests("has no assert and no test function")
    source = "\n".join(step.source for step in steps)
    read, bound = _globals(source)
    free = read - bound - set(takes)
    nodes = list(ast.walk(_parse(source)))
    dotted = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    undotted = {node.id for node in nodes if isinstance(node, ast.Name) and node not in dotted}
    modules = free.intersection(_MODULES) - undotted
    taken = free - modules - set(_IMPLICIT_IMPORTS) - set(dir(builtins))
    if not taken and not takes:
        taken = free - modules
    imports = [
        (_MODULES if name in modules else _IMPLICIT_IMPORTS).get(name) for name in sorted(free - taken)
    ]
    return [Step(line) for line in imports if line] + steps, takes | {name: name for name in sorted(taken)}
