"""A float32 or float16 in Parquet means the decimal that was saved."""

import numpy
import pyarrow
import pyarrow.parquet
import pytest

from rlctl.engine.jobs import grade
from tests.support.rows import checked

FLOAT32 = pyarrow.float32()


def saved(tmp_path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "rows.parquet")
    return path


@pytest.mark.parametrize("reward", ["math", "exact"])
def test_a_completion_matches_a_float32_label(reward, tmp_path):
    responses = ["1234.56", "0.1", "1073741824", "100000000000", "1234.57"]
    labels = pyarrow.array([1234.56, 0.1, 2.0**30, 1e11, 1234.56], FLOAT32)
    recipe = {"model": {"path": "none"}, "reward": [{"type": reward}]}
    rows = grade.run(recipe, str(saved(tmp_path, response=responses, answer=labels)), True)
    assert [row["reward"] for row in rows] == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pyarrow.list_(FLOAT32), [0.1, None, 1234.56]),
        (pyarrow.list_(FLOAT32, 2), [0.1, 0.2]),
        (pyarrow.large_list(pyarrow.struct({"weight": FLOAT32})), [{"weight": 0.7}, None]),
        (pyarrow.struct({"a": FLOAT32, "b": pyarrow.float64()}), {"a": 0.1, "b": 0.10000000149011612}),
        (pyarrow.map_(pyarrow.string(), FLOAT32), [["a", 0.1]]),
    ],
    ids=str,
)
def test_floats_are_restored_at_any_depth_and_doubles_stay(kind, value, tmp_path):
    given = [tuple(pair) for pair in value] if pyarrow.types.is_map(kind) else value
    path = saved(tmp_path, question=["q"], answer=["1"], more=pyarrow.array([given], kind))
    result = checked(path).prompts[0].truth.extra_info["more"]
    assert result in (value, given)


def test_a_nested_label_and_a_float16_label_are_restored(tmp_path):
    nested = pyarrow.array([{"ground_truth": 1234.56}], pyarrow.struct({"ground_truth": FLOAT32}))
    assert checked(saved(tmp_path, question=["q"], reward_model=nested)).read[0][1] == 1234.56
    half = pyarrow.array(numpy.array([0.1], numpy.float16))
    assert checked(saved(tmp_path, question=["q"], answer=half)).read[0][1] == 0.1
