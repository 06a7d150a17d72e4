"""Values as text."""

import json
import math

import pytest

from rlctl.text.display import number, to_json, truncate_at_word


@pytest.mark.parametrize(
    ("value", "read"),
    [("é\x1b", "é\x1b"), ("\ud800", "\ud800"), ([math.nan, -math.inf], ["NaN", "-Infinity"]), (2**70, 2**70)],
)
def test_json_is_printable_ascii_and_hides_nothing(value, read):
    text = to_json({"value": value})
    assert json.loads(text) == {"value": read}
    assert text.isascii() and text.replace("\n", "").isprintable()


def test_zero_is_never_negative_and_a_small_negative_number_keeps_its_digits():
    assert [number(value) for value in (-0.0, -1e-9, -0.004)] == ["0", "-1e-09", "-0.004"]


def test_a_cut_leaves_no_part_of_a_word():
    assert truncate_at_word("the key is open-sesame", 15) == "the key is …"
    assert truncate_at_word("the key is open-sesame", 22) == "the key is open-sesame"
