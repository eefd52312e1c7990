"""A column of states, such as RUN, STOP and TRIP, as features.

The column's own feature is the state's number. Each state after the second adds a 0/1 feature at the end
of the row, so that a forest which relates sensors learns each one's level in every state.

Case and spacing don't matter. An empty cell, NA, N/A, NaN, null and the words of `--missing` are gaps.
Fitting reads the inputs once more to find the states; from a stream it knows those at the start.
"""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpu_iforest.errors import InputError

MAX_STATES = 64
UNSEEN_STATE = -1e4  # far beyond any fence around the known numbers
_NO_STATE = {"", "na", "n/a", "nan", "<na>", "null"}


def plain_state(written: object) -> str:
    """A cell's state, without differences of spacing, padding or Unicode form; "" where it has none."""
    text = "" if written is None else unicodedata.normalize("NFKC", str(written))
    state = " ".join(text.rstrip("\0").split())
    return "" if state.casefold() in _NO_STATE else state


def known_states(column: str, written: Iterable[object]) -> list[str]:
    """The states among a column's cells, in an order that doesn't depend on that of the rows."""
    states = {state.casefold(): state for state in sorted({*map(plain_state, written)} - {""}, reverse=True)}
    if len(states) > MAX_STATES:
        raise InputError(f"column {column!r} has more than the limit of {MAX_STATES} states; leave it out")
    return [states[key] for key in sorted(states)]


def indicator_names(known: Mapping[str, Sequence[str]]) -> list[str]:
    """The names of the features that follow the sensors' own."""
    return [f"{column}={state}" for column, states in known.items() for state in states[2:]]


class States:
    """The `known` states of some columns, among all the `features`, which end with the indicators."""

    def __init__(self, features: Sequence[str], known: Mapping[str, Sequence[str]]) -> None:
        self.known = {features.index(column): states for column, states in known.items()}
        self._indicators = [(at, n) for at, states in self.known.items() for n in range(2, len(states))]
        self.width = len(features)
        self.sensors = self.width - len(self._indicators)

    def __bool__(self) -> bool:
        return bool(self.known)

    def numbers(self, place: int, written: Iterable[object]) -> np.ndarray:
        """The number of each of some cells of the feature at `place`."""
        numbers = {"": np.nan} | {state.casefold(): n for n, state in enumerate(self.known[place])}
        return np.array([numbers.get(plain_state(cell).casefold(), UNSEEN_STATE) for cell in written], float)

    def name(self, place: int, number: float) -> str:
        """The inverse of `numbers`."""
        if np.isnan(number):
            return "-"
        return self.known[place][int(number)] if number in range(len(self.known[place])) else "unseen"

    def widened(self, rows: np.ndarray) -> np.ndarray:
        """(rows, sensors) with the indicators added."""
        if not self._indicators:
            return rows
        wide = np.empty((len(rows), self.width), np.result_type(rows, np.float32), order="F")
        wide[:, : self.sensors] = rows
        for column, (place, number) in zip(wide.T[self.sensors :], self._indicators, strict=True):
            column[:] = np.where(np.isnan(wide[:, place]), np.nan, wide[:, place] == number)
        return wide

    def credited(self, shares: np.ndarray) -> np.ndarray:
        """(..., sensors) shares from (..., features): an indicator's goes to its column."""
        folded = shares[..., : self.sensors].copy() if self._indicators else shares
        for indicator, (place, _) in enumerate(self._indicators, self.sensors):
            folded[..., place] += shares[..., indicator]
        return folded
