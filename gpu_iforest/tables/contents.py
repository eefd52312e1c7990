"""Telling a file of readings from an earlier result, so that readings are never replaced."""

import re
from contextlib import ExitStack
from enum import Enum, auto
from pathlib import Path

from gpu_iforest.errors import InputError
from gpu_iforest.tables.inputs import DAMAGE, open_input

_START_BYTES = 1 << 20
_RESULT_NAMES = re.compile(rb"(^|,)(anomaly_score,is_anomaly|alerts,peak_score)(,|\r?$)", re.MULTILINE)


class Contents(Enum):
    RESULTS = auto()
    """Scores or events as this program writes them, or nothing at all."""
    WORDS = auto()
    """Text without a number."""
    DAMAGED = auto()
    READINGS = auto()
    """Anything else, as it may be readings."""


def contents(path: Path) -> Contents:
    """What a file holds, by its first bytes or its columns' names."""
    try:
        with ExitStack() as stack:
            opened = open_input(str(path), False, stack)
            if opened.format == "parquet":
                import pyarrow.parquet as pq

                names = ",".join(pq.read_schema(opened.file).names).encode()
                return Contents.RESULTS if _RESULT_NAMES.search(names) else Contents.READINGS
            if opened.format in ("arrow", "npy", "xlsx"):
                return Contents.READINGS
            start = opened.unpacked(opened.file).read(_START_BYTES)
    except InputError:
        return Contents.READINGS
    except DAMAGE:
        return Contents.DAMAGED
    if not start or _RESULT_NAMES.search(start):
        return Contents.RESULTS
    return Contents.READINGS if re.search(rb"\d", start) else Contents.WORDS
