"""Delimited text that arrives as it is measured: each line is handed on as soon as it is whole."""

import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.inputs import STDIN_NAME, errors_from
from gpu_iforest.tables.options import ReadOptions
from gpu_iforest.tables.reader import Chunk, Finish, Reader, RowError, unchanged
from gpu_iforest.tables.text import records
from gpu_iforest.tables.text.footers import warn_left_out, without_footer
from gpu_iforest.tables.text.layout import Layout, find_layout
from gpu_iforest.tables.text.records import line_offset, whole_lines
from gpu_iforest.tables.text.splitting import Splitter

READ_BYTES = 1 << 20
GLANCE = 0.1  # seconds between looks at whether to stop
RECENT_BYTES = 1 << 13  # of rows, with which a closing line is compared
PREAMBLE_LINES = 200  # with no readings in them, before the text is refused


class Feed:
    """A pipe's bytes as they come. Any thread or signal handler may `stop` it, which ends it early."""

    def __init__(self, file: IO[bytes]) -> None:
        self.stopped = self.ended = False
        self._pieces: queue.Queue[bytes | OSError] = queue.Queue(16)
        # Unbuffered, as a thread that waits inside a buffer holds its lock while Python exits.
        threading.Thread(target=self._pump, args=[getattr(file, "raw", file)], daemon=True).start()

    def _pump(self, raw: Any) -> None:
        try:
            while piece := raw.read(READ_BYTES):
                self._pieces.put(piece)
            self._pieces.put(b"")
        except OSError as error:
            self._pieces.put(error)

    def stop(self) -> None:
        self.stopped = True

    def read(self, size: int) -> bytes:
        """Whatever has arrived, once anything has; nothing only at the end. `size` is a hint."""
        data = bytearray()
        while not self.ended and len(data) < size:
            last = self.stopped  # What was taken from the pipe before a stop is still answered.
            pieces = [self._pieces.get() for _ in range(self._pieces.qsize())]
            if not (pieces or data or last):
                try:
                    pieces = [self._pieces.get(timeout=GLANCE)]
                except queue.Empty:
                    continue
            for piece in pieces:
                if isinstance(piece, OSError):
                    raise piece
                data += piece
            self.ended = last or b"" in pieces
            if not pieces:
                break
        return bytes(data)


class FeedReader(Reader):
    """Its chunks' tables hold every cell as it was written."""

    rereadable = False

    def __init__(
        self, feed: Feed, text: records.Utf8Stream, options: ReadOptions, numbers: NumberFormat
    ) -> None:
        self._feed, self._text, self.numbers = feed, text, numbers
        self._layout, start = self._find_layout(options)
        self._splitter = Splitter(self._layout)
        self._blocks = self._cut(start[line_offset(start, self._layout.data_line) :])
        self._previewed = [next(self._blocks, b"")]
        self.head = self._splitter.first_rows(self._previewed[0])
        self.names, self.named = self.head.column_names, self._layout.header is not None
        self.header = self._layout.header or ()

    def _find_layout(self, options: ReadOptions) -> tuple[Layout, bytes]:
        """Read until there is a row of readings. A lone line could be a header, so two are needed."""
        start = b""
        while True:
            start += (more := self._text.read(READ_BYTES))
            if b"\0" in start[:8]:
                raise InputError("a stream must be delimited text; if this is, give --encoding")
            lines = whole_lines(start) if more or self._feed.stopped else start
            if len(start) - len(lines) > records.MAX_LINE_BYTES:
                raise records.line_too_long()
            count = len(lines.strip().splitlines()) - (options.data_line or options.header_line or 1) + 1
            if more and count < (1 if options.data_line or options.header_line == 0 else 2):
                continue
            try:
                return find_layout(lines, False, options), start
            except InputError:
                if not more or count > PREAMBLE_LINES:
                    raise

    def _cut(self, data: bytes) -> Iterator[bytes]:
        """Blocks of whole records. A stop leaves out a line that was still arriving.

        What looks like a closing line waits: it is one only if the feed ends before another row.
        """
        separator, line, recent = self._layout.separator, self._layout.data_line, b"\n"
        ended = False
        while True:
            stray = records.stray_quote(data, separator, self._layout.width, ended)
            end = stray if stray is not None else len(data) if ended else records.records_end(data, separator)
            rows, summary = without_footer(recent + data[:end], self._layout.grouped)
            if block := rows[len(recent) :]:
                yield block
            if stray is not None:
                raise InputError(f"line {line + records.count_lines(data[:stray])}, {records.STRAY_QUOTE}")
            if ended:
                break
            line, recent = line + records.count_lines(block), rows[-RECENT_BYTES:]
            data = data[len(block) :]
            if len(data) > records.MAX_LINE_BYTES:
                raise records.line_too_long()
            more = self._text.read(READ_BYTES)
            data, ended = data + more, not more
            if ended and self._feed.stopped:
                data = whole_lines(data)
        if summary:
            warn_left_out(summary[0])

    def preview(self, rows: int) -> Iterator[pa.Table]:
        """The first `rows` rows as they come. They then become the `head`."""
        tables: list[pa.Table] = []
        with errors_from(STDIN_NAME):
            for chunk in self._chunks(self._replayed(keep=True), (), self.numbers):
                tables.append(chunk.table[: rows - sum(map(len, tables))])
                yield tables[-1]
                if sum(map(len, tables)) == rows:
                    break
        self.head = pa.concat_tables(tables).combine_chunks()

    def sample(self) -> pa.Table:
        return self.head

    def chunks(
        self, features: Sequence[str], numbers: NumberFormat, finish: Finish = unchanged
    ) -> Generator[Chunk, None, None]:
        """All the rows, from the first, including any that `preview` has shown."""
        yield from map(finish, self._chunks(self._replayed(keep=False), features, numbers))

    def _replayed(self, keep: bool) -> Iterator[bytes]:
        yield b"".join(self._previewed)
        for block in self._blocks:
            self._previewed += [block] if keep else []
            yield block

    def _chunks(
        self, blocks: Iterator[bytes], features: Sequence[str], numbers: NumberFormat
    ) -> Iterator[Chunk]:
        line, row = self._layout.data_line, 1
        for block in blocks:
            fault = None
            try:
                chunk = self._chunk(block, features, numbers)
            except RowError as error:  # The rows before a bad one are still answered.
                fault = error.at(f"line {line + error.position}")
                chunk = self._chunk(block[: line_offset(block, error.position + 1)], features, numbers)
            chunk.rows = np.arange(row, row + len(chunk.table))
            line, row = line + records.count_lines(block), row + len(chunk.table)
            yield chunk
            if fault:
                raise fault

    def _chunk(self, block: bytes, features: Sequence[str], numbers: NumberFormat) -> Chunk:
        written = self._splitter.chunk(memoryview(block), (), numbers)
        if not features:
            return written
        return replace(self._splitter.chunk(memoryview(block), features, numbers), table=written.table)
