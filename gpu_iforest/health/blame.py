"""Which sensors an alert is blamed on, and which rows break a --limit.

An alert is blamed on every sensor that is past the limit of one of its charts, so chance alerts blame none.
A chart of several rows counts only after 8 alerts in a row. After 120, the sensor that is furthest past its
records is blamed too, if such a chart is past one. A gross reading is blamed whether or not it alerts.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from gpu_iforest.arrays import rows_at
from gpu_iforest.detectors import Detector
from gpu_iforest.health.attribution import MOST, reference_range
from gpu_iforest.health.charts import (
    CHUNK_CELLS,
    JUMP,
    LEVEL,
    LEVELS,
    LONG,
    LONG_LEVEL,
    LONG_MISS,
    MISS,
    MISSES,
    MOVEMENT,
    SEVERAL,
    SHORT,
    SHORT_LEVEL,
    SHORT_MISS,
    SINGLE,
    Charts,
    earlier,
    summed,
)
from gpu_iforest.pipeline.prepare import Runs
from gpu_iforest.pipeline.scorer import LOOKBACK, Scored, Scorer
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.names import Names
from gpu_iforest.tables.timing import DROPOUT_TIME

LASTING = 120  # alerts in a row
FENCED_SCORE = 0.85  # Every row outside an envelope's fence scores more.
SUDDEN = 5  # standard deviations from its own recent mean, beyond which a reading speaks for itself
MOST_DECIMALS = 8


class Trouble(IntEnum):
    HIGH = 0
    LOW = 1
    NOISY = 2
    STILL = 3
    LIMIT = 4


BLAME = np.dtype(
    [
        *((name, np.int32) for name in ("input", "group", "sensor", "trouble")),
        *((name, np.int64) for name in ("since", "time", "until", "row", "last_row", "unsure")),
        *((name, np.float64) for name in ("severity", "reading", "expected", "rounding")),
        *((name, np.bool_) for name in ("jump", "beyond", "resumed")),
    ]
)
"""The trouble began at `since`, was plain at `time`, and lasted `until`. For a limit, `sensor` is its number.

`jump` is a new one. `beyond` is outside the reference's range. `rounding` is a digit that explains it, or 0.
`resumed` is just after a stop or a gap, so that there is no telling whether it has jumped.
`row` and `last_row` are the places of `time` and `until`, which `with_counts` turns into counts of rows.
"""


def with_counts(blames: np.ndarray, block: Scored, unknown: np.ndarray) -> np.ndarray:
    """Count the scored rows of each blame's part up to it. Those with the context `unknown` are `unsure`."""
    start = block.parts.bounds[block.parts.run_at(blames["row"])]
    unscored, unsure = np.flatnonzero(np.isnan(block.scores)), np.flatnonzero(unknown)
    blames["unsure"] = unsure.searchsorted(blames["row"], "right") - unsure.searchsorted(start)
    for at in (blames["row"], blames["last_row"]):
        at += 1 - start - unscored.searchsorted(at, "right") + unscored.searchsorted(start)
    return blames


def together(step: np.ndarray | int) -> np.ndarray:
    """The time within which troubles are one: 32 rows, or six hours if that is less."""
    return np.maximum(np.minimum(LONG * step, DROPOUT_TIME), step)


class _Look(NamedTuple):
    """Places that get a close look. Each array has them last, after the charts and the features."""

    at: np.ndarray
    streaks: np.ndarray
    values: np.ndarray
    readings: np.ndarray
    gross: np.ndarray
    again: np.ndarray  # A chart of one row was past its limit in one of the two rows before.
    jumps: np.ndarray  # after a calm, in the level or in the miss


class _Blamed(NamedTuple):
    """Each array has the blames last."""

    look: _Look
    feature: np.ndarray
    past: np.ndarray  # whether each chart is past its limit
    odd: np.ndarray  # each chart over its record
    began: np.ndarray  # rows ago


class Blamer:
    """Finds a block's blames, in time order within each group."""

    def __init__(self, scorer: Scorer) -> None:
        each = zip(scorer.detectors, scorer.model.references, scorer.paces.step.tolist(), strict=True)
        self._charts = [Charts(*parts) for parts in each]
        first, states = scorer.detectors[0], scorer.schema.state_features
        fenced = first.splits_readings and first.forest.envelope is not None
        self._gross_alerts = fenced and scorer.thresholds.max() < FENCED_SCORE
        self._sensors = (
            states.credited(np.eye(states.width)).argmax(axis=1) if states else np.arange(states.width)
        )

    def blames(self, block: Scored) -> np.ndarray:
        streaks, found = np.zeros(len(block.alerts), np.int64), [np.empty(0, BLAME)]
        streaks[block.alerting] = block.streaks
        with np.errstate(all="ignore"):
            at = block.alerting if self._gross_alerts else np.flatnonzero(block.alerts | self._gross(block))
            chance = (streaks[at] > 0) & (streaks[at] < SHORT)
            if chance.sum() * LONG < len(streaks):  # Where they are dense, drawing the charts is as quick.
                chance[chance] = ~self._stand_out(block, at[chance])
                at = at[~chance]
            for charts, span in self._by_group(block, at):
                looks = [_look(block, charts, part, streaks[part]) for part in _chunks(at[span], charts)]
                look = _Look(*(np.concatenate(each, axis=-1) for each in zip(*looks, strict=True)))
                if len(look.at):
                    found.append(self._told(block, charts, _blamed(charts, look)))
        return np.concatenate(found)

    def _stand_out(self, block: Scored, at: np.ndarray) -> np.ndarray:
        """Whether a chart of one row may be past its limit, which spares most chance alerts the rest."""
        rows = _latest_rows(block, at, LONG + 1)
        readings = rows_at(block.features, rows.ravel()).T.reshape(block.features.shape[1], *rows.shape)
        now, recent = readings[..., 0].T, readings[..., 1:].mean(axis=-1, dtype=float).T
        found = np.isnan(recent) & ~np.isnan(now)
        for charts, span in self._by_group(block, at):
            scaled, filled = charts.scaled(now[span])
            jumps = scaled - ((recent[span] - charts.median) * charts.scale).T
            values = np.array([scaled, charts.misses(filled, np.empty_like(filled)), jumps])
            found[span] |= _outside(values, charts.limits[:, SINGLE]).any(axis=0).T
            found[span] |= charts.gross[0].outside(now[span])
        return found.any(axis=1)

    def _by_group(self, block: Scored, at: np.ndarray) -> list[tuple[Charts, slice]]:
        runs = Runs.of(block.runs.groups[block.runs.run_at(at)])
        return [(self._charts[group], span) for group, span in runs.slices()]

    def _gross(self, block: Scored) -> np.ndarray:
        """The places with a gross reading. Trees alone score one like a reading at the edge of the data."""
        found = np.empty(len(block.alerts), bool)
        for run in block.series(0):
            far, whole = self._charts[run.group].gross
            found[run.span] = (far.outside(run.rows) | whole.outside(run.rows)).any(axis=1)
        return found

    def _told(self, block: Scored, charts: Charts, blamed: _Blamed) -> np.ndarray:
        """Tell each blame by its miss if it has one, else by its level, unless it has only jumped."""
        look, feature, past, odd, began = blamed
        detector, values, found = charts.detector, look.values, block.table(BLAME, look.at)
        scale, median, each = charts.scale[feature], detector.usual[1, feature], np.arange(len(feature))
        seen = look.readings.astype(np.float64)
        low, high = reference_range(detector)[:, feature]
        jumped = past[JUMP] & ~past[:MOVEMENT].any(axis=0)
        off = values[np.select([jumped, (odd[MISSES] > 1).any(axis=0)], [JUMP, MISS], LEVEL), each]
        expected = median + (values[LEVEL] - off) / scale
        known = np.clip(expected, low, high)  # Another sensor's fault may make a wild prediction.
        known = np.where((known != expected) & (odd[LEVEL] > 1), median, known)
        expected = np.where(jumped | (known == seen), expected, known)
        sigmas = charts.deviations[:, feature] * scale
        severity = np.fmax(*_severity(values[[LEVEL, MISS]], values[[SHORT_LEVEL, SHORT_MISS]], sigmas))
        severity = np.fmax(severity, jumped * np.abs(off) / charts.records[2, JUMP, feature])
        severity *= np.fmax(np.abs(seen - median) * scale / charts.furthest[feature], 1)  # beyond the charts
        found["sensor"], found["trouble"], found["jump"] = self._sensors[feature], seen < expected, look.jumps
        found["beyond"], found["resumed"] = (seen < low) | (seen > high), np.isnan(values[JUMP])
        found["time"] = found["until"] = block.times[look.at]
        found["row"] = found["last_row"] = look.at
        found["since"] = found["time"] - began * charts.step

        rows, unit = block.measured[look.at], 1 / scale
        reading = rows[each, found["sensor"]]
        if detector.context:
            found["resumed"] |= detector.context.unknown(rows) & np.isin(feature, detector.context.followers)
            own = detector.context.readings(rows, expected[:, None])[each, feature]
            expected, unit = own, unit * np.abs((reading - own) / (seen - expected))
        found["rounding"] = _rounding(block, detector, look.at, feature, np.abs(reading - expected))

        usual, moves = charts.movement[feature], (odd[MOVEMENT] > 1) & ~look.jumps & ~look.gross
        moved = np.square(values[MOVEMENT] + usual)
        still = moves & (values[MOVEMENT] < 0)
        noisy = moves & ~still & (odd[MOVEMENT] > odd[[LONG_LEVEL, LONG_MISS]].max(axis=0))
        found["trouble"][still], found["trouble"][noisy] = Trouble.STILL, Trouble.NOISY
        found["reading"] = np.where(still | noisy, moved * unit, reading)
        found["expected"] = np.where(still | noisy, np.square(usual) * unit, expected)
        severity = np.select([still, noisy], [odd[MOVEMENT] * SUDDEN, moved / sigmas[0]], severity)
        found["severity"] = np.minimum(np.nan_to_num(severity), MOST)
        return found


def _chunks(at: np.ndarray, charts: Charts) -> list[np.ndarray]:
    """Some places, a few at a time, so that the charts of their pasts stay in the cache."""
    rows = np.cumsum(np.minimum(np.diff(at, prepend=0), LOOKBACK))
    chunks = rows // max(CHUNK_CELLS // len(charts.scale), 8 * LOOKBACK)
    return np.split(at, np.flatnonzero(np.diff(chunks)) + 1)


def _look(block: Scored, charts: Charts, at: np.ndarray, streaks: np.ndarray) -> _Look:
    """Draw the charts up to some places, and keep those where one is past its limit.

    In a long run of alerts, it keeps every 32nd row, and each at which a chart newly passes or a miss slips.
    """
    rows, places, _ = block.with_pasts(at, LOOKBACK)
    readings, (far, whole) = rows_at(block.features, rows), charts.gross
    readings[rows < 0] = np.nan
    values, gross = charts.of(readings, block.fresh[rows] & (rows >= 0)), far.outside(readings).T
    over = _outside(values, charts.limits)
    again = earlier(summed(over[SINGLE].any(axis=0), 1, 2), 1, False)
    for chart in SINGLE:
        if (over[chart] > again).any():
            over[chart] &= again | _outside(values[chart], charts.lone_limits[:, chart])
    jumped = over[JUMP].copy()
    if jumped.any():  # For 32 rows after a spike, ordinary readings lie far from their recent mean.
        nearer = np.abs(values[LEVEL]) < np.abs(values[LEVEL] - values[JUMP])
        jumped &= ~(earlier(over[LONG_LEVEL], 1, False) & ~over[LEVEL] & nearer)
    slips = values[MISS] - earlier(values[LONG_MISS], 1, np.nan)  # A related sensor's drift cancels out.
    slipped = _outside(slips, charts.lone_limits[:, MISS])
    beats = np.where(block.fresh[rows], np.abs(block.apart[rows]) // charts.step, 1)
    calm = np.cumsum(np.clip(beats, 1, LONG)), together(charts.step) // charts.step
    jumped |= slipped & over[MISS]
    jumps = _after_calm(jumped, *calm) | _after_calm(jumped | gross, *calm) | _after_calm(slipped, *calm)

    changing = over[over.any(axis=-1) & ~over.all(axis=-1)]
    new = (changing & ~earlier(summed(changing, 1, LONG), 1, False)).any(axis=0)
    new |= (jumps | _outside(slips, charts.limits[:, MISS])).any(axis=0)
    since = block.steps[at]  # It is negative if unknown, or if the clock went back.
    due = (streaks <= LASTING) | (since < 0) | (block.times[at] % (LONG * charts.step) < since) | new[places]
    gross[:, places[streaks == 0]] |= whole.outside(readings[places[streaks == 0]]).T
    odd = over.any(axis=1)
    single, several = odd[SINGLE].any(axis=0) | gross.any(axis=0), odd[SEVERAL].any(axis=0)
    kept = due & (single[places] | several[places] & (streaks >= SHORT) | (streaks >= LASTING))
    evidence = values, readings.T, gross, again, jumps
    return _Look(at[kept], streaks[kept], *(each.take(places[kept], axis=-1) for each in evidence))


def _blamed(charts: Charts, look: _Look) -> _Blamed:
    values, streaks = look.values, look.streaks
    charts.misses(values[LEVELS].astype(np.float64), values[MISSES])  # Float32 sums vary with the batch.
    slips = np.zeros_like(values[MISSES])
    slips[0] = values[MISS] - values[LONG_MISS]
    values[MISSES], slips = _own_misses(charts, values[MISSES]), _own_misses(charts, slips)[0]
    unread = np.isnan(look.readings)  # Such a sensor's last readings still explain the alerts.
    values[:, unread & np.isnan(values[JUMP])] = values[JUMP, unread] = np.nan
    agreed = ~_outside(values[LONG_MISS] - values[MISS] / LONG, charts.records[:, LONG_MISS])  # until now
    # A sensor that has long been off is no witness of another's level, but still is of a sudden slip.
    slipped = _outside(slips, charts.lone_limits[:, MISS]) & look.jumps & agreed & ~agreed.all(axis=0)
    values[MISS] = np.where(slipped, slips, values[MISS] * (~slipped.any(axis=0) | ~agreed))

    past, recent = _outside(values, charts.limits), values[LEVEL] - values[JUMP]
    was_odd = _outside(recent, charts.records[:, LONG_LEVEL])
    recovers = was_odd & (np.abs(values[LEVEL]) < np.abs(recent)) & ~past[LEVEL] & ~look.gross
    values[JUMP, recovers] = past[JUMP, recovers] = 0
    odd = _ratios(values, charts.records)
    oddest = odd.max(axis=0)  # Just after a recovery, the alerts that go on are still that sensor's.
    for means in (LEVELS, MISSES):  # They only remember a trouble once the latest rows are within half.
        lasts = ~(values[means][:-1] / values[means][1:] < 0.5)
        lasts[1] &= lasts[0]
        past[means][1:] &= lasts
        odd[means][1:] *= lasts
    alone = _outside(values, charts.lone_limits)
    past[SINGLE] &= look.again | alone[SINGLE]
    past[SEVERAL] &= streaks >= SHORT
    lasting = (streaks >= LASTING) & (odd[SEVERAL].max(axis=0) > (charts.reference.records is not None))
    blamed = look.gross | (streaks > 0) & past.any(axis=0) | lasting & (oddest == oddest.max(axis=0))

    moved = np.square(values[MOVEMENT] + charts.movement[:, None])
    noise = (odd[MOVEMENT] > 1) & (values[MOVEMENT] > 0) & (np.abs(values[JUMP]) < SUDDEN * moved)
    look.jumps[...] &= (past[JUMP] | agreed & alone[MISS]) & ~noise | look.gross & ~was_odd
    row, feature = np.nonzero((blamed & ~unread).T)
    each = _Look(look.at[row], streaks[row], *(each[..., feature, row] for each in look[2:]))
    # A jump that needs two rows began at the first.
    confirmed = ~(each.gross | alone[:, feature, row][SINGLE].any(axis=0))
    began = np.where(each.jumps, confirmed, np.maximum(each.streaks - 1, 0) * (each.streaks <= LASTING))
    return _Blamed(each, feature, past[:, feature, row], odd[:, feature, row], began)


def _rounding(
    block: Scored, detector: Detector, at: np.ndarray, feature: np.ndarray, off: np.ndarray
) -> np.ndarray:
    """The coarsest digit, coarser than the reference's, that explains why readings are so far `off`, or 0."""
    found, finest = np.zeros(len(at)), detector.limits.resolution[feature] if detector.limits else 0 * off
    for digit in 10.0 ** np.arange(-MOST_DECIMALS, 1):
        if len(near := np.flatnonzero((digit > 2 * finest) & (finest > 0) & (off <= digit))):
            own = block.features[_latest_rows(block, at[near], LONG), feature[near, None]]
            # A sensor that is stuck on a round number isn't rounded, unless all the others are round too.
            moves = _are_whole(own / digit) & (np.ptp(own, axis=1) > 0)
            found[near[moves | _are_whole(block.measured[at[near]] / digit)]] = digit
    return found


def _are_whole(rows: np.ndarray) -> np.ndarray:
    return ~(np.abs(rows - np.rint(rows)) > 1e-6 * np.abs(rows)).any(axis=1)


def _ratios(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Each chart over its bound on that side, or 0."""
    return np.fmax(np.fmax(values / bounds[1, ..., None], values / -bounds[0, ..., None]), 0)


def _outside(values: np.ndarray, bounds: np.ndarray) -> Any:
    return (values > bounds[1, ..., None]) | (values < -bounds[0, ..., None])


def _latest_rows(block: Scored, at: np.ndarray, count: int) -> np.ndarray:
    """(places, count): the rows of `block.features` up to each place, latest first."""
    run = block.runs.run_at(at)
    return np.maximum((at + block.shifts[run])[:, None] - np.arange(count), block.extended.bounds[run, None])


def _after_calm(jumps: np.ndarray, clock: np.ndarray, calm: int) -> np.ndarray:
    """Of (features, rows) `jumps`, those that follow none of their sensor within `calm` on the `clock`."""
    edges = np.flatnonzero(jumps.ravel() != earlier(jumps.ravel(), 1, False))  # of runs, by turns
    feature, row = np.divmod(edges, len(clock))
    found, times = np.zeros(jumps.shape, bool), feature * clock[-1] + clock[row]
    found[feature[::2], row[::2]] = (times - earlier(times, 1, -LOOKBACK))[::2] >= calm
    return found


def _own_misses(charts: Charts, misses: np.ndarray) -> np.ndarray:
    """(3, features, rows): each sensor's own misses, and 0 for those that another's fault causes.

    The sensor that misses most is put back where the others expect it, until none is past its record.
    Those put back before move with it, so that they stay where the rest expect them.
    """
    own, rows = np.zeros_like(misses), np.arange(misses.shape[-1])
    weights = np.sqrt([1, SHORT, LONG])[:, None, None] / (charts.deviations[1] * charts.scale)[:, None]
    pulls: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(SHORT * bool(charts.relations)):
        odd = _outside(misses, charts.records[:, MISSES]).any(axis=0)
        if not len(some := np.flatnonzero(odd.any(axis=0))):
            break
        rows, misses, odd, each = rows[some], misses[..., some], odd[:, some], np.arange(len(some))
        worst = np.where(odd, np.fmax.reduce(np.abs(misses) * weights.astype("f")), 0).argmax(axis=0)
        moved, own[:, worst, rows] = np.zeros((2, *odd.shape), np.float32), misses[:, worst, each]
        moved[0, worst, each] = 1
        pull = np.subtract(*charts.misses(moved, np.empty_like(moved)))
        for at, old in (pulls := [(at[some], old[:, some]) for at, old in pulls]):
            pull -= old * pull[at, each]
        pulls.append((worst, pull / pull[worst, each]))
        misses = misses - pulls[-1][1] * own[:, None, worst, rows]
    return own


def _severity(now: np.ndarray, mean: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """In standard deviations. It is no more than the recent mean unless sudden, so noise adds nothing."""
    steady = np.abs(now - mean) < SUDDEN * sigma
    return np.where(steady, np.clip(now * np.sign(mean), 0, np.abs(mean)), np.abs(now)) / sigma


class Limits:
    """The conditions of --limit, each of which is a fault where a row that isn't left out meets it."""

    def __init__(self, scorer: Scorer, written: Sequence[str]) -> None:
        self._scorer, self.written = scorer, list(filter(None, written))
        self.conditions = [Condition.of(each, "--limit") for each in self.written]
        sensors = Names(scorer.schema.sensors)
        self.columns = [sensors.get(each.column) or each.column for each in self.conditions]

    def blames(self, block: Scored) -> Iterator[np.ndarray]:
        """One for each spell of rows that meet a condition, with its most extreme reading."""
        for number, condition in enumerate(self.conditions if len(block.times) else ()):
            each = [batch.source.meeting(condition, batch) for _, batch in block.readings.batches]
            met, readings = np.hstack(each)
            at = np.flatnonzero((block.runs.gathered(met) > 0) & ~block.skipped)
            if not len(at):
                continue
            part, times, readings = block.parts.run_at(at), block.times[at], block.runs.gathered(readings)[at]
            apart = np.abs(np.diff(times)) > together(self._scorer.paces.step)[block.parts.groups[part[1:]]]
            starts = np.flatnonzero(np.r_[True, apart | (np.diff(part) > 0)])
            found = block.table(BLAME, at[starts])
            found["sensor"], found["trouble"] = number, Trouble.LIMIT
            found["since"] = found["time"] = times[starts]
            found["until"] = np.maximum.reduceat(times, starts)
            found["row"], found["last_row"] = at[starts], np.maximum.reduceat(at, starts)
            found["reading"] = (np.fmin if "<" in condition.sign else np.fmax).reduceat(readings, starts)
            found["expected"] = np.nan if condition.number is None else condition.number
            found["severity"] = np.nan_to_num(np.abs(found["reading"] - found["expected"]))
            yield found
