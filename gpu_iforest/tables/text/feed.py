"""Delimited text that arrives as it is measured: each line is handed on as soon as it is whole."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext, suppress
from itertools import chain, tee
from typing import IO, Any

import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.formats import STDIN_NAME, errors_from
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.reader import Batch, RowError
from gpu_iforest.tables.text.delimited import Block, TextReader
from gpu_iforest.tables.text.layout import find_layout
from gpu_iforest.tables.text.records import Utf8Stream, line_offset

READ_BYTES = 1 << 20
GLANCE = 0.1  # seconds between looks at whether to stop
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
        text, start = Utf8Stream(feed, options.encoding, known.encoding, self.numbers.strict, True), b""
        if b"\0" in text.peek()[:8]:
            raise InputError("a stream must be delimited text; if this is, give --encoding")
        # Read until there is a row of readings. A lone line could be a header, so two are needed.
        needed = options.data_line or (1 if options.header_line == 0 else (options.header_line or 1) + 1)
        while not hasattr(self, "_layout"):
            start += text.read(READ_BYTES) or self._last_line(start, text)
            count = len(start.strip().splitlines()) - needed
            with nullcontext() if text.ended or count >= PREAMBLE_LINES else suppress(InputError):
                if text.ended or count >= 0:
                    self._layout = find_layout(start, False, options)
        blocks = self._blocks(start[line_offset(start, self._layout.data_line) :], text)
        self._begin(bytes((first := next(blocks))[0]))
        self._arriving: Iterator[Block] = ((block, True, None) for block, _ in chain([first], blocks))

    def _last_line(self, before: bytes, ended: Utf8Stream) -> bytes:
        """A stop leaves out a line that was still arriving."""
        line, ended.unfinished = ended.unfinished, b""
        return b"" if self._feed.stopped else line

    def _pieces(self) -> Iterator[Block]:
        return self._arriving

    def _loaded(self, load: Callable[[Block], Batch]) -> Generator[Batch, None, None]:
        for block, is_last, progress in self._pieces():
            try:
                yield load((block, is_last, progress))
            except RowError as error:  # The rows before a bad one are still answered.
                yield load((block[: line_offset(bytes(block), error.position + 1)], is_last, progress))
                raise RowError(0, error.message) from None

    def preview(self, rows: int) -> Iterator[pa.Table]:
        """The first `rows` rows as they come. They then become the `head`, and are read again later."""
        tables: list[pa.Table] = []
        self._arriving, again = tee(self._arriving)
        with errors_from(STDIN_NAME):
            for batch in self.batches((), self.numbers):
                tables.append(batch.table[:rows])
                yield tables[-1]
                if not (rows := rows - len(tables[-1])):
                    break
        self.head, self._arriving = pa.concat_tables(tables).combine_chunks(), again
