"""Numbers as messages and reports write them."""


def counted(count: int, noun: str) -> str:
    """1 row, 2,000 rows."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    """A share to three significant figures, never with an exponent."""
    return f"{float(f'{100 * share:.3g}'):.10f}".rstrip("0").rstrip(".") + "%"
