"""Assertions on an error's kind, its place and the values that it names, which survive a rewording."""

import contextlib
import re

import pytest

from rlctl.errors import BadInput


def assert_names(text, *values):
    """Assert that a message names each value. The number 12 is not found in 120 or in 1.12."""
    for value in values:
        if isinstance(value, int | float):
            spellings = "|".join(map(re.escape, {f"{value}", f"{value:,}"}))
            found = re.search(rf"(?<!\w)(?<!\d[.,])({spellings})(?![.,]?\d)", text)
        else:
            found = str(value) in text
        assert found, f"{value!r} is not named in: {text}"


@contextlib.contextmanager
def refused(place, *values, kind=BadInput):
    """Expect an error of this kind. `place` is a part of its place, or a tuple of parts."""
    with pytest.raises(kind) as caught:
        yield caught
    assert_names(caught.value.place, *(place if isinstance(place, tuple) else [place]))
    assert_names(str(caught.value), *values)
