"""Excel workbooks. A sheet is written out as CSV, where titles, units and totals are then found."""

import csv
import re
import zipfile
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.numbers import NUMBER
from gpu_iforest.tables.formats import NoRows
from gpu_iforest.tables.names import Names, check_width, listing

MAX_BYTES = 1 << 30  # unpacked; a sheet is held in memory whole
_DAY_ZERO = {1900: datetime(1899, 12, 31), 1904: datetime(1904, 1, 1)}
"""Of Excel's two calendars. The first counts a 29 February 1900."""


def write_sheet(workbook: Path, wanted: str | None, target: Path) -> None:
    """Write the sheet `wanted`, or else the only visible one with numbers. Line N is the sheet's row N."""
    import python_calamine as calamine

    with zipfile.ZipFile(workbook) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise InputError(
                f"the workbook unpacks to over the limit of {MAX_BYTES >> 30} GiB; export it as CSV"
            )
    try:
        with workbook.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        visible = [s.name for s in book.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible]
        names = [_sheet_called(wanted, book.sheet_names)] if wanted else visible
        sheet = _only_table([book.get_sheet_by_name(name, load_merged_cells=True) for name in names])
    except calamine.CalamineError as error:
        raise InputError(f"the workbook is damaged or too large ({error})") from None
    check_width(sheet.width)
    rows, (top, left) = sheet.to_python(), sheet.start or (0, 0)
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        if first >= top and 0 <= column - left < sheet.width:  # A merged cell holds for all its rows.
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = rows[first - top][column - left]
    timed = {i for row in rows for i, cell in enumerate(row) if isinstance(cell, datetime)}
    with target.open("w", encoding="utf-8", newline="") as text:
        text.write("\n" * top)
        lines = ([_written(cell, i in timed) for i, cell in enumerate(row)] for row in rows)
        csv.writer(text, lineterminator="\n").writerows(lines)


def _sheet_called(wanted: str, names: list[str]) -> str:
    if (name := Names(trimmed := [name.strip() for name in names]).get(wanted)) is None:
        raise InputError(f"there is no sheet {wanted!r}. The sheets are {listing(names)}")
    return names[trimmed.index(name)]


def _only_table(sheets: list[Any]) -> Any:
    filled = [sheet for sheet in sheets if sheet.height]
    tables = [sheet for sheet in filled if len(filled) == 1 or _has_numbers(sheet)] or filled
    if len(tables) > 1:
        raise InputError(
            f"the sheets {listing([sheet.name for sheet in tables])} could each hold the readings; "
            f"choose one, as with --sheet {tables[0].name!r}"
        )
    if not tables:
        raise NoRows("the workbook is empty")
    return tables[0]


def _has_numbers(sheet: Any) -> bool:
    """Whether a sheet has numbers, stored as such or as text, and is not only notes."""
    return any(re.fullmatch(NUMBER, str(cell).strip()) for row in sheet.iter_rows() for cell in row)


def _written(cell: Any, timed: bool) -> Any:
    """Excel has one type for whole and other numbers, and one for dates with and without a time of day."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < 1e15 else cell
    if isinstance(cell, str):
        return " ".join(cell.splitlines())
    if isinstance(cell, date) and cell.year in _DAY_ZERO:  # A time of day has run past midnight.
        moment = cell if isinstance(cell, datetime) else datetime(cell.year, cell.month, cell.day)
        cell = moment - _DAY_ZERO[cell.year] + timedelta(cell.year == 1900 and cell.month > 2)
    if isinstance(cell, timedelta):
        return f"{cell.days * 24 + cell.seconds // 3600}:{str(cell).partition(':')[2]}"
    return f"{cell} 00:00:00" if timed and type(cell) is date else cell
