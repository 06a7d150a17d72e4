"""Parses a row's tests from the formats that data sets use. Nothing here runs the tests."""

import json
import textwrap
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlctl.engine.sandbox import statements
from rlctl.engine.sandbox.results import excerpt
from rlctl.engine.sandbox.statements import BadTests, Step
from rlctl.errors import describe

_PARSING = threading.Lock()  # in Python 3.11, `ast.parse` in two threads at once can raise SystemError
_PLAIN = """
from json import loads as _json
from math import isclose as _isclose

def _plain(value):
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if type(value).__name__ == "ndarray" and type(value).__module__ == "numpy":
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value

def _same(got, wanted):
    if isinstance(wanted, float) and isinstance(got, (int, float)):
        return _isclose(got, wanted, rel_tol=1e-6, abs_tol=1e-6)
    if isinstance(wanted, list) and isinstance(got, list):
        return len(got) == len(wanted) and all(map(_same, got, wanted))
    return got == wanted

class _OneOf(list):
    def __eq__(self, got):
        return any(_same(got, wanted) for wanted in self)
"""


@dataclass(frozen=True)
class Streams:
    """Tests on stdin and stdout: the program runs once for each input, and must print the output."""

    inputs: list[str]
    outputs: list[str]

    @property
    def names(self) -> list[str]:
        pairs = zip(self.inputs, self.outputs, strict=True)
        return [f"input {excerpt(stdin)!r}, expected {excerpt(stdout)!r}" for stdin, stdout in pairs]

    @property
    def cases(self) -> dict[str, Any]:
        return {"type": "stdin_stdout", "input": self.inputs, "output": self.outputs, "fn_name": None}


@dataclass(frozen=True)
class Statements:
    """Tests in Python, which use the program's functions and classes."""

    steps: list[Step]
    takes: dict[str, str]
    """Maps each name that the steps use to the program's name for it."""
    cases: dict[str, Any] | None = None
    """The same tests as verl's `test_cases`, if the row has them in that format."""

    @property
    def names(self) -> list[str]:
        return [excerpt(step.shown or step.source) for step in self.steps if step.is_test]


Suite = Streams | Statements


def read(truth: Any, extra_info: Any, code: str = "") -> Suite:
    """Parse the tests, or raise BadTests. If they name no entry point, it is taken from `code`."""
    try:
        with _PARSING:
            return _read(truth, extra_info, code)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise BadTests(f"cannot be read ({describe(error)[:100]})") from None


def _read(truth: Any, extra_info: Any, code: str) -> Suite:
    extra = extra_info if isinstance(extra_info, Mapping) else {}
    if isinstance(truth, str) and truth.lstrip()[:1] in ("{", "["):
        try:
            truth = json.loads(truth)
        except (ValueError, RecursionError):
            raise BadTests("is not valid JSON") from None
    if isinstance(truth, Mapping) and "test_cases" in truth:
        return _read(truth["test_cases"], extra, code)
    setup, entry = extra.get("test_setup_code") or "", extra.get("entry_point") or ""
    match truth:
        case str():
            return Statements(*statements.from_source(f"{setup}\n{truth}", str(entry), code))
        case [str(), *_] if all(isinstance(item, str) for item in truth):
            return _read("\n".join(textwrap.dedent(item) for item in truth), extra, code)
        case {"test": str(source)}:
            entry = truth.get("entry_point") or entry
            cases = {"type": "assert", "test": source, "entry_point": entry} if entry else None
            return Statements(*statements.from_source(source, str(entry), code), cases)
        case {"input": inputs, "output": outputs} | {"inputs": inputs, "outputs": outputs}:
            return _from_cases(truth, inputs, outputs, code)
    raise BadTests("is neither Python source, nor a list of asserts, nor test cases with inputs and outputs")


def _from_cases(cases: Mapping[str, Any], inputs: Any, outputs: Any, code: str) -> Suite:
    if not (isinstance(inputs, list) and isinstance(outputs, list) and 0 < len(inputs) == len(outputs)):
        raise BadTests("needs lists of inputs and outputs that are equally long, and not empty")
    if cases.get("special_judge_program"):
        raise BadTests("has a special judge, which rlctl does not run")
    name = cases.get("fn_name")
    kind = cases.get("type") or ("function_call" if name else "stdin_stdout")
    if kind == "stdin_stdout":
        return Streams([_stream(item) for item in inputs], [_stream(item) for item in outputs])
    if kind != "function_call" or not isinstance(name, str) or not name.isidentifier():
        raise BadTests('needs the type "stdin_stdout", or "function_call" and a fn_name')
    if as_text := all(isinstance(item, str) for item in (*inputs, *outputs)):  # one argument a line, in JSON
        try:
            inputs = [[json.loads(line) for line in item.strip().split("\n")] for item in inputs]
            outputs = [[json.loads(item)] for item in outputs]
        except (ValueError, RecursionError):
            raise BadTests("has arguments or results as text that is not JSON") from None
    if not all(isinstance(item, list) for item in inputs):
        raise BadTests("needs a list of arguments for each call")
    if wrapped := all(isinstance(item, list) and len(item) == 1 for item in outputs):
        outputs = [item[0] for item in outputs]
    is_ambiguous = wrapped and not as_text  # data sets put each result in a list of its own, or do not
    in_a_class = "class Solution" in code
    target = f"_target().{name}" if in_a_class else "_target"
    steps = [
        Step(
            f"assert _plain({target}(*_json({json.dumps(arguments)!r})))"
            f" == _OneOf(_json({json.dumps([wanted, [wanted]] if is_ambiguous else [wanted])!r}))",
            is_test=True,
            shown=f"{name}({repr(arguments)[1:-1]}) == {wanted!r}",
        )
        for arguments, wanted in zip(inputs, outputs, strict=True)
    ]
    return Statements(
        [Step(_PLAIN), *steps],
        {"_target": "Solution" if in_a_class else name},
        {"type": kind, "fn_name": name, "input": inputs, "output": [[item] for item in outputs]},
    )


def _stream(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)
