"""Numbers as messages and reports write them."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """1 row, 2,000 rows."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    """A share to three significant figures, never with an exponent."""
    return f"{float(f'{100 * share:.3g}'):.10f}".rstrip("0").rstrip(".") + "%"


def aligned(table: Sequence[Sequence[str]], sides: str) -> list[str]:
    """The lines of a table. `sides` has < or > for each column, to set it left or right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map("{:{}{}}".format, cells, sides, widths)).rstrip() for cells in table]
