"""Choosing the reader for an input's format."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.columnar import ArrowReader, NpyReader, ParquetReader, TableReader
from gpu_iforest.tables.inputs import Input, open_input, scratch_file
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.reader import Reader
from gpu_iforest.tables.text.delimited import DelimitedReader
from gpu_iforest.tables.text.feed import Feed, FeedReader
from gpu_iforest.tables.text.json_lines import JsonLinesReader, is_json_lines
from gpu_iforest.tables.text.records import Decoding, Growing, Utf8Stream
from gpu_iforest.tables.text.workbooks import write_sheet


def open_reader(
    given: str | pa.Table | Feed,
    options: ReadOptions,
    schema: Schema | None,
    stack: ExitStack,
    rereadable: bool = False,
    row_groups: range | None = None,
    growing: Growing = False,
    names: Sequence[str] = (),
) -> Reader:
    """The reader of a path, a table or a feed, which lasts until `stack` closes.

    A line of text that holds all the `names` is its header. See `open_source` for the rest.
    """
    strict, known = options.bad_cells != "missing", schema or Schema(())
    numbers = NumberFormat(options.decimal, bool(options.decimal), options.missing, strict, known.decimal)
    decoding = Decoding(options.encoding, known.encoding, strict)
    if isinstance(given, pa.Table):
        return TableReader(given, numbers)
    if isinstance(given, Feed):
        return FeedReader(given, Utf8Stream(given, decoding), options, numbers)
    opened = open_input(given, rereadable, stack)
    if row_groups is not None and (opened.format != "parquet" or options.pivot):
        raise InputError("only a Parquet file without --pivot can be read by row groups")
    path = opened.path or Path()
    if opened.format == "parquet":
        return ParquetReader(path, numbers, row_groups)
    if opened.format == "arrow":
        return ArrowReader(path, numbers)
    if opened.format == "npy":
        return NpyReader(path, numbers)
    if opened.format == "xlsx":
        write_sheet(path, options.sheet, sheet := scratch_file(stack))
        opened = Input(stack.enter_context(sheet.open("rb")), sheet, "text")
        options, decoding = replace(options, separator=","), Decoding("utf-8")
    decoding = replace(decoding, growing=opened.format == "text" and growing)
    text = Utf8Stream(opened.unpacked(opened.file), decoding)
    if is_json_lines(text.peek()):
        return JsonLinesReader(text, scratch_file(stack), numbers)
    return DelimitedReader(opened, text, options, numbers, names)
