import dataclasses

import pytest
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder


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


@pytest.fixture(autouse=True)
def quick_operations(monkeypatch):
    """Spare each of the interpreter's operations the work that changes no result.

    The interpreter computes an overflow check that it never reports, and builds equal shapes again and again.
    """
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)
    new_tensor, new_block, tensors, blocks = tl.tensor.__init__, tl.block_type.__init__, {}, {}

    def make_tensor(tensor, handle, type):
        if type.name not in tensors:
            new_tensor(tensor, None, type)
            tensors[type.name] = dict(vars(tensor))
        vars(tensor).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def make_block(block, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in blocks:
            new_block(block, element_ty, shape)
            blocks[key] = dict(vars(block))
        vars(block).update(blocks[key], element_ty=element_ty)

    monkeypatch.setattr(tl.tensor, "__init__", make_tensor)
    monkeypatch.setattr(tl.block_type, "__init__", make_block)
