"""Reading JSON Lines: one object on each line, whose keys are the columns."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import texts
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.columnar import PIECE_BYTES, Piece, TypedReader, flattened, head_rows
from gpu_iforest.tables.inputs import NoRows
from gpu_iforest.tables.names import check_width
from gpu_iforest.tables.reader import RowError, chunk_rows, run_ahead
from gpu_iforest.tables.text import records

BLOCK_BYTES = 1 << 18  # Small, as a block takes memory for each key on each line, and keys may all differ.
_NULL_LINE = re.compile(rb"\n\s*null")


def is_json_lines(start: bytes) -> bool:
    """Whether most of a text's first lines start an object. A recording may begin in mid-line."""
    lines = [line for line in start.splitlines()[:40] if line.strip()] if b"{" in start else []
    objects = sum(bool(re.match(rb'\s*\{[ \t]*"', line)) for line in lines)
    return objects > len(lines) / 2 and not re.match(rb"\s*\[\s*\{", start)


class JsonLinesReader(TypedReader):
    """Any line may bring a new key, so all are parsed first, and kept as Arrow in the file `spool`."""

    def __init__(self, text: records.Utf8Stream, spool: Path, numbers: NumberFormat) -> None:
        self._spool, self._types, self.n_rows = spool, dict[str, pa.DataType](), 0
        line = 1
        tasks = (partial(_parsed, block, numbers.strict) for block in self._blocks(text))
        with closing(run_ahead(tasks, may_block=True)) as results, pa.OSFile(str(spool), "wb") as file:
            try:
                for table, lines in results:
                    self._types |= {f.name: _common(self._types.get(f.name), f.type) for f in table.schema}
                    check_width(len(self._types))
                    with pa.ipc.new_stream(file, table.schema) as stream:
                        stream.write_table(table)
                    line, self.n_rows = line + lines, self.n_rows + len(table)
            except RowError as error:
                raise error.at(f"line {line + error.position}") from None
        if not self.n_rows:
            raise NoRows("the file has no rows", self.has_unfinished_line)
        if not self._types:
            raise InputError("no line is a JSON object with a value in it")
        first = next(self._pieces())()
        self._begin(first[: head_rows(first.num_columns)], numbers)

    def _pieces(self) -> Iterator[Piece]:
        held: list[pa.Table] = []
        with pa.OSFile(str(self._spool)) as file:
            start, limit = 0, chunk_rows(len(self._types))
            while file.tell() < file.size():
                held.append(pa.ipc.open_stream(file).read_all())
                if sum(map(len, held)) >= limit or file.tell() - start >= PIECE_BYTES:
                    yield partial(self._joined, held)
                    held, start = [], file.tell()
        if held:
            yield partial(self._joined, held)

    def _joined(self, tables: list[pa.Table]) -> pa.Table:
        def cells(table: pa.Table, name: str) -> pa.Array:
            kind = self._types[name]
            if table.schema.get_field_index(name) < 0 or table[name].null_count == len(table):
                return pa.nulls(len(table), kind)
            return table[name].combine_chunks().cast(kind, safe=False)

        columns = [pa.concat_arrays([cells(table, name) for table in tables]) for name in self._types]
        return pa.Table.from_arrays(columns, list(self._types))

    def _blocks(self, text: records.Utf8Stream) -> Iterator[bytes]:
        data = b""
        while more := text.read(BLOCK_BYTES):
            whole, end, data = (data + more).rpartition(b"\n")
            if len(data) > records.MAX_LINE_BYTES:
                raise records.line_too_long()
            yield whole + end
        self.has_unfinished_line = bool(text.unfinished.strip())
        if text.decoding.growing == "stopped":
            with suppress(RowError):
                _as_text(text.unfinished, strict=True)
                data, self.has_unfinished_line = data + text.unfinished, False
        yield data


def _common(known: pa.DataType | None, kind: pa.DataType) -> pa.DataType:
    """The type that holds a key's values from all blocks."""
    kinds = {known, kind} - {None, pa.null()}
    if len(kinds) < 2:
        return kinds.pop() if kinds else pa.null()
    return pa.float64() if kinds == {pa.int64(), pa.float64()} else pa.string()


def _parsed(block: bytes, strict: bool) -> tuple[pa.Table, int]:
    """A block's rows, and its number of lines.

    Arrow is quick, but refuses a key that holds both numbers and words, and can't name a bad line.
    """
    from pyarrow import json as arrow_json

    # Arrow takes null for a row, and before version 27 crashes if that is the first.
    if not block.lstrip().startswith(b"{") or _NULL_LINE.search(block):
        return _as_text(block, strict), block.count(b"\n")
    whole = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 16)
    read = partial(arrow_json.read_json, read_options=whole)
    try:
        table = read(pa.BufferReader(block))
        written = pa.schema(list(_times_as_text(pa.struct(table.schema))))
        if written != table.schema:
            table = read(
                pa.BufferReader(block), parse_options=arrow_json.ParseOptions(explicit_schema=written)
            )
        table = flattened(table)
        table.validate(full=True)
        columns = [_lists_as_text(column) for column in table.columns]
        table = pa.Table.from_arrays(columns, table.column_names)
        if len(set(table.column_names)) < table.num_columns:
            table = _as_text(block, strict)
    except pa.ArrowInvalid:
        table = _as_text(block, strict)
    return table, block.count(b"\n")


def _times_as_text(kind: pa.DataType) -> pa.DataType:
    """Arrow reads what looks like a time as one, and forgets its zone."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_times_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_times_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _lists_as_text(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return _cells(column.to_pylist()) if pa.types.is_nested(column.type) else column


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
