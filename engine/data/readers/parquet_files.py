"""Reads Parquet in batches, restoring each value to what it was before it was saved."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import pyarrow
import pyarrow.parquet

from rlctl.engine.data.readers import limits
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.errors import BadInput

_NARROW_FLOATS: dict[Any, type[numpy.floating[Any]]] = {
    pyarrow.float32(): numpy.float32,
    pyarrow.float16(): numpy.float16,
}
_Restore = Callable[[Any], Any]


def read(source: DataSource, path: Path) -> Iterator[Row]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            limits.require_size(source.name, sum(group.total_byte_size for group in groups))
            number = 0
            restore = _float_restorer(pyarrow.struct(file.schema_arrow))
            for batch in file.iter_batches(batch_size=256):
                source.fraction_read = number / max(1, file.metadata.num_rows)
                is_large = batch.nbytes > limits.MAX_ROW
                for index, stored in enumerate(_to_python(batch, source, number)):
                    number += 1
                    if is_large and batch.slice(index, 1).nbytes > limits.MAX_ROW:
                        raise limits.row_too_large(f"{source.name}, row {number}")
                    fields = restore(stored) if restore else stored
                    for name, value in fields.items():
                        if isinstance(value, list):  # messages and tools, which a chat template prints
                            fields[name] = _without_null_keys(value)
                    yield Row(f"{source.name}, row {number}", fields)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise BadInput(source.name, f"this is not a whole Parquet file ({error})", "Copy it again.") from None


def _float_restorer(dtype: Any) -> _Restore | None:
    """Build a function that turns each float32 and float16 in a value of this Arrow type into its decimal.

    Return None if the type has no such float, so that other columns cost nothing.
    """
    if isinstance(dtype, pyarrow.BaseExtensionType):
        return _float_restorer(dtype.storage_type)
    if dtype in _NARROW_FLOATS:
        return partial(_saved_decimal, _NARROW_FLOATS[dtype])
    if pyarrow.types.is_dictionary(dtype):
        return _float_restorer(dtype.value_type)
    if pyarrow.types.is_struct(dtype):
        restorers = {field.name: _float_restorer(field.type) for field in dtype}
        by_name = {name: restore for name, restore in restorers.items() if restore}
        return partial(_restore_fields, by_name) if by_name else None
    if not pyarrow.types.is_nested(dtype) or pyarrow.types.is_union(dtype):
        return None
    is_map = pyarrow.types.is_map(dtype)
    restore_item = _float_restorer(dtype.item_type if is_map else dtype.value_type)
    if restore_item is None:
        return None
    if is_map:
        return lambda pairs: pairs and [(key, restore_item(item)) for key, item in pairs]
    return lambda items: items and [restore_item(item) for item in items]


def _restore_fields(by_name: dict[str, _Restore], fields: dict[str, Any] | None) -> dict[str, Any] | None:
    return fields and fields | {name: restore(fields[name]) for name, restore in by_name.items()}


def _saved_decimal(narrow: type[numpy.floating[Any]], stored: float | None) -> float | None:
    """Return the shortest decimal that rounds to this value: 1234.56 for the float32 1234.56005859375.

    A whole number with more digits than the type always keeps, such as 2**30, stays exact.
    """
    if stored is None:
        return None
    exact = float(stored)
    shortest = float(str(narrow(stored)))
    if exact.is_integer() and float(f"{exact:.{numpy.finfo(narrow).precision}g}") != shortest:
        return exact
    return shortest


def _to_python(batch: Any, source: DataSource, offset: int) -> list[dict[str, Any]]:
    for index, field in enumerate(batch.schema):
        # pandas writes nanoseconds, which Python's datetime cannot hold.
        if pyarrow.types.is_timestamp(field.type) and field.type.unit == "ns":
            times = batch[index].cast(pyarrow.timestamp("us", field.type.tz), safe=False)
            batch = batch.set_column(index, field.name, times)
    try:
        return list(batch.to_pylist())
    except (ValueError, OverflowError) as error:
        place = f"{source.name}, rows {offset + 1} to {offset + len(batch)}"
        raise BadInput(place, f"a value cannot be read ({error})", "Drop its column.") from None


def _without_null_keys(value: Any) -> Any:
    """Drop null keys: Parquet pads each struct with the keys that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_null_keys(inner) for key, inner in value.items() if inner is not None}
    return [_without_null_keys(inner) for inner in value] if isinstance(value, list) else value
