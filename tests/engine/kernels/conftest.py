import pytest
from triton.runtime.interpreter import InterpretedFunction


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Triton's interpreter patches `tl` anew for each call within a kernel, which takes most of its time.

    Once for each launch and module is enough.
    """
    run, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch(kernel, *arguments, **options):
        patched.clear()
        return run(kernel, *arguments, **options)

    def call_within_launch(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr(InterpretedFunction, "__call__", call_within_launch)
