"""Names of columns and of groups: making them unique, and finding the one that a user or a model means."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import codes, to_arrow, to_numpy

MAX_COLUMNS = 10_000


def check_width(columns: int) -> None:
    """Refuse a table past the limit on columns."""
    if columns > MAX_COLUMNS:
        raise InputError(f"{columns:,} columns are more than the limit of {MAX_COLUMNS:,}")


def placeholder_name(position: int) -> str:
    """What a column without a name is called."""
    return f"column_{position + 1}"


def unique_names(names: Sequence[str]) -> list[str]:
    """Trimmed names, with column_N for an empty one and _2, _3 after repeats."""
    check_width(len(names))
    given = [name.strip() or placeholder_name(i) for i, name in enumerate(names)]
    taken = set(given)
    copies: dict[str, int] = {}
    for i, name in enumerate(given):
        while name in copies and given[i] in taken:
            copies[name] += 1
            given[i] = f"{name}_{copies[name]}"
        taken.add(given[i])
        copies.setdefault(name, 1)
    return given


def unguarded(name: str) -> str:
    """The name without the apostrophe that keeps a spreadsheet from running it, as in '+5V."""
    return re.sub(r"^'(?=[-=+@＝＋－＠])", "", name)


@lru_cache(maxsize=1 << 14)
def fold(name: str) -> str:
    """The name without differences of case, spacing and Unicode form."""
    name = name.encode(errors="surrogateescape").decode(errors="replace")  # as typed in an ASCII locale
    return " ".join(unicodedata.normalize("NFKC", unguarded(name)).casefold().split())


def words(name: str) -> set[str]:
    """The lower-case words of a name: RunHours_kWh has run, hours and kwh among them."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return set(re.findall(r"[^\W\d_]+|#", f"{spaced} {name}".casefold()))


def listing(names: Sequence[str], most: int = 12) -> str:
    """Names for a message, cut short if there are many."""
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


class Names:
    """Looks up a table's columns, whatever their case or surrounding spaces."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = dict.fromkeys(names)
        self._folded: dict[str, list[str]] = {}
        for name in names:
            self._folded.setdefault(fold(name), []).append(name)

    def get(self, wanted: str) -> str | None:
        """The column that `wanted` means, if exactly one fits."""
        if wanted.strip() in self._exact:
            return wanted.strip()
        fitting = self._folded.get(fold(wanted), [])
        return fitting[0] if len(fitting) == 1 else None

    def find(self, wanted: str, asker: str) -> str:
        """Like `get`, but no such column is an error that names the `asker` and the near names."""
        if (name := self.get(wanted)) is not None:
            return name
        close = difflib.get_close_matches(fold(wanted), self._folded, cutoff=0.5)
        near = [name for key in close for name in self._folded[key]]
        offer = f"Near names: {listing(near)}" if near else f"The columns are {listing(list(self._exact))}"
        if not wanted.isascii() and not "".join(self._exact).isascii():
            offer += ". If names look garbled, give the file's --encoding, such as cp1250, cp1251 or cp932"
        raise InputError(f"there is no column {wanted!r}, which {asker} needs. {offer}")

    def find_all(self, entries: Iterable[str], asker: str) -> list[str]:
        """Like `find`, for every name in `entries`."""
        return list(dict.fromkeys(self.find(part, asker) for part in self.split(entries)))

    def split(self, entries: Iterable[str]) -> list[str]:
        """The names in `entries`. One that is no column's name is split at its commas."""
        parts = (part for entry in entries for part in ([entry] if self.get(entry) else entry.split(",")))
        return [part for part in parts if part.strip()]


def state_cells(table: pa.Table, name: str, missing: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """`codes` for a column of states. Only --missing words are gaps, as Offline may be a state."""
    indices, written = codes(table[name])
    blank = {group_name(word.strip()).casefold() for word in missing}
    return indices, ["" if group_name(cell).casefold() in blank else cell for cell in written]


_WHOLE = re.compile(r"(-?\d+)[.,]0+")


def group_name(name: str) -> str:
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
        return indices, [group_name(name) for name in written]
    parts = [[name] for name in written]
    for column in columns[1:]:
        more, written = codes(table[column])
        pairs = to_arrow(indices * len(written) + more).dictionary_encode()
        indices = to_numpy(pairs.indices, np.int64)
        places = (divmod(pair, len(written)) for pair in pairs.dictionary.to_pylist())
        parts = [[*parts[first], written[second]] for first, second in places]
    return indices, ["/".join(map(_escaped, each)) if all(each) else "" for each in parts]


def by_group(table: pa.Table, columns: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """A table's rows, group after group, and each row's group. With no `columns`, all are of one."""
    groups = group_codes(table, columns)[0] if columns else np.zeros(len(table), np.int8)
    return np.argsort(groups, kind="stable"), groups


def group_parts(name: str) -> list[str]:
    """The cells that `group_codes` joined into a name, from several columns."""
    return [re.sub(r"\\(.)", r"\1", part) for part in re.findall(r"(?:\\.|[^/])+", name)]


def _escaped(name: str) -> str:
    """Keeps a/b and c apart from a and b/c."""
    return re.sub(r"[/\\]", r"\\\g<0>", group_name(name))
