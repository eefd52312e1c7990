"""Reading JSON Lines: one object on each line, whose keys are the columns."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.pieces import Spool, gathered, run_ahead
from gpu_iforest.tables.cells.arrays import common_type, flattened, texts
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.columnar import PIECE_BYTES, Piece, TypedReader
from gpu_iforest.tables.formats import NoRows
from gpu_iforest.tables.names import check_width
from gpu_iforest.tables.reader import RowError, chunk_rows
from gpu_iforest.tables.text.records import Utf8Stream

BLOCK_BYTES = 1 << 18  # Small, as a block takes memory for each key on each line, and keys may all differ.
_NULL_LINE = re.compile(rb"\n\s*null")


class JsonLinesReader(TypedReader):
    """Any line may bring a new key, so all are parsed first, and kept as Arrow in a `Spool`."""

    def __init__(self, text: Utf8Stream, numbers: NumberFormat) -> None:
        self._spool, self.n_rows, line = Spool(), 0, 1
        self._kinds = defaultdict[str, set[pa.DataType]](set)
        parsed = run_ahead(partial(_parsed, strict=numbers.strict), self._blocks(text), may_block=True)
        with closing(parsed):
            try:
                for table, lines in parsed:
                    for field in table.schema:
                        self._kinds[field.name].add(field.type)
                    check_width(len(self._kinds))
                    self._spool.append(table)
                    line, self.n_rows = line + lines, self.n_rows + len(table)
            except RowError as error:
                raise InputError(f"line {line + error.position}, {error.message}") from None
        if not self.n_rows:
            raise NoRows("the file has no rows", self.has_unfinished_line)
        if not self._kinds:
            raise InputError("no line is a JSON object with a value in it")
        self._begin(next(self._pieces())(), numbers)

    def _pieces(self) -> Iterator[Piece]:
        limit = chunk_rows(len(self._kinds))
        for run in gathered(self._spool, lambda table: max(len(table) / limit, table.nbytes / PIECE_BYTES)):
            yield partial(self._joined, run)

    def _joined(self, tables: list[pa.Table]) -> pa.Table:
        def cells(name: str, kind: pa.DataType) -> Iterator[pa.Array]:
            for table in tables:
                is_absent = table.schema.get_field_index(name) < 0
                column = pa.nulls(len(table)) if is_absent else table[name].combine_chunks()
                yield column if column.type == kind else column.cast(kind, safe=False)

        kinds = {name: common_type(each) for name, each in self._kinds.items()}
        return pa.table({name: pa.concat_arrays(list(cells(name, kind))) for name, kind in kinds.items()})

    def _blocks(self, text: Utf8Stream) -> Iterator[bytes]:
        yield from iter(partial(text.read, BLOCK_BYTES), b"")
        try:
            _as_text(text.unfinished, strict=True)
            yield text.unfinished  # An object that is closed is whole.
        except RowError:
            self.has_unfinished_line = True


def _parsed(block: bytes, strict: bool) -> tuple[pa.Table, int]:
    """A block's rows, and its number of lines.

    Arrow is quick, but refuses a key that holds both numbers and words, and can't name a bad line.
    """
    from pyarrow import json as arrow_json

    whole = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 16)
    # Arrow takes null for a row, and before version 27 crashes if that is the first.
    if block.lstrip().startswith(b"{") and not _NULL_LINE.search(block):
        with suppress(pa.ArrowInvalid):
            table = arrow_json.read_json(pa.BufferReader(block), whole)
            if (written := pa.schema(list(_times_as_text(pa.struct(table.schema))))) != table.schema:
                table = arrow_json.read_json(pa.BufferReader(block), whole, arrow_json.ParseOptions(written))
            (table := flattened(table)).validate(full=True)
            if len(set(table.column_names)) == table.num_columns:
                columns = [_cells(c.to_pylist()) if pa.types.is_nested(c.type) else c for c in table.columns]
                return pa.Table.from_arrays(columns, table.column_names), block.count(b"\n")
    return _as_text(block, strict), block.count(b"\n")


def _times_as_text(kind: pa.DataType) -> pa.DataType:
    """Arrow reads what looks like a time as one, and forgets its zone."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_times_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_times_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _cells(values: list[Any]) -> pa.Array:
    """Values as JSON writes them, but for the quotes around text."""
    return texts("" if v is None else v if isinstance(v, str) else json.dumps(v) for v in values)


def _as_text(block: bytes, strict: bool) -> pa.Table:
    rows: list[dict[str, Any]] = []
    for before, line in enumerate(block.split(b"\n")):
        try:
            rows += [dict(_leaves(json.loads(line), ""))] if line.strip() else []
        except (ValueError, AttributeError, RecursionError):
            if strict:
                raise RowError(
                    before,
                    f"which starts {line[:40].decode(errors='replace')!r}, is not one whole JSON object. "
                    "Mend it, or leave such rows unscored with --bad-cells missing",
                ) from None
            rows.append({})
    names = list(dict.fromkeys(name for row in rows for name in row))
    check_width(len(names))
    if not names:  # The rows still count.
        return pa.Table.from_arrays([pa.nulls(len(rows))], [""]).select([])
    return pa.Table.from_arrays([_cells([row.get(name) for row in rows]) for name in names], names)


def _leaves(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
