"""Numbers that are written with their unit, such as 907W or 1.02 kW."""

import re

UNIT = r"[%‰°℃℉µμΩΩa-zA-Z][%°²³·/^µμΩΩa-zA-Z]{0,7}(?:[23](?:/[a-zA-Z]{1,3})?)?"

_POWERS = {"n": -9, "µ": -6, "μ": -6, "u": -6, "m": -3, "c": -2, "h": 2, "": 0, "k": 3, "M": 6, "G": 9}
_SCALED = re.compile(
    rf"({'|'.join(_POWERS)})(Wh?|V|VA|var|Ah?|Pa|bar|Hz|Nm?|[gmslLJBΩΩ])(/[a-zA-Z]+[²³23]?)?"
)
MULTIPLIERS = ("k", "M", "G")
"""No units: 1.2k stands among plain numbers such as 950."""


def ratio(unit: str, wanted: str) -> float | None:
    """How many of `wanted` make one `unit`, if the two are the same but for an SI prefix."""
    if unit == wanted:
        return 1.0
    given, target = _SCALED.fullmatch(unit), _SCALED.fullmatch(wanted)
    if not given or not target or given.groups()[1:] != target.groups()[1:]:
        return None
    return 10.0 ** (_POWERS[given[1]] - _POWERS[target[1]])
