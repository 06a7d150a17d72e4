"""The benchmarks that the manual gives as the method of its figures still load."""

import importlib
import re

import pytest

from tests.docs.pages import DOCS

MODULES = set(re.findall(r"python -m (benchmarks\.\w+)", (DOCS / "reference/performance.md").read_text()))


@pytest.mark.parametrize("module", sorted(MODULES - {"benchmarks.chaos"}))  # test_chaos.py runs that package
def test_a_benchmark_imports(module):
    assert importlib.import_module(module).__doc__
