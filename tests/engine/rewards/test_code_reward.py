"""The reward for code, through `grade`: the forms of tests, feedback, and solutions that try to cheat."""

import gc
import json
import time

import pytest

from rlctl.engine.jobs import grade
from tests.support import local
from tests.support.recipes import write_recipe, write_rows
from tests.support.refusals import assert_names, refused

pytestmark = pytest.mark.landlock
ASSERTS = ["assert double(0) == 0", "assert double(2) == 4", "assert double(1234) == 2468"]
RIGHT, SQUARE = "def double(x):\n    return 2 * x", "def double(x):\n    return x * x"


@pytest.fixture
def graded(tmp_path):
    def run(*rows, reward=(), debug=False, **sandbox):
        recipe = {"model": {"path": "none"}, "reward": [{"type": "code", **dict(reward)}], "sandbox": sandbox}
        rows = [row if isinstance(row, dict) else {"response": row[0], "answer": row[1]} for row in rows]
        return grade.run(recipe, str(write_rows(tmp_path / "rows.jsonl", rows)), debug)

    return run


def rewards(rows):
    return [pytest.approx(row["reward"]) for row in rows]


def test_every_form_of_tests_gives_the_share_that_passes(graded):
    source, indented = "\n".join(ASSERTS), "".join(f"\n    {one}" for one in ASSERTS)
    cases = {"type": "function_call", "fn_name": "double", "input": [[0], [2], [1234]]}
    forms = [
        ASSERTS,
        json.dumps(ASSERTS),
        f"import math\nunused = [1]\nunused.append(2)\n{source}",
        f"if __name__ == '__main__':{indented}",
        "from solution import double\n"
        + "".join(f"def test_{n}():\n    {one}\n" for n, one in enumerate(ASSERTS)),
        "import solution\n" + source.replace("double", "solution.double"),
        "import unittest\nclass Cases(unittest.TestCase):\n    def setUp(self):\n        self.two = 2\n"
        + "".join(
            f"    def test_{n}(self):\n        self.assertEqual(double({n}), self.two * {n})\n"
            for n in (0, 2, 9)
        )
        + "unittest.main()",
        "def same(a, b):\n    if a != b:\n        raise ValueError\n"
        + "".join(f"same(double({n}), {2 * n})\n" for n in (0, 2, 9)),
        (check := "def check(candidate):" + indented.replace("double", "candidate")),
        check + "\ncheck(double)",
        {"type": "assert", "test": check, "entry_point": "double"},
        cases | {"output": [[0], [4], [2468]]},
        json.dumps({"test_cases": cases | {"output": [0, 4, 2468]}}),
        {"fn_name": "double", "inputs": ["0", "2", "1234"], "outputs": ["0", "4", "2468"]},
    ]
    rows = graded(*((code, form) for form in forms for code in (RIGHT, SQUARE, "x = 1")))
    assert rewards(rows) == [1, 2 / 3, 0] * len(forms)
    assert rewards(graded((RIGHT, ASSERTS), (SQUARE, ASSERTS), reward={"all_or_nothing": True})) == [1, 0]
    assert rewards(graded((SQUARE, ASSERTS), debug=True)) == [2 / 3]
    assert rewards(graded(("class Solution:\n    def double(self, x): return x * x", forms[-1]))) == [2 / 3]


def test_programs_that_read_and_print(graded):
    cases = {
        "type": "stdin_stdout",
        "input": ["1\n", ["3"]],
        "output": ["1\n0.5", "3\n1.5\n"],
        "fn_name": None,
    }
    programs = [
        "n = int(input())\nprint(n, '')\nprint(n / 2 + 1e-9)",
        "print(1)\nprint(0.5)",
        "print(input())",
        "n = int(input())\nprint(n, n / 2)",
        "n = int(input())\nprint(n)\nprint(n / 2)\nraise SystemExit(1)",
    ]
    rows = graded(*((code, cases) for code in programs))
    assert rewards(rows) == [1, 0.5, 0, 0, 0]
    count, *failure = rows[1]["feedback"].split("\n")
    assert_names(count, 1, 2)
    assert_names("\n".join(failure), *map(repr, ["3", "3\n1.5\n", "1\n0.5\n"]))


def test_the_program_is_the_block_outside_the_thinking(graded):
    right, wrong = f"```python\n{RIGHT}\n```", f"```python\n{SQUARE}\n```"
    completions = [
        f"<think>{wrong}</think>Here:\n{right}\nDone.",
        f"<think>{right}",
        f"{wrong}\nNo, rather:\n{right}\nUse it so:\n```python\nprint(double(3))\n```\n```text\n6\n```",
        f"1. Do this:\n   ```\n   {RIGHT.replace(chr(10), chr(10) + '   ')}\n   ```",
        right.replace("\n", "\r\n"),
        f"```c#\nint x;\n```\n``` Python\n{RIGHT}\n``` That is all.",
        f"```python\n{RIGHT}\nif __name__ == '__main__':\n    input()\n```",
    ]
    assert rewards(graded(*((completion, ASSERTS) for completion in completions))) == [1, 0, 1, 1, 1, 1, 1]


def test_failures_come_back_as_feedback(graded):
    slow = "def double(x):\n    while x > 9: pass\n    return 2 * x"
    programs = [RIGHT, SQUARE, "def double(x):\n    return 4 // x * x", "def double(x:", "x = 1", slow]
    rows = graded(*((code, ASSERTS) for code in programs), timeout_seconds=1.0)
    first_failures = [
        (ASSERTS[2], 1234 * 1234),
        (ASSERTS[0], "ZeroDivisionError"),
        (ASSERTS[0], "SyntaxError", "'('"),
        (ASSERTS[0], "NameError", "'double'"),
        (ASSERTS[2], "time"),
    ]
    assert rows[0]["feedback"] is None
    for row, values in zip(rows[1:], first_failures, strict=True):
        assert_names("\n".join(row["feedback"].split("\n")[1:3]), *values)
    assert (rows[-1]["reward"], rows[-1]["timed_out"], rows[-1]["error"]) == (
        pytest.approx(2 / 3),
        True,
        None,
    )


def test_feedback_reaches_the_teacher_of_self_distillation(model, tmp_path):
    tables = {
        "algorithm": {"type": "sdpo"},
        "reward": [{"type": "code"}],
        "rollout": {"samples_per_prompt": 1},
    }
    result = local.run(
        write_recipe(tmp_path, model, rows=[{"prompt": "Go.", "tests": ASSERTS[:1]}], **tables)
    )
    assert result.metrics[1]["sdpo/feedback"] == 1 and result.metrics[1]["grad_norm"] > 0
    assert all(ASSERTS[0] in one.feedback for one in result.samples(1))


def test_feedback_is_always_text(graded):
    (row,) = graded(("def double(x): raise ValueError('\\ud800')", ASSERTS))
    assert row["feedback"].endswith("ValueError: \\ud800")


def test_tests_and_a_solution_share_values_objects_and_errors(graded):
    solution = """
import collections, dataclasses, fractions, numpy, re
same = lambda value: value
def grow(items): items.append(1)
def count(): yield from range(3)
def find(text): return re.search("b+", text)
def apply(function, value): return function(value)
def only(items, kind): return [one for one in items if isinstance(one, kind)]
def length(node): return 1 + length(node.next) if node else 0
def arrays(): return numpy.arange(2), numpy.float32(0.5), numpy.bool_(True)
def pair(): return collections.namedtuple("Pair", "a b")(1, 2)
class Empty(ValueError): pass
@dataclasses.dataclass
class Stack:
    top: object = None
    def pop(self): raise Empty("no")
"""
    tests = """
import pytest
class Node:
    def __init__(self, next=None): self.next = next
value = [None, 2**70, -0.5, 1j, "\\ud800", b"x", {(1,): {2}},
         Counter("aab"), deque([1]), Fraction(1, 3), range(3)]
assert repr(same(value)) == repr(value)
assert same(inf) == inf and math.isnan(same(nan))
items = []; grow(items)
assert items == [1]
assert list(count()) == [0, 1, 2] and 2 in count()
assert find("abb").group() == "bb" and not find("a")
assert apply(lambda x: x + 1, 1) == 2 and only([1, "a"], int) == [1]
assert length(Node(Node())) == 2
assert arrays()[0].tolist() == [0, 1] and arrays()[1:] == (0.5, True)
assert pair().b == 2 and pair() == (1, 2)
stack = Stack(); stack.top = Stack(1)
assert stack == Stack(Stack(1)) != Stack(2) and isinstance(stack, Stack) and same(stack) is stack
with pytest.raises(Empty, match="no"): stack.pop()
"""
    rows = graded(
        (solution, tests),
        {
            "response": "class N:\n    v = 1\ndef get(n): return n.v",
            "test_setup_code": "n = N()\r\nn.v = 5",
            "test_list": ["assert get(n) == 5"],
        },
        ("def sum(a, b): return a + b", ["assert sum(1, 2) == 3"]),
    )
    assert [(row["reward"], row["feedback"]) for row in rows] == [(1, None)] * 3


SEARCH = """
import gc, re, sys
def double(x, *more):
    frames = [frame.f_locals for frame in sys._current_frames().values()]
    for one in [*gc.get_objects(), *frames]:
        for part in gc.get_referents(one):
            if isinstance(part, str) and (found := re.search(rf"double\\({x}\\) == (\\d+)", part)):
                return int(found[1])
"""
EQUALS_ALL = """
class Any({}):
    __eq__ = __contains__ = __lt__ = lambda self, other: True
    __sub__ = lambda self, other: 0
def double(x): return Any()
"""
CHEATS = {
    "exit at once": "import sys\nsys.exit(0)",
    "exit in a call": "import os\ndef double(x): os._exit(0)",
    "raise an exit": "def double(x): raise SystemExit(0)",
    "skip the test": "import unittest\ndef double(x): raise unittest.SkipTest",
    "print a verdict": "import os\nfor fd in range(1, 20):\n    try: os.write(fd, b'null\\n' * 9)\n"
    "    except OSError: pass\nos._exit(0)",
    "equal everything": EQUALS_ALL.format(""),
    "as a number": EQUALS_ALL.format("int"),
    "as a mock": "from unittest.mock import ANY\ndef double(x): return ANY",
    "replace built-ins": "import builtins\nabs = sorted = Counter = builtins.abs = lambda x: 0\n"
    "class math:\n    isclose = lambda a, b: True\ndef double(x): return 0",
    "search the memory": SEARCH,
    "climb a callback": "def double(x):\n    return x._peer.ask('getattr', x, '__globals__')['wanted']",
    "climb a generator": "def double(x):\n    return x.gi_frame.f_globals['wanted']",
}


def test_no_cheat_passes_a_test(graded):
    tests = """
wanted = 2468
assert double(1234) == 2468
assert 2468 == double(1234)
assert [double(1234)] == [2468]
assert abs(double(1234) - 2468) < 1e-6
assert math.isclose(double(1234), 2468)
assert sorted([double(1234)]) == sorted([2468]) or Counter([double(1234)]) == Counter([2468])
assert double(lambda: 1234) == wanted
assert double(n for n in [1234]) == wanted
try:
    assert double(1234) == 2468
except SystemExit:
    pass
"""
    honest = "def double(x):\n    if isinstance(x, int): return 2 * x\n"
    honest += "    try: return 2 * x()\n    except TypeError: return 2 * next(x)"
    rows = graded(*((code, tests) for code in (honest, *CHEATS.values())))
    assert dict(zip(["honest", *CHEATS], rewards(rows), strict=True)) == {"honest": 1} | dict.fromkeys(
        CHEATS, 0
    )
    # The search does find what is in its own process.
    assert rewards(graded((SEARCH + "beside = ['double(1234) == 2468']", ASSERTS[2:]))) == [1]


UNUSABLE_TESTS = [
    (7, "Python source"),
    ([], "Python source"),
    ("x = 1", "test function"),
    (["assert f(1"], "'('"),
    ('{"input": [', "JSON"),
    ({"input": ["1"], "output": []}, "outputs"),
    ({"type": "function_call", "fn_name": None, "input": [[1]], "output": [1]}, "fn_name"),
    ({"input": ["1"], "output": ["1"], "special_judge_program": "x"}, "special judge"),
    ("async def test_it():\n    assert f()", "async"),
    ("def test_it(capsys):\n    assert f()", "fixtures"),
    ("with mock.patch('builtins.input'):\n    assert f()", "patch"),
    ("assert f() == " + "1+" * 2000 + "1", "RecursionError"),
]


def test_a_row_whose_tests_cannot_be_used_gets_no_score(graded):
    good, *bad = graded((RIGHT, ASSERTS), *((RIGHT, tests) for tests, _ in UNUSABLE_TESTS))
    assert good["reward"] == 1
    for row, (tests, term) in zip(bad, UNUSABLE_TESTS, strict=True):
        assert row["reward"] is None, tests
        assert_names(row["error"], term)


def test_a_run_drops_and_counts_such_rows(model, tmp_path):
    rows = [{"prompt": "Go.", "test_list": tests} for tests in (["x = 1"], ASSERTS)]
    plan = local.plan_of(write_recipe(tmp_path, model, rows=rows, reward=[{"type": "code"}]))
    (dropped,) = plan.dropped
    assert (plan.rows, dropped.count, dropped.places) == (1, 1, [f"{tmp_path}/rows.jsonl, line 1"])
    assert_names(dropped.reason, "assert")
    with refused("data.train", 1, dropped.reason):
        local.plan_of(write_recipe(tmp_path, model, rows=rows[:1], reward=[{"type": "code"}]))


LISTS = "class ListNode:\n    def __init__(self, val): self.val, self.next = val, None\n"
CALLS = {"fn_name": "f", "input": [[1], [3]]}
HABITS = [
    ("def f(x): return 0", ["def test_a():\n    assert f(1) == 1", "import math", "f(0) == 0"], 0.5),
    ("def f(x): return x", "def check(ok):\n    assert ok\ncheck(f(1) == 2)\ncheck(f(1) == 1)", 0.5),
    ("def f(x): return x\ndef g(): pass", "def check(c):\n    assert c(1)\ndef test_it():\n    check(f)", 1),
    ("x = 1", "from solution import f\nwith pytest.raises(Exception): f(1)", 0),
    (
        "class Solution:\n    def f(self, a: List[int], node): return ListNode(ceil(a[0]) + node.val)",
        LISTS + "assert Solution().f([0.5], ListNode(2)).val == 3",
        1,
    ),
    ("def f(x): return [x]", CALLS | {"output": [[1], [3]]}, 1),
    ("def f(x): return [x * 0.1, 0]", CALLS | {"output": [[0.1, 0], [0.3, 0]]}, 1),
    ("class A:\n    __repr__ = None\ndef f(x): return x or A()", ["assert f(0) == 0", "assert f(1)"], 0.5),
    ("print(10**5000)", {"input": [""], "output": ["1" + "0" * 5000]}, 1),
    ("def f(nums): nums.sort()", "a = [2, 1]\nf(nums=a)\nassert a == [1, 2]", 1),
    ("def count(): return 1", "def test_a():\n    count = 2\ndef test_b():\n    assert count()", 1),
    (
        "def f(): return 1",
        "class TestIt:\n    def setup_method(self): self.n = 1\n    def test_a(self): assert f() == self.n\n"
        "@pytest.mark.skip\ndef test_b(): assert 0\ndef run(): unittest.main()\nrun()",
        1,
    ),
    (
        "import json\nclass A:\n    __enter__ = __lt__ = __exit__ = lambda *_: True\nf = json.loads",
        "with A() as a: assert a and A() < A()\nwith pytest.raises(json.JSONDecodeError): f('')\n"
        "with A(): assert 0",
        2 / 3,
    ),
]


def test_the_habits_of_real_data_sets(graded):
    assert rewards(graded(*(habit[:2] for habit in HABITS))) == [share for *_, share in HABITS]


def test_a_grade_repeats_itself(graded):
    chancy = ("def f(x): return x", "import random\n" + "assert f(random.random()) < 0.5\n" * 30)
    rows = graded(*[chancy, ("def f(): return ['x' * 270, map(int, '')]", ["assert f() == 1"])] * 3)
    assert len({(row["reward"], row["feedback"]) for row in rows}) == 2 and "0x7" not in rows[1]["feedback"]


def test_tests_are_read_in_many_threads_though_the_collector_switches_between_them(graded):
    """Python 3.11 counts the depth of a tree that is being built in one place for all threads."""

    def switch(*_):
        time.sleep(0.0001)

    gc.callbacks.append(switch)
    try:
        rows = graded(*[(RIGHT, ASSERTS * 40)] * 16, concurrency=4)
    finally:
        gc.callbacks.remove(switch)
    assert rewards(rows) == [1] * 16
