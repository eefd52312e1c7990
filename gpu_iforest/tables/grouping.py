"""The name of each row's group, from the columns of --by."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpu_iforest.tables.arrays import codes, to_arrow, to_numpy

_WHOLE = re.compile(r"(-?\d+)[.,]0+")


def _plain(name: str) -> str:
    """Tools write machine 7 as 7.0 in a column with gaps, and true as True or TRUE."""
    if name[-1:] == "0" and (whole := _WHOLE.fullmatch(name)):
        return whole[1]
    return name.lower() if name in ("True", "TRUE", "False", "FALSE") else name


def group_codes(table: pa.Table, columns: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each row's index into a list of names, which are in order of appearance and may repeat.

    Several columns give names such as north/7, and a blank in any of them gives a blank.
    """
    indices, written = codes(table[columns[0]])
    if len(columns) == 1:
        return indices, [_plain(name) for name in written]
    parts = [[name] for name in written]
    for column in columns[1:]:
        more, written = codes(table[column])
        pairs = to_arrow(indices * len(written) + more).dictionary_encode()
        indices = to_numpy(pairs.indices, np.int64)
        places = (divmod(pair, len(written)) for pair in pairs.dictionary.to_pylist())
        parts = [[*parts[first], written[second]] for first, second in places]
    return indices, ["/".join(map(_escaped, each)) if all(each) else "" for each in parts]


def _escaped(name: str) -> str:
    """Keeps a/b and c apart from a and b/c."""
    return re.sub(r"[/\\]", r"\\\g<0>", _plain(name))
