"""From bytes to lines of UTF-8, from lines to records and cells, and what kind of thing each cell is."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, Literal

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.dates import TIME
from gpu_iforest.tables.cells.numbers import MISSING_WORDS, NUMBER, WITH_UNIT

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 4 << 20

TOO_LONG = f"a line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB, or a quote never closes"
NOT_ALL = "the text is not all {}; give its --encoding, or go on with --bad-cells missing"

SPACES, WIDE_SPACES, SPACES_AROUND_TIMES = " ", "  ", " :"
"""Separators of aligned text: any run of spaces; two or more; any but the one inside a date and time."""
ALIGNED = dict.fromkeys((SPACES, SPACES_AROUND_TIMES, WIDE_SPACES), "\t")
"""For each of those, the character between cells once the text is `tabbed`."""

Growing = bool | Literal["still", "stopped"]

_QUOTE, _LF, _CR, _TAB, _SPACE = b'"\n\r\t '
_MARKED = {"\ufeff".encode(f"{wide}-{end}"): wide for wide in ("utf-32", "utf-16") for end in ("le", "be")}
JUDGED_COLUMNS = 200
_NUMBER, _TIME = re.compile(f"{NUMBER}|true|false", re.IGNORECASE), re.compile(TIME, re.IGNORECASE)
_WITH_UNIT = re.compile(WITH_UNIT)
_MISSING = frozenset(word.lower() for word in MISSING_WORDS)

csv.field_size_limit(max(csv.field_size_limit(), 8 * MAX_LINE_BYTES))


def find_encoding(text: bytes, usual: str | None) -> str | None:
    """The encoding of a byte-order mark, or UTF-8, or else the `usual` one or Windows-1252; None for ASCII.

    The first line that isn't ASCII decides, so that a garbled byte further on changes no name.
    """
    if marked := [encoding for mark, encoding in _MARKED.items() if text.startswith(mark)]:
        return marked[0]
    is_wide = bool(usual and usual.startswith(("utf-16", "utf-32")))
    if is_wide and b"\0" in text[:64]:
        return usual
    if text.isascii():
        return None
    line = next(line for line in text.splitlines(keepends=True) if not line.isascii())
    for encoding in ("utf-8", usual if usual and not is_wide else "cp1252", "cp1252"):
        with suppress(UnicodeDecodeError):
            codecs.getincrementaldecoder(encoding)().decode(line)  # The line may end in mid-character.
            return encoding
    return "latin-1"  # It has the five bytes that Windows-1252 lacks.


class Utf8Stream:
    """Text in any encoding, read as lines of UTF-8. `encoding` is None while all of it has been ASCII.

    given, usual  the user's encoding, and the one that a model remembers
    strict        whether a garbled byte is an error
    growing       whether what follows the last line end is left in `unfinished`, and not read
    """

    def __init__(
        self, raw: Any, given: str | None, usual: str | None, strict: bool, growing: Growing = False
    ) -> None:
        self._raw, self.strict, self.growing = raw, strict, growing
        self.ended, self.unfinished = False, b""
        self.encoding, self.usual = (each and codecs.lookup(each).name for each in (given, usual))
        self._decoder: codecs.IncrementalDecoder | None = None
        self._ready = b""
        self._ready = self.read(1 << 16).removeprefix(codecs.BOM_UTF8)
        self.ended &= not self._ready

    def peek(self) -> bytes:
        """The start of the text, before any is read."""
        return self._ready or self.unfinished

    def is_json_lines(self) -> bool:
        """Whether most of the first lines start an object. A recording may begin in mid-line."""
        start = self.peek()
        lines = [line for line in start.splitlines()[:40] if line.strip()] if b"{" in start else []
        objects = sum(bool(re.match(rb'\s*(\{[ \t]*"|null\s*$)', line)) for line in lines)
        return objects > len(lines) / 2 and not re.match(rb"\s*\[\s*\{", start)

    def read(self, size: int) -> bytes:
        """Whole lines of about `size` bytes; none only at the end. It never waits while it has any."""
        ready, self._ready = self._ready, b""
        while not (ready or self.ended):
            text = self._decoded(data := self._raw.read(max(size, 16)))
            self.ended, end = not data, lines_end(text)
            if end or not (data or self.growing):
                ready, self.unfinished = b"".join([self.unfinished, memoryview(text)[:end]]), b""
            self.unfinished += text[end:]
            if len(self.unfinished) > MAX_LINE_BYTES:
                raise InputError(TOO_LONG)
        return ready

    def _decoded(self, data: bytes) -> bytes:
        self.encoding = self.encoding or find_encoding(data, self.usual)
        if not self.encoding or (self.encoding == "utf-8" and self.strict):
            return data
        errors = "strict" if self.strict else "replace"
        self._decoder = self._decoder or codecs.getincrementaldecoder(self.encoding)(errors)
        try:
            return self._decoder.decode(data, not (data or self.growing)).encode()
        except UnicodeError:
            raise InputError(NOT_ALL.format(self.encoding)) from None


def records_end(data: bytes, separator: str) -> int:
    """The length of the whole records at the start of `data`: a line end inside quotes ends none."""
    quotes = field_quotes(data, separator)
    end = len(data) - data.endswith(b"\r")  # A final CR may be half of a CRLF.
    while True:
        end = lines_end(data, end)
        before = int(np.searchsorted(quotes, end))
        if before % 2 == 0:
            return end
        end = int(quotes[before - 1])


def whole_records(run: bytes, separator: str) -> bytes:
    """Those in a run of text that was cut anywhere. A first quote that opens no cell closes one."""
    run = run[line_offset(run, 2) :]
    if (first := run.find(b'"')) > 0 and first not in field_quotes(run[: first + 1], separator):
        run = run[first + line_offset(run[first:], 2) :]
    return run[: records_end(run, separator)]


def field_quotes(data: bytes, separator: str) -> np.ndarray:
    """The positions of the quotes that open and close fields, leaving out those as in 5" pipe."""
    if b'"' not in data:
        return np.empty(0, np.intp)
    text = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(text == _QUOTE)
    starts = np.zeros(256, bool)
    starts[[ord(separator[0]), _LF, _CR, _TAB if separator in ALIGNED else _LF]] = True
    opens = starts[text[quotes - 1]] | (quotes == 0)
    doubled = np.diff(quotes, prepend=-2) == 1
    if (opens | doubled)[::2].all():
        return quotes
    kept: list[int] = []
    for position, at_start in zip(quotes.tolist(), opens.tolist(), strict=True):
        if len(kept) % 2 or at_start or (kept and kept[-1] == position - 1):
            kept.append(position)
    return np.array(kept, np.intp)


def count_lines(block: memoryview | bytes) -> int:
    """The line ends in a block. Where it ends with CR, an LF is only a break within a cell."""
    text = np.frombuffer(block, np.uint8)
    feeds = 0 if block[-1:] == b"\r" else np.count_nonzero(text == _LF)
    return int(feeds or np.count_nonzero(text == _CR))


def stray_quote(data: bytes, separator: str, width: int, ended: bool) -> int | None:
    """Where the first line starts whose quote swallows rows, or is still open when the text has `ended`.

    A quoted cell may hold line ends, but its lines must not be two or more rows of `width` cells.
    """
    quotes = field_quotes(data, separator)
    if not len(quotes):
        return None
    text = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero((text == _LF) | (text == _CR)) + 1
    bounds = np.concatenate([[0], ends, [len(data)] * ended]).astype(np.intp)
    continued = np.searchsorted(quotes, bounds[1:]) % 2 == 1
    for first, last in np.flatnonzero(np.diff(continued, prepend=False, append=False)).reshape(-1, 2):
        lines = data[bounds[first] : bounds[min(last + 1, len(continued))]].splitlines()
        if (ended and last == len(continued)) or sum(_could_be_row(n, separator, width) for n in lines) > 1:
            return int(bounds[first])
    return None


def _could_be_row(line: bytes, separator: str, width: int) -> bool:
    cells = line.split(None if separator in ALIGNED else separator.encode())
    return len(cells) >= width and any(re.fullmatch(rb'[ "]*[-+]?\d[-+\d.,eE]*[ "]*', cell) for cell in cells)


def tabbed(data: bytes, separator: str) -> bytes:
    """Aligned text with one tab between cells, and nothing around them. Other text is as it was."""
    if separator not in ALIGNED:
        return data
    text = np.frombuffer(b"\n" + data + b"\n\n\n", np.uint8).copy()
    gap = (text == _SPACE) | (text == _TAB)
    if separator != SPACES:
        inner = (text == _SPACE) & ~np.roll(gap, 1) & ~np.roll(gap, -1) & (np.roll(text, 1) > _SPACE)
        if separator == SPACES_AROUND_TIMES:
            inner &= (np.roll(text, -3) == ord(":")) | (np.roll(text, -2) == ord(":"))
        gap &= ~inner
    if len(quotes := field_quotes(data, separator)):
        toggles = np.zeros(len(text), bool)
        toggles[quotes + 1] = True
        gap &= ~np.logical_xor.accumulate(toggles)
    text[gap] = _TAB
    keep = ~(gap & np.roll(gap | (text == _LF) | (text == _CR), -1))
    text, gap = text[keep], gap[keep]
    return text[~(gap & np.roll((text == _LF) | (text == _CR), 1))][1:-3].tobytes()


def split_rows(data: bytes, mark: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's cells, with the number of lines before it. Slow, but takes rows of any length."""
    text = io.StringIO(data.decode(errors="replace"), newline="")
    reader = csv.reader(text, delimiter=mark, skipinitialspace=True)
    before = 0
    for row in reader:
        yield before, row
        before = reader.line_num


def lines_end(data: bytes, stop: int | None = None) -> int:
    """The length of the whole lines at the start of `data[:stop]`."""
    end = data.rfind(b"\n", 0, stop) + 1
    return max(end, data.rfind(b"\r", end, stop) + 1)


def line_offset(data: bytes, line: int) -> int:
    """Where a line, counted from 1, starts."""
    ends = islice(re.finditer(rb"\r\n?|\n", data), line - 2, None) if line > 1 else None
    return next((end.end() for end in ends), len(data)) if ends else 0


@lru_cache(maxsize=1 << 14)
def kind_of(cell: str) -> str:
    """N for a number, true or false; U for one with a unit; T a time; M missing; E empty; X other text."""
    if not (cell := cell.strip()).strip(",;"):
        return "E"
    if _NUMBER.fullmatch(cell):
        return "N"
    if cell.lower() in _MISSING:
        return "M"
    return "T" if _TIME.fullmatch(cell) else "U" if _WITH_UNIT.match(cell) else "X"


def kinds_of(cells: Iterable[str]) -> str:
    return "".join(map(kind_of, cells))


def count_values(kinds: str) -> int:
    return len(kinds) - kinds.count("X") - kinds.count("E")


@dataclass
class Line:
    """A record that is not empty, and its number from 1."""

    number: int
    cells: list[str]
    missing: Sequence[str] = ()
    """More words for no reading, in lower case."""
    with_units: Sequence[int] = ()
    """The columns whose readings end in a unit. Elsewhere 5V is a name."""

    @cached_property
    def kinds(self) -> str:
        """A letter for each of the first cells, with U turned into N or X."""
        kinds = list(map(kind_of, self.cells[:JUDGED_COLUMNS]))
        for i in (i for i, kind in enumerate(kinds) if kind in "UX"):
            is_missing = self.cells[i].strip().lower() in self.missing
            kinds[i] = "M" if is_missing else "N" if kinds[i] == "U" and i in self.with_units else "X"
        return "".join(kinds)

    def kinds_in(self, columns: Iterable[int]) -> str:
        return "".join(self.kinds[i : i + 1] or "E" for i in columns)


def lines_of(text: bytes, separator: str) -> list[Line]:
    rows = split_rows(tabbed(text, separator), ALIGNED.get(separator, separator))
    return [Line(before + 1, cells) for before, cells in rows if "".join(cells).strip(" \t,;")]
