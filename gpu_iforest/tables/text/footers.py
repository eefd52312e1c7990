"""Lines below a table that describe its readings, such as "Total,..." or "*** End of report ***"."""

import re
from itertools import takewhile

from gpu_iforest.tables.reader import warn
from gpu_iforest.tables.text.lines import count_values, kinds_of

STATISTIC = (
    r"(grand |sub)?totals?|sum|summe|gesamt|average|avg|mean|median|mittelwert|min(imum)?|max(imum)?|count"
    r"|std?\.? ?dev\w*|standard deviation|\w+ limit"
)
"""What labels a row that describes the readings."""

_FILLER = b" \t,;|\r\n"
_MOST_LINES, _COMPARED_ROWS = 8, 50
_LABELLED = re.compile(
    rb'[ \t,;|"]*(' + STATISTIC.encode() + rb'|end of \w+):?"?([ \t]*([,;|\t]|$)| +[-\d]).*', re.IGNORECASE
)
_END_MARK = re.compile(rb"[ \t]*(```|\x1a|\0+|\(\d+ rows?( affected)?\))", re.IGNORECASE)
_REMARK = re.compile(rb' *"?(?!(nat|nan|na|null)\b)[a-z*].*', re.IGNORECASE)
_TOTAL = re.compile(rb'[ \t"]*(grand )?total', re.IGNORECASE)
_TIME = re.compile(rb"\d{1,4}([-/.])\w{1,3}\1\d|\d\d?:\d\d")
_TIME_FIRST = re.compile(rb' *"?(?:' + _TIME.pattern + rb")")
_NAME_FIRST = re.compile(rb' *"?[^-+\d.,;|\t "]')


def without_footer(data: bytes, grouped: bool = False) -> tuple[bytes, list[str]]:
    """The end of a table without its closing lines, and those lines. The first line is never one.

    A word alone doesn't make a closing line, as a machine may be called Max: the line must also be
    unlike the rows above it. `grouped` says that the first column names machines, even if by number.
    """
    if data[-(1 << 16) :].rstrip().rpartition(b"\n")[2][:1].isdigit() and b"\n" in data:
        return data, []
    lines = data[-(1 << 16) :].splitlines(keepends=True)[1:]
    dated = _mostly(_TIME_FIRST, lines[-_COMPARED_ROWS:])
    start = len(lines)
    while start and _may_close(lines[start - 1].rstrip(), dated):
        start -= 1
    rows = lines[max(start - _COMPARED_ROWS, 0) : start]
    if start < len(lines) and not dated:
        start += _rows_among(lines[start:], rows, grouped)
    # Words alone are no row, unless they are one word for every cell, as when a logger fails.
    wordy = [*takewhile(_has_only_words, reversed(lines))]
    cells = {cell.strip() for line in wordy if line.strip(_FILLER) for cell in re.split(rb"[,;|\t]", line)}
    is_split = len(wordy) < len(lines) and re.search(rb"[,;|\t]", lines[-len(wordy) - 1])
    if len(wordy) < len(lines) and (len(cells) > 1 or (is_split and b" " in b"".join(cells))):
        start = min(start, len(lines) - len(wordy))
    found = [line.strip() for line in lines[start:] if line.strip(_FILLER)]
    if not found or len(found) > _MOST_LINES:
        return data, []
    return data[: -sum(map(len, lines[start:]))], [line.decode(errors="replace") for line in found]


def _has_only_words(line: bytes) -> bool:
    """Spaces may separate cells too, unless a mark does."""
    text = line.decode(errors="replace").replace('"', "")
    return not count_values(kinds_of(re.split("[,;|\t]" if re.search("[;|\t]|,\\D", text) else "[, ]", text)))


def _mostly(pattern: re.Pattern[bytes], lines: list[bytes]) -> bool:
    return sum(bool(pattern.match(line)) for line in lines) > len(lines) / 2


def _may_close(line: bytes, dated: bool) -> bool:
    """Below rows that start with a time, a line that starts with any word is no row."""
    patterns = (_LABELLED, _END_MARK, _REMARK) if dated else (_LABELLED, _END_MARK)
    return not line.strip(_FILLER) or any(pattern.fullmatch(line) for pattern in patterns)


def _rows_among(last: list[bytes], rows: list[bytes], grouped: bool) -> int:
    """How many of the `last` lines, which start with a statistic's name, go on from `rows` all the same."""
    labels = [found[1] for line in rows + last if (found := _LABELLED.match(line))]
    if sum(bool(_TIME.search(row)) for row in rows) > len(rows) / 2:
        alike = [bool(_TIME.search(line)) for line in last]
    elif grouped or not rows or _mostly(_NAME_FIRST, rows) or len(set(labels)) < len(labels):
        alike = [bool(_LABELLED.match(line) and re.search(rb"\d", line)) for line in last]
        # With no times to go by, only a lone total is taken to end a table of named rows.
        totals = [i for i, line in enumerate(last, len(rows)) if _TOTAL.match(line)]
        if len(totals) == 1 and not any(map(_TOTAL.match, rows)):
            alike = alike[: totals[0] - len(rows)]
    else:
        alike = []
    return max((i + 1 for i, is_row in enumerate(alike) if is_row), default=0)


def warn_left_out(line: str) -> None:
    warn(f"Left out a closing line: {line[:60]!r}")
