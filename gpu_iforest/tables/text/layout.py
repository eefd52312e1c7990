"""Finding the table in delimited text: its separator, its names, and where its readings begin and end.

Lines such as "Total,..." or "End of report" close a table.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile, zip_longest

from gpu_iforest.errors import InputError
from gpu_iforest.tables.formats import NoRows
from gpu_iforest.tables.names import MAX_COLUMNS, Names, check_width, unique_names, words
from gpu_iforest.tables.options import ReadOptions
from gpu_iforest.tables.text.records import (
    ALIGNED,
    SPACES,
    Line,
    count_values,
    kind_of,
    kinds_of,
    line_offset,
    lines_end,
    lines_of,
)

_SEARCHED_LINES = 1000
_SEARCHED_BYTES = 1 << 18
_MAX_UNIT_ROWS = 12
_AXIS_POINTS = 5
_NO_READINGS = (
    f"found no rows of readings. If there are some, or they start after line {_SEARCHED_LINES:,}, "
    "give --separator, --header-line or --data-line"
)
_SEPARATORS = (",", "\t", ";", "|", *ALIGNED)

_UNIT = re.compile(
    r"[(\[].*[)\]]|[-=_ ]+|.{0,4}[°%‰²³µμΩ^].{0,5}|\w{1,4}/\w{1,4}|deg ?\w*|[yYmMdDhHsS:/. -]{8,}"
    r"|[mk]?(?:[vawgjnlms]|pa|hz|wh|va|var|bar|ohm|nm)|[ckfh]|hpa|bar[ag]|psi[ag]?|rpm|pp[mb]|db|cm|ft|in|mmhg"
    r"|sec|min|max|avg|tot|smp|std|ts|rn|utc|units?|volts?|amps?|celsius|percent|gpm|lpm|float\d*|int\d*|double"
    r"|\d+[a-z]",
    re.IGNORECASE,
)
_LONE_NUMBER = re.compile(r"(?<![\w.\[(^])(?:\d+(?![\w\])])|true|false)", re.IGNORECASE)
_TITLE_LINES, _GLANCED_LINES = 5, 8
_TIME_WORDS = {"time", "timestamp", "date", "datetime"}

STATISTIC = (
    r"(grand |sub)?totals?|sum|summe|gesamt|average|avg|mean|median|mittelwert|min(imum)?|max(imum)?|count"
    r"|std?\.? ?dev\w*|standard deviation|\w+ limit"
)
"""What labels a row that describes the readings."""
TAIL_BYTES, _CLOSING_LINES, _COMPARED_ROWS = 1 << 16, 8, 50
_LABELLED = re.compile(rf'[ \t,;|"]*({STATISTIC}|end of \w+):?"?([ \t]*([,;|\t]|$)| +[-\d])', re.IGNORECASE)
_END_MARK = re.compile(r"\s*(```|\x1a|\0+|\(\d+ rows?( affected)?\))\s*", re.IGNORECASE)
_WORD_FIRST = re.compile(r' *"?(?!(nat|nan|na|null)\b)[a-z*]', re.IGNORECASE)
_TIME = r"(\d{1,4}([-/.])\w{1,3}\2\d|\d\d?:\d\d)"


@dataclass(frozen=True)
class Layout:
    """Where the table is in a file of text."""

    separator: str
    header: tuple[str, ...] | None
    """The names as written; there may be more or fewer than `width`."""
    data_line: int
    """The first line of readings, from 1."""
    width: int
    """The cells in a typical row."""
    labels: frozenset[str] = frozenset()
    """The first cells of the other lines above the readings, which a logger repeats at each restart."""
    aside: int = 0
    """How many leading columns hold a block of settings beside the readings, as an oscilloscope's do."""
    grouped: bool = False
    """Whether the first column is one of --by."""


def _weight_as_name(cell: str) -> float:
    """How like a column name a cell is: 0 for a unit, less than 1 for a lone letter or several words."""
    if kind_of(cell) not in "XUM":
        return 0
    if _UNIT.fullmatch(cell):
        return 0.6 if len(cell) == 1 and cell.isalpha() else 0
    return 0.7 if " " in cell else 1


class _Candidate:
    """The start of a file as one separator would split it."""

    def __init__(self, start: bytes, separator: str, options: ReadOptions, known: Sequence[str]) -> None:
        self.separator, self._options, self._known = separator, options, known
        self.rows, missing = lines_of(start, separator), [word.lower() for word in options.missing]
        by_column = _by_column([kinds_of(row.cells[:200]) for row in self.rows[-5:]])
        with_units = [i for i, kinds in enumerate(by_column) if 2 * kinds.count("U") > len(kinds)]
        for row in self.rows:
            row.missing, row.with_units = missing, with_units
        # Whatever stands above the table, the last lines searched are readings: they show what a row is like.
        last = [row for row in self.rows[-40:] if count_values(row.kinds)]
        shapes = Counter((len(row.cells), row.kinds[0] == "X") for row in reversed(last[-5:]))
        self.width, self.text_first = shapes.most_common(1)[0][0] if last else (0, False)
        self.typical = [r for r in last if (len(r.cells), r.kinds[0] == "X") == (self.width, self.text_first)]
        by_column = _by_column([row.kinds for row in self.typical])
        self.value_columns = [
            i for i, kinds in enumerate(by_column) if count_values(kinds) > kinds.count("X")
        ]
        self.time_column = [i for i, kinds in enumerate(by_column) if 2 * kinds.count("T") > len(kinds)][:1]
        self._time_first = self.time_column == [0]
        self._aside = self._set_aside(by_column)

    def _set_aside(self, by_column: list[str]) -> int:
        """Blank any settings that stand beside the first readings, and count the columns that they take."""
        lead = next((i for i, kinds in enumerate(by_column) if kinds.strip("E")), 0)
        # One leading column holds the labels of a header block, such as LabVIEW's.
        if lead < 2:
            return 0
        valued = [row for row in self.rows if not row.kinds_in(self.value_columns).strip("NT")]
        beside = [row for row in valued if "".join(row.cells[:lead]).strip() and not self._describes(row)]
        for row in beside:
            row.cells[:lead], row.kinds = [""] * lead, "E" * lead + row.kinds[lead:]
        return lead if beside else 0

    def _describes(self, row: Line) -> bool:
        """Whether a row's numbers are about the readings, as in "High limit,100,500"."""
        label = r"\D+" if self._time_first else f"({STATISTIC}):?"
        labelled = row.kinds[0] == "X" and re.fullmatch(label, row.cells[0].strip(), re.IGNORECASE)
        return bool(labelled) and not self.text_first

    def _is_too_wide(self, row: Line) -> bool:
        """As the rows of another table are, such as one of channels' settings."""
        return bool("".join(row.cells[self.width + 2 :]).strip())

    def _has_readings(self, row: Line) -> bool:
        kinds = row.kinds_in(self.value_columns)
        if row.kinds[0] in "NT" and row.kinds[0] == self.typical[-1].kinds[0]:
            return True
        dashes = not "".join(row.cells).strip("- ")  # A rule under the names, or "no unit".
        if dashes or self._describes(row) or (self._time_first and "N" not in kinds):
            return False
        return count_values(kinds) > 0 and (
            "X" not in kinds or count_values(kinds.replace("M", "")) >= kinds.count("X")
        )

    def _is_typical(self, row: Line) -> bool:
        fits = len(row.cells) > self.value_columns[-1] and (self.text_first or row.kinds[0] != "X")
        return fits and not self._is_too_wide(row) and self._has_readings(row)

    def _names(self, row: Line) -> list[str]:
        """The row as a header: without a comment mark, and with a blank over row labels that have no name."""
        cells = [re.sub(r"^(#|//|%)\s+|^#(?=[^\W\d])", "", row.cells[0].strip()), *row.cells[1:]]
        if self.separator in ALIGNED and cells[0] in ("#", "%") and len(cells) > self.width:
            cells = cells[1:]
        firsts = [typical.cells[0].strip() for typical in self.typical[-2:]]
        counts_rows = all(map(str.isdecimal, firsts)) and int(firsts[-1]) - int(firsts[0]) == 1
        if counts_rows and len(cells) == self.width - 1 and self.typical[-1].kinds[-1] != "E":
            return ["", *cells]
        return cells

    def _could_name(self, row: Line) -> bool:
        kinds = Line(0, self._names(row)).kinds_in(self.value_columns)
        return kinds.count("X") * 2 > len(kinds) or (row.kinds[0] == "E" and kinds[1:] == "X")

    def _header_score(self, row: Line) -> float:
        cells = [cell.strip() for cell in self._names(row)]
        distinct = sum(_weight_as_name(cell) for cell in sorted(set(cells[: self.width])))
        kinds = row.kinds_in(self.value_columns)
        if "E" in row.kinds_in(self.time_column):  # Sub-headings leave it blank, and some readings too.
            distinct -= 1.5 * (kinds.count("E") - 1)
        timed = self._time_first and bool(words(cells[0]) & _TIME_WORDS)
        misfit = len(cells) != self.width and (self.separator in ALIGNED or self._is_too_wide(row))
        return distinct + timed * max(self.width / 3, 0.5) - misfit * self.width

    @cached_property
    def header(self) -> Line | None:
        timed = (i for i, row in enumerate(self.rows) if row.kinds_in(self.time_column) in ("", "T"))
        first = next((i for i in timed if self._is_typical(self.rows[i])), len(self.rows))
        nearest = [*reversed(self.rows[:first]), *self.rows[first : first + 1]]  # Names may be numbers.
        if known := [row for row in nearest if _holds_names(self._names(row), self._known)]:
            return known[0]
        above = [row for row in self.rows[:first] if self._could_name(row)]
        if not above:  # A line of the title block, such as a date or "Serial,1234", may look like readings.
            later = self.rows[first : first + 30]
            return next((row for row in later if self._is_plainly_names(row)), self._numeric_header(first))
        # Names, units and descriptions stand together, just above the readings.
        together = [above.pop()]
        while above and above[-1].number == together[-1].number - 1:
            together.append(above.pop())
        return max(together, key=self._header_score)

    def _is_plainly_names(self, row: Line) -> bool:
        distinct = len(set(row.cells)) >= self.width - 1 and len(row.cells) >= self.width > 1
        return distinct and not count_values(row.kinds) and self._could_name(row)

    def _numeric_header(self, first: int) -> Line | None:
        """A header that is mostly numbers: 0,1,2 as pandas writes, time,400,410, or a spectrum's axis."""
        top = self.rows[first] if first < len(self.rows) else self.rows[0]
        counted = [cell.strip() for cell in top.cells[top.kinds[0] == "E" :]]
        whole = all(cell.strip().isdecimal() for row in self.typical for cell in row.cells)
        if len(counted) > 1 and counted == [str(i) for i in range(len(counted))] and not whole:
            return top
        if self._is_axis(top):
            return top
        before = self.rows[first - 1]
        if first and len(before.cells) == self.width and "E" not in before.kinds:
            return before
        cut_short = first and before.number == top.number - 1 and len(before.cells) > 1
        return before if cut_short and set(before.kinds) == {"X"} and before.cells[0][:1] != "#" else None

    def _is_axis(self, top: Line) -> bool:
        """Whether a row steps evenly, as wavelengths do, and lies far from the readings below it."""
        columns = [i for i in self.value_columns if top.kinds_in([i]) == "N"]
        below = [row for row in self.typical if row is not top and set(row.kinds_in(columns)) == {"N"}]
        if len(columns) < _AXIS_POINTS or len(below) < 2:
            return False
        try:
            axis, *rows = ([float(row.cells[i].replace(",", ".")) for i in columns] for row in (top, *below))
        except ValueError:
            return False
        steps = [after - before for before, after in pairwise(axis)]
        if not all(abs(step - steps[0]) < abs(steps[0]) / 2 for step in steps):
            return False
        low, high = min(map(min, rows)), max(map(max, rows))
        return 2 * sum(not 2 * low - high <= point <= 2 * high - low for point in axis) > len(axis)

    def layout(self) -> Layout:
        """The layout, if this is the separator."""
        line = self._options.header_line
        header = self.header if line is None else next((r for r in self.rows if r.number == line), None)
        if line and header is None:
            raise InputError(f"line {line}, the --header-line, is empty or past the end")
        below = [row for row in self.rows if header is None or row.number > header.number]
        is_data = self._has_readings if header else self._is_typical
        if not (data_line := self._options.data_line or next((r.number for r in below if is_data(r)), 0)):
            raise NoRows("the table has no rows") if header and not below else InputError(_NO_READINGS)
        skipped = 0 if self._options.data_line else sum(row.number < data_line for row in below)
        if header and skipped > _MAX_UNIT_ROWS:
            data_line = below[0].number  # These are bad readings, which must not vanish.
        above = [row for row in self.rows if row.number < data_line and row is not header]
        labels = frozenset(row.cells[0] for row in above if row.kinds[0] == "X" and not self.text_first)
        names = tuple(self._names(header)) if header else None
        aside = 0 if names and any(names[: self._aside]) else self._aside
        filled = max(len(row.kinds.rstrip("E")) for row in self.typical)
        if names and len(names) < filled and line is None:
            raise InputError(
                f"the header has {len(names)} names but line {self.typical[0].number} has {filled} cells. "
                "Check --separator, or give the line of the names with --header-line (0 for none)"
            )
        first = Names(unique_names((names or [""])[:1]))
        grouped = any(map(first.get, first.split([self._options.by or ""])))
        return Layout(self.separator, names, data_line, self.width, labels, aside, grouped)

    def header_fits(self) -> bool:
        return self.header is not None and len(self._names(self.header)) == self.width

    def rank(self) -> tuple[int, bool, bool]:
        """Higher is likelier: the right separator makes numbers or times of most of the last rows' text.

        A header of the right width settles a tie, and then plain numbers do.
        """
        rows = [row for row in self.rows[-5:] if abs(len(row.cells) - self.width) <= 1]
        cells = (pair for row in rows for pair in zip(row.cells, row.kinds, strict=False))
        explained = sum(len(cell.strip()) + 1 for cell, kind in cells if kind in "NTM")
        return explained, self.header_fits(), "N" in kinds_of(self.typical[-1].cells[:200])


def _by_column(kinds: list[str]) -> list[str]:
    return ["".join(column) for column in zip_longest(*kinds, fillvalue="E")]


def find_layout(head: bytes, complete: bool, options: ReadOptions, known: Sequence[str] = ()) -> Layout:
    """The layout of a file that starts with the UTF-8 lines `head`, which are all of it if `complete`.

    Of the lines that could be the header, one that holds all the `known` names is.
    """
    if known and (plain := _glanced_layout(head, options, known)):
        return plain
    start = _searched(head[: len(head) - closing_bytes(head)] if complete else head, options)
    if not start.strip(b" \t,;\r\n\0") and complete:
        raise NoRows("the file is empty")
    if re.match(rb'\s*(\[\s*)?\{\s*"|\s*<(\?xml|!doctype|html)', start, re.IGNORECASE):
        raise InputError("this is JSON or markup, not delimited text; export it as CSV")
    if complete and _ends_with_names(start.decode(errors="replace").strip().splitlines()):
        raise NoRows("the table has no rows")
    return _likeliest_layout(start, options, known)


def _glanced_layout(head: bytes, options: ReadOptions, known: Sequence[str]) -> Layout | None:
    """The first lines are enough, if they show the `known` names above rows that are plainly readings."""
    start = head[: line_offset(head, _GLANCED_LINES + 1)]
    marks = () if options.header_line or options.data_line else options.separator_mark or ",\t;|"
    for mark in sorted((m for m in marks if m != SPACES and m.encode() in start), key=lambda m: m == ","):
        candidate = _Candidate(start, mark, options, known)
        is_plain = len(candidate.typical) > 2 and (candidate.time_column or not candidate.text_first)
        header = candidate.header if is_plain and candidate.value_columns else None
        if header and len(header.cells) > 1 and _holds_names(header.cells, known):
            return candidate.layout()
    return None


def _holds_names(cells: Sequence[str], known: Sequence[str]) -> bool:
    """Whether a line's cells give columns with all the `known` names."""
    if not 0 < len(known) <= len(cells) <= MAX_COLUMNS or all(name.startswith("column_") for name in known):
        return False
    return {*known} <= {*cells} or all(map(Names(unique_names(cells)).get, known))


def _ends_with_names(lines: list[str]) -> bool:
    """Whether some lines are a header block with nothing below it."""
    *above, last = lines
    if not above and len(cells := re.split(r'"?[,;\t|]"?', last.strip('"'))) > 1:
        return not count_values(kinds_of(cells))
    numbered = [line for line in above if _LONE_NUMBER.search(line)]
    titles = len(numbered) <= _TITLE_LINES and not any(re.match(r'[ "]*[-+.\d]', line) for line in numbered)
    return titles and len(above) <= 100 and not _LONE_NUMBER.search(last)


def _likeliest_layout(start: bytes, options: ReadOptions, known: Sequence[str]) -> Layout:
    given = options.separator_mark
    if given is None:
        # A separator that isn't there stands for a single column, where a comma is a decimal mark.
        separators = [s for s in _SEPARATORS if s == ";" or s[0].encode() in start]
    else:
        separators = list(ALIGNED) if given == SPACES else [given]
    last_line = (start.rstrip().splitlines() or [b""])[-1]
    check_width(max((last_line.count(s.encode()) for s in separators if s not in ALIGNED), default=0) // 2)
    candidates: list[_Candidate] = []
    for separator in separators:
        if separator == SPACES and any(c.separator != "," and c.width > 1 for c in candidates):
            break
        if (candidate := _Candidate(start, separator, options, known)).value_columns:
            candidates.append(candidate)
    if not candidates:
        raise InputError(_NO_READINGS)
    if any(c.separator == "," and c.width > 1 and c.header_fits() for c in candidates):
        # The spaces are then inside cells, as in 240131 2200, unless the names fit them too.
        candidates = [c for c in candidates if c.separator not in ALIGNED or c.header_fits()]
    best = max(candidates, key=_Candidate.rank)
    check_width(best.width)
    return best.layout()


def _searched(head: bytes, options: ReadOptions) -> bytes:
    """The lines that are searched: enough to get past any header block, and few if they are long."""
    given = max(options.header_line or 0, options.data_line or 0)
    least, most = (line_offset(head, given + lines + 2) for lines in (_MAX_UNIT_ROWS, _SEARCHED_LINES))
    limit = max(least, _SEARCHED_BYTES)
    return head[:most] if most <= limit else head[: lines_end(head, limit)]


def closing_bytes(data: bytes, grouped: bool = False, spaced: bool = False) -> int:
    """The length of the closing lines at the end of a table.

    A word alone doesn't make one, as a machine may be called Max: the line must also be unlike the rows
    above it. `grouped` says that the first column names machines, even if by number, and `spaced` that
    single spaces separate cells.
    """
    tail = data[-TAIL_BYTES:]
    if tail[lines_end(tail.rstrip()) :][:1].isdigit():
        return 0
    found = [line for line in re.finditer(rb"[\r\n]([^\r\n]+)", tail) if line[1].strip(b" \t,;|")]
    lines = [line[1].decode(errors="replace") for line in found[-_COMPARED_ROWS:]]
    labels = [label[1] for label in map(_LABELLED.match, lines) if label]
    rows = [line for line in lines if not (_LABELLED.match(line) or _has_only_words(line))]
    split = _mostly(r".*([,;|\t]|\S  +\S)", rows)
    time_first, timed = _mostly(f' *"?{_TIME}', rows), _mostly(f".*?{_TIME}", rows)
    named = grouped or _mostly(r' *"?[^-+\d.,;|\t "]', rows)
    totals = [at for at, line in enumerate(lines) if re.match(r'(?i)[ \t"]*(grand )?total', line)]

    def closes(at: int, line: str) -> bool:
        if _END_MARK.fullmatch(line) or (time_first and _WORD_FIRST.match(line)):
            return True
        if _LABELLED.match(line):
            if timed:
                return time_first or not re.search(_TIME, line)
            # With no times to go by, only a lone total is taken to end a table of named rows.
            is_name = (named or len(set(labels)) < len(labels)) and re.search(r"\d", line)
            return not is_name or (len(totals) == 1 and at >= totals[0])
        # Words alone are no row, unless they are one word for every cell, as when a logger fails.
        cells = {cell.strip() for cell in (line.split() if spaced else re.split("[,;|\t]", line))}
        return (len(cells) > 1 or (split and " " in cells.pop())) and _has_only_words(line)

    count = len([*takewhile(lambda pair: closes(*pair), reversed([*enumerate(lines)]))])
    return len(tail) - found[-count].start(1) if rows and 0 < count <= _CLOSING_LINES else 0


def _mostly(pattern: str, rows: list[str]) -> bool:
    return sum(bool(re.match(pattern, row)) for row in rows) > len(rows) / 2


def _has_only_words(line: str) -> bool:
    """Spaces may separate cells too, unless a mark does."""
    cells = re.split("[,;|\t]" if re.search("[;|\t]|,\\D", line) else "[, ]", line.replace('"', ""))
    return all(kind_of(cell) in "XE" for cell in cells)
