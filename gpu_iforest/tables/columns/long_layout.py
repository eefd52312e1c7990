"""Noticing that one column holds the readings of several series, and saying which flags part them."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import flat, is_numeric, joint_codes, matches, to_arrow, trimmed
from gpu_iforest.tables.cells.numbers import NUMBER, NumberFormat
from gpu_iforest.tables.cells.times import Clock
from gpu_iforest.tables.columns.roles import Role
from gpu_iforest.tables.names import fold, words

_TAG_WORDS = {"tag", "tagname", "sensor", "variable", "metric", "name", "point", "channel", "signal", "item"}
_TAG_WORDS |= {"parameter", "measurement", "key", "messstelle", "series", "field", "entity"}
_VALUE_NAMES = {"value", "val", "reading", "wert", "messwert", "varvalue", "tagvalue"}


class SeriesSample:
    """Rows of a table that may be in long layout. The columns `within` are known to part its series."""

    def __init__(self, table: pa.Table, clock: Clock | None, within: Sequence[str]) -> None:
        order = np.argsort(groups := joint_codes(table, within), kind="stable")
        self._table, self._within, self._groups = table.take(to_arrow(order)), tuple(within), groups[order]
        self._follows = np.diff(self._groups) == 0
        self._numbers = clock.numbers if clock else NumberFormat()
        # Any order of day and month shows which rows share a time.
        times = clock and replace(clock.unitless(), orders=clock.orders[:1]).times(self._table)
        self._ticks = None if not times or times.doubt or np.isnat(times.local).all() else times.ticks

    def _series(self, tag: str) -> np.ndarray:
        return joint_codes(self._table, [*self._within, tag])

    def is_constant_in_series(self, tag: str, name: str) -> bool:
        return bool(joint_codes(self._table, [*self._within, tag, name]).max() == self._series(tag).max())

    def could_tag(self, name: str) -> bool:
        """Whether a column takes several values within a group, each for several rows."""
        kind = flat(self._table[name][:0]).type
        if not (kind == pa.string() or is_numeric(kind)) or len(self._table) < 4:
            return False
        return bool(self._groups.max() < self._series(name).max() < len(self._table) / 2)

    def runs_side_by_side(self, tag: str, value: str) -> bool:
        """Whether the tag's values name series that cover the same time, and not states that one passes."""
        series = self._series(tag)
        changes = (np.diff(series) != 0)[self._follows]
        if self._ticks is not None:
            steps = np.sign(np.diff(self._ticks))[self._follows]
            back = steps == (-1 if steps.sum() >= 0 else 1)
            moments, pairs = self._moments(series)
            if pairs >= max(1.5 * moments, 0.9 * len(series)) or changes[back].sum() > back.sum() / 2:
                return True
        if matches(trimmed(self._table[tag][:100]), NUMBER).any():  # Any sensor's numbers change often.
            return False
        # Series with clocks of their own take turns, or alternate often and keep to different levels.
        successions = len(np.unique((series[:-1] * len(series) + series[1:])[self._follows]))
        take_turns = changes.mean() > 0.9 and successions <= min(2 * (series.max() + 1), len(changes) / 4)
        return bool(take_turns or (changes.mean() > 0.25 and self._levels_differ(series, value)))

    def _moments(self, series: np.ndarray) -> tuple[int, int]:
        """How many distinct times the groups have, and how many the series have."""
        assert self._ticks is not None
        moments = np.unique(self._ticks, return_inverse=True)[1] * len(series)
        return len(np.unique(moments + self._groups)), len(np.unique(moments + series))

    def all_read_at_each_time(self, tag: str) -> bool:
        """Whether nearly every time has one row for each of the tag's values, as numbered channels do."""
        if self._ticks is None or len(np.unique(self._ticks)) > len(self._ticks) / 1.5:
            return False
        moments, pairs = self._moments(series := self._series(tag))
        return pairs >= 0.9 * max(len(series), moments * (series.max() + 1) / (self._groups.max() + 1))

    def follow_one_another(self, tag: str, value: str) -> bool:
        """Whether each of the tag's values has one block of rows, at its own level. A state comes back."""
        series = self._series(tag)
        return np.count_nonzero(np.diff(series)) == series.max() and self._levels_differ(series, value)

    def _levels_differ(self, series: np.ndarray, value: str) -> bool:
        """Whether some series' readings lie well apart from those of the one that came before it."""
        values, firsts = self._numbers.sampled(self._table[value]), np.unique(series, return_index=True)[1]
        order = np.argsort(firsts[series], kind="stable")
        blocks = np.split(values[order], starts := np.flatnonzero(np.diff(series[order])) + 1)
        blocks = [block[np.isfinite(block)] for block in blocks]
        low, high = np.array([np.quantile(b, [0.1, 0.9]) if len(b) >= 5 else [np.nan] * 2 for b in blocks]).T
        gaps, widths = np.maximum(low[1:] - high[:-1], low[:-1] - high[1:]), high - low
        return bool((self._follows[starts - 1] & (gaps > np.maximum(widths[1:], widths[:-1]) / 2)).any())

    def mixing(self, others: Sequence[str], value: str) -> str | None:
        """What to say if one of the `others` parts a tag's readings further, as a machine's name does."""
        *by, tag = self._within
        for name in filter(self.could_tag, others):
            if self.runs_side_by_side(name, value):
                return (
                    f"each {tag} has a series for every {name}, which --pivot would mix. Give --by "
                    f"{_quoted(*by, name)} for a forest each, or --exclude {_quoted(name)} if they are one"
                )
        return None

    def interval(self, tag: str) -> str | None:
        """The step of the fastest series, if the series overlap but each has times of its own."""
        if self._ticks is None or not len(self._table):
            return None
        moments, pairs = self._moments(series := self._series(tag))
        in_time = np.lexsort((self._ticks, self._groups))
        if pairs >= 1.5 * moments or pairs < 4 or (np.diff(series[in_time]) != 0).mean() < 0.25:
            return None
        order = np.lexsort((self._ticks, series))
        runs = np.split(self._ticks[order], np.flatnonzero(np.diff(series[order])) + 1)
        steps = [np.median(np.diff(times)) / 1e6 for run in runs if len(times := np.unique(run)) > 1]
        return f"{np.format_float_positional(min(steps), 3, fractional=False, trim='-')}s" if steps else None


def refuse_long_layout(table: pa.Table, roles: Mapping[str, Role], clock: Clock | None) -> None:
    """Stop, and name the flags, if a sample holds one reading a row of several sensors."""
    features = [name for name, role in roles.items() if role is Role.FEATURE]
    features = [name for name in features if not clock or name not in clock.columns] or features
    if len(features) > 5:
        return
    numbered = [name for name, role in roles.items() if role in (Role.FEATURE, Role.COUNTER)]
    tags = [name for name, role in roles.items() if role is Role.TEXT]
    tags += [name for name in numbered if words(name) & {"tag", "id"}]
    if not tags and len(features) < 2:
        return
    by = [name for name, role in roles.items() if role is Role.GROUP]
    sample = SeriesSample(table, clock, by)
    tags += [name for name in numbered if name not in tags and sample.all_read_at_each_time(name)]
    for tag in filter(sample.could_tag, sorted(tags, key=lambda name: not words(name) & _TAG_WORDS)):
        values = [name for name in features if name != tag]
        values = [name for name in values if not sample.is_constant_in_series(tag, name)] or values
        if len(values) > 1:  # The others may be a reading's quality.
            varied = [name for name in values if joint_codes(table, [name]).max() > 2]
            values = [name for name in values if fold(name).strip("_") in _VALUE_NAMES] or varied
        if len(values) != 1:
            continue
        named = words(tag) & _TAG_WORDS and (tag not in numbered or words(values[0]) & _VALUE_NAMES)
        if named or sample.runs_side_by_side(tag, values[0]) or sample.follow_one_another(tag, values[0]):
            every = sample.interval(tag)
            raise InputError(
                f"this looks like long layout, with the readings of every {tag} in one column. Give "
                f"--pivot {_quoted(tag, values[0])}{f' --every {every}' if every else ''} for one row per "
                f"time, --by {_quoted(*by, tag)} for a forest each, or --columns {_quoted(values[0])} to "
                "score it as it is"
            )


def _quoted(*names: str) -> str:
    """Names as one word for a shell."""
    word = shlex.quote(",".join(names))
    return word if word.startswith("'") else f"'{word}'"
