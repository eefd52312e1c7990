"""Small operations on Arrow columns, and conversions between them and NumPy.

`pa.array`, `pa.scalar`, `Array.to_numpy` and any compute function given a Python value import pandas where
it is installed. That adds 0.25 s of CPU time to the 0.63 s that `score` takes on 20,000 rows (pyarrow 27).
So `to_arrow`, `texts` and `to_numpy` go through buffers, and jobs use them in place of the library's.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Column: TypeAlias = pa.Array | pa.ChunkedArray
_FEW = 8


def to_arrow(values: np.ndarray, null: np.ndarray | None = None) -> pa.Array:
    """Wrap a 1-D array of numbers, booleans or datetime64; it is null where the mask `null` is set."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    valid = pa.py_buffer(np.packbits(~null, bitorder="little")) if null is not None and null.any() else None
    buffers = [valid, pa.py_buffer(data.view(np.uint8))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def texts(values: Iterable[str]) -> pa.Array:
    """An Arrow array of strings. `texts([word])[0]` is a scalar."""
    encoded = [value.encode(errors="surrogateescape").decode(errors="replace").encode() for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def to_numpy(
    column: Column, dtype: type[np.generic] = np.float64, out: np.ndarray | None = None
) -> np.ndarray:
    """A numeric or boolean column as a new array, or in `out`. Nulls are NaN in floats, or else 0."""
    out = np.empty(len(column), dtype) if out is None else out
    kind = pa.uint8() if out.dtype == bool else pa.from_numpy_dtype(out.dtype)
    start = 0
    for chunk in filter(len, column.chunks if isinstance(column, pa.ChunkedArray) else [column]):
        part = out[start : start + len(chunk)]
        start += len(chunk)
        cast = chunk if chunk.type == kind else chunk.cast(kind, safe=False)
        part[:] = np.frombuffer(cast.buffers()[1], out.dtype, len(cast), cast.offset * out.itemsize)
        if cast.null_count:
            part[mask(cast.is_null())] = np.nan if out.dtype.kind == "f" else 0
    return out


def stamps(column: pa.Array) -> np.ndarray:
    """Arrow's timestamps or dates as datetime64[us]."""
    kind = pa.timestamp("us", getattr(column.type, "tz", None))
    ticks = column if column.type == kind else column.cast(kind, safe=False)
    times = to_numpy(ticks.view(pa.int64()), np.int64).view("M8[us]")
    if ticks.null_count:
        times[mask(ticks.is_null())] = np.datetime64("NaT", "us")
    return times


def mask(column: Column) -> np.ndarray:
    """A boolean column as a NumPy mask; null is False."""
    return to_numpy(column, np.bool_)


def matches(column: Column, pattern: str) -> np.ndarray:
    """Which cells are, as a whole and in any case, the regular expression `pattern`."""
    return mask(pc.match_substring_regex(column, f"(?i)^(?:{pattern})$"))


def is_numeric(kind: pa.DataType) -> bool:
    """Whether a column of this type holds plain integers or floats."""
    return pa.types.is_floating(kind) or pa.types.is_integer(kind)


def is_quantity(kind: pa.DataType) -> bool:
    """Whether its values stand for numbers, as decimals, true and false also do."""
    return is_numeric(kind) or pa.types.is_decimal(kind) or pa.types.is_boolean(kind)


def flat(column: Column) -> pa.Array:
    """The column as one array of plain values: no chunks, no dictionary, one type of string."""
    if isinstance(column, pa.ChunkedArray):
        chunks = column.chunks or [pa.nulls(0, column.type)]
        column = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary.cast(_plain(column.type.value_type)).take(column.indices)
    return column if (kind := _plain(column.type)) == column.type else column.cast(kind)


def _plain(kind: pa.DataType) -> pa.DataType:
    return pa.string() if kind in (pa.large_string(), pa.null()) else kind


def flattened(table: pa.Table) -> pa.Table:
    """The table with a column for each field of a struct, such as payload.temp."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """The type that holds values of all the `kinds`: text, if no other does."""
    try:
        schemas = [pa.schema([("", kind)]) for kind in set(kinds)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()


def selectable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column in a type whose rows Arrow can take and filter: without polars' views, or runs."""
    if pa.types.is_primitive(column.type):
        return column
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    kind = _without_views(column.type)
    return column if kind == column.type else column.cast(kind)


def _without_views(kind: pa.DataType) -> pa.DataType:
    fields = [kind.field(i).with_type(_without_views(kind.field(i).type)) for i in range(kind.num_fields)]
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    if all(field == kind.field(i) for i, field in enumerate(fields)):
        return pa.string() if kind == pa.string_view() else pa.binary() if kind == pa.binary_view() else kind
    return pa.struct(fields) if pa.types.is_struct(kind) else pa.large_list(fields[0])


def as_text(column: Column) -> pa.Array:
    """Any column as strings. Lists and bytes that aren't text are spelt as Python spells them."""
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return flat(column).cast(pa.string())
    return texts("" if value is None else str(value) for value in column.to_pylist())


def trimmed(column: Column) -> pa.Array:
    """Any column as strings without surrounding spaces."""
    return pc.utf8_trim_whitespace(as_text(column))


def first_cells(column: Column) -> list[str]:
    """A few of a column's first cells that hold a digit, as text: enough to show how it is spelt."""
    cells = column.drop_null() if column.null_count else column
    for count in (_FEW, 1000):
        found = [
            text for cell in cells[:count].to_pylist() if re.search(r"\d", text := str(cell).strip(' "'))
        ]
        if len(found) > _FEW // 2 or len(cells) <= count:
            break
    return found[:_FEW]


def shapes(cells: pa.Array, keep_zeros: bool = False) -> tuple[np.ndarray, list[str]]:
    """Each cell's index among the distinct cells once all digits are 1, and those shapes. Nulls come after.

    With `keep_zeros`, a 0 that starts a run of digits stays.
    """
    bounds, data = string_bytes(cells)
    text = np.frombuffer(data, np.uint8)
    changed = text - np.uint8(ord("0")) < 10
    if keep_zeros:
        starts = np.r_[True, ~changed]
        starts[bounds] = True
        changed &= ~starts[:-1] | (text != ord("0"))
    ones = pa.py_buffer(text - (text - np.uint8(ord("1"))) * changed)
    encoded = pa.StringArray.from_buffers(len(cells), pa.py_buffer(bounds), ones).dictionary_encode()
    places, found = to_numpy(encoded.indices, np.int32), encoded.dictionary.to_pylist()
    if cells.null_count:  # A null may still have bytes.
        places[mask(cells.is_null())] = len(found)
    return places, found


def codes(column: Column) -> tuple[np.ndarray, list[str]]:
    """Each cell's index among the distinct trimmed values, and those values in order of appearance."""
    encoded = trimmed(column).fill_null(texts([""])[0]).dictionary_encode()
    return to_numpy(encoded.indices, np.int64), encoded.dictionary.to_pylist()


def joint_codes(table: pa.Table, names: Sequence[str]) -> np.ndarray:
    """Each row's rank among the distinct combinations of some columns' values, sorted as text."""
    joint = np.zeros(len(table), np.int64)
    for i, name in enumerate(names):
        places, values = codes(table[name])
        joint = joint * len(values) + np.argsort(np.argsort(np.array(values, object)))[places]
        joint = np.unique(joint, return_inverse=True)[1] if i else joint
    return joint


def string_bytes(cells: pa.Array) -> tuple[np.ndarray, pa.Buffer]:
    """Where each string starts in the bytes of them all, and then where the last ends; and those bytes."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return bounds - bounds[0], (data or pa.py_buffer(b""))[int(bounds[0]) : int(bounds[-1])]


def first_bytes(cells: pa.Array) -> np.ndarray:
    """Each string's first byte, or 0 if it is empty: much quicker than a pattern is matched."""
    bounds, data = string_bytes(cells)
    return np.frombuffer(data or b"\0", np.uint8).take(bounds[:-1], mode="clip") * (bounds[1:] > bounds[:-1])
