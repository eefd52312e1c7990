"""Formatting a table as comma-separated UTF-8 that a spreadsheet won't run."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.tables.arrays import Column, flat, mask, matches, texts, to_arrow
from gpu_iforest.tables.cells import NUMBER

_FORMULA = r"^(?:[\t\r]|\s*[-=+@＝＋－＠])"
_MAY_START_FORMULA = np.zeros(256, bool)
_MAY_START_FORMULA[list(b"-=+@ \t\r\n\f\xef")] = True
_CONTROL = re.compile(rb"[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]")


def for_terminal(text: pa.Buffer) -> bytes:
    """Lines with their control characters spelled out, so that a cell can't command the terminal."""
    return _CONTROL.sub(lambda char: ascii(char[0].decode())[1:-1].encode(), text.to_pybytes())


def format_header(names: list[str]) -> pa.Buffer:
    """The line of names."""
    return format_rows(pa.Table.from_arrays([texts([name]) for name in names], names))


def format_rows(table: pa.Table) -> pa.Buffer:
    """The lines of a table. Nulls are empty, and only cells that need quotes get them."""
    nothing, comma, newline = texts(["", ",", "\n"])
    cells = [_cells(column) for column in table.columns]
    options = pc.JoinOptions(null_handling="replace")
    cells[-1] = pc.binary_join_element_wise(cells[-1], nothing, newline, options=options)
    return _contents(pc.binary_join_element_wise(*cells, comma, options=options))[1]


def _contents(cells: pa.Array) -> tuple[np.ndarray, pa.Buffer]:
    """Where each string starts in the bytes of them all, and those bytes."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return bounds[:-1] - bounds[0], (data or pa.py_buffer(b""))[int(bounds[0]) : int(bounds[-1])]


def first_bytes(cells: pa.Array) -> np.ndarray:
    """Each string's first byte, much quicker than a pattern is matched. An empty one gets its neighbour's."""
    starts, data = _contents(cells)
    return np.frombuffer(data or b"\0", np.uint8).take(starts, mode="clip")


def _cells(column: Column) -> pa.Array:
    values = flat(column)
    kind = values.type
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        return values.cast(pa.string())
    if kind != pa.string():  # Lists, structs and bytes have no form of their own in CSV.
        values = texts("" if value is None else str(value) for value in values.to_pylist())
    raw = _contents(values)[1].to_pybytes()
    if _MAY_START_FORMULA[first_bytes(values)].any():
        formula = mask(pc.match_substring_regex(values, _FORMULA)) & ~matches(values, rf" *(?:{NUMBER}) *")
        values = pc.if_else(to_arrow(formula), _wrapped("'", values, ""), values)
    # Where a spreadsheet splits at semicolons or tabs, quotes keep what follows one from starting a cell.
    if any(special in raw for special in b'",\r\n;\t'):
        quoted = _wrapped('"', pc.replace_substring(values, '"', '""'), '"')
        values = pc.if_else(pc.match_substring_regex(values, '[",\r\n;\t]'), quoted, values)
    return values


def _wrapped(before: str, cells: pa.Array, after: str) -> pa.Array:
    first, last, nothing = texts([before, after, ""])
    return pc.binary_join_element_wise(first, cells, last, nothing)
