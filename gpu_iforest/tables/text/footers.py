"""Lines below a table that describe its readings, such as "Total,..." or "End of report"."""

import re
from itertools import takewhile

from gpu_iforest.tables.text.records import kind_of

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


def closing_bytes(data: bytes, grouped: bool = False, spaced: bool = False) -> int:
    """The length of the closing lines at the end of a table.

    A word alone doesn't make one, as a machine may be called Max: the line must also be unlike the rows
    above it. `grouped` says that the first column names machines, even if by number, and `spaced` that
    single spaces separate cells.
    """
    if (tail := data[-TAIL_BYTES:]).rstrip().rpartition(b"\n")[2][:1].isdigit():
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
