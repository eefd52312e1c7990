"""Choosing the reader for an input's format."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.columnar import ArrowReader, NpyReader, ParquetReader, TableReader
from gpu_iforest.tables.inputs import Input, open_input, partition_values, scratch_file
from gpu_iforest.tables.names import Names
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.reader import Reader
from gpu_iforest.tables.text.delimited import DelimitedReader
from gpu_iforest.tables.text.json_lines import JsonLinesReader, is_json_lines
from gpu_iforest.tables.text.records import Growing, Utf8Stream
from gpu_iforest.tables.text.workbooks import write_sheet


def open_reader(
    given: str | pa.Table,
    name: str,
    options: ReadOptions,
    schema: Schema | None,
    stack: ExitStack,
    columns: Sequence[str],
    growing: Growing,
    rereadable: bool = False,
    row_groups: range | None = None,
) -> Reader:
    """The reader of a path or a table, which lasts until `stack` closes.

    A line of text that holds all the `columns` is its header. See `open_source` for the rest.
    """
    numbers = (known := schema or Schema(())).numbers(options)
    if isinstance(given, pa.Table):
        return TableReader(given, numbers)
    reader: Reader
    file, path, kind = opened = open_input(given, rereadable, stack)
    if row_groups is not None and (kind != "parquet" or options.pivot):
        raise InputError("only a Parquet file without --pivot can be read by row groups")
    if path and kind == "parquet":
        reader = ParquetReader(path, numbers, row_groups)
    elif path and kind in ("arrow", "npy"):
        reader = (ArrowReader if kind == "arrow" else NpyReader)(path, numbers)
    else:
        if path and kind == "xlsx":
            write_sheet(path, options.sheet, sheet := scratch_file(stack))
            opened = Input(file := stack.enter_context(sheet.open("rb")), sheet, "text")
            options = replace(options, separator=",", encoding="utf-8")
        growing = kind == "text" and growing
        text = Utf8Stream(opened.unpacked(file), options.encoding, known.encoding, numbers.strict, growing)
        if is_json_lines(text.peek()):
            reader = JsonLinesReader(text, scratch_file(stack), numbers)
        else:
            columns = options.pivot.split(",") if options.pivot else columns
            reader = DelimitedReader(opened, text, options, numbers, columns)
    reader.add_partitions({k: v for k, v in partition_values(name).items() if not Names(reader.names).get(k)})
    return reader
