"""Delimited text that arrives as it is measured: each line is handed on as soon as it is whole."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import chain, tee
from typing import IO, Any

import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.inputs import STDIN_NAME, errors_from
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.reader import Chunk, RowError
from gpu_iforest.tables.text import records
from gpu_iforest.tables.text.delimited import Block, TextReader
from gpu_iforest.tables.text.footers import without_footer
from gpu_iforest.tables.text.layout import Layout, find_layout
from gpu_iforest.tables.text.records import line_offset, whole_lines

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
        pieces: list[Any] = []
        while not (pieces or self.ended):
            self.ended = self.stopped  # What was taken from the pipe before a stop is still answered.
            with suppress(queue.Empty):
                pieces.append(self._pieces.get(not self.ended, GLANCE))
                pieces += [self._pieces.get() for _ in range(self._pieces.qsize())]
        if pieces and isinstance(pieces[-1], OSError):
            raise pieces[-1]
        self.ended |= b"" in pieces
        return b"".join(pieces)


class FeedReader(TextReader):
    """Each block is parsed as it comes, in the caller's thread."""

    rereadable, _keeps_cells = False, True

    def __init__(self, feed: Feed, options: ReadOptions, schema: Schema | None) -> None:
        self._feed, self.numbers = feed, (known := schema or Schema(())).numbers(options)
        self._text = records.Utf8Stream(feed, options.encoding, known.encoding, self.numbers.strict)
        self._layout, start = self._find_layout(options)
        self._blocks = self._cut(start[line_offset(start, self._layout.data_line) :])
        self._begin(self._layout, first := next(self._blocks))
        self._blocks = chain([first], self._blocks)

    def _find_layout(self, options: ReadOptions) -> tuple[Layout, bytes]:
        """Read until there is a row of readings. A lone line could be a header, so two are needed."""
        start = b""
        while True:
            start += (more := self._text.read(READ_BYTES))
            if b"\0" in start[:8]:
                raise InputError("a stream must be delimited text; if this is, give --encoding")
            lines = whole_lines(start) if more or self._feed.stopped else start
            if len(start) - len(lines) > records.MAX_LINE_BYTES:
                raise InputError(records.TOO_LONG)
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
        separator, recent = self._layout.separator, b"\n"
        while True:
            end = records.records_end(data, separator)
            if records.stray_quote(data[end:], separator, self._layout.width, ended=False) is not None:
                yield data  # Its parser names the line.
            rows = without_footer(recent + data[:end], self._layout.grouped)[0]
            if block := rows[len(recent) :]:
                yield block
            data, recent = data[len(block) :], rows[-RECENT_BYTES:]
            if len(data) > records.MAX_LINE_BYTES:
                raise InputError(records.TOO_LONG)
            if not (more := self._text.read(READ_BYTES)):
                break
            data += more
        yield bytes(self._closed(recent + (whole_lines(data) if self._feed.stopped else data))[len(recent) :])

    def _pieces(self) -> Iterator[Block]:
        return ((memoryview(block), True, None) for block in self._blocks)

    def _loaded(self, load: Callable[[Block], Chunk]) -> Generator[Chunk, None, None]:
        for block, is_last, progress in self._pieces():
            try:
                yield load((block, is_last, progress))
            except RowError as error:  # The rows before a bad one are still answered.
                yield load((block[: line_offset(bytes(block), error.position + 1)], is_last, progress))
                raise RowError(0, error.message) from None

    def preview(self, rows: int) -> Iterator[pa.Table]:
        """The first `rows` rows as they come. They then become the `head`, and are read again later."""
        tables: list[pa.Table] = []
        self._blocks, again = tee(self._blocks)
        with errors_from(STDIN_NAME):
            for chunk in self.chunks((), self.numbers):
                tables.append(chunk.table[:rows])
                yield tables[-1]
                if not (rows := rows - len(tables[-1])):
                    break
        self.head, self._blocks = pa.concat_tables(tables).combine_chunks(), again
