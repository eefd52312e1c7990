"""Which sensors an alert is blamed on, and which rows break a --limit.

An alert is blamed on every sensor that is past the limit of one of its charts, so chance alerts blame none.
A chart of several rows counts only after 8 alerts in a row. After 120, the sensor that is furthest past its
records is blamed too, if such a chart is past one. A gross reading is blamed whether or not it alerts.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np

from gpu_iforest.arrays import rows_at
from gpu_iforest.health.charts import (
    CHUNK_CELLS,
    JUMP,
    LEVELS,
    LONG,
    MISSES,
    MOVEMENT,
    SEVERAL,
    SHORT,
    SINGLE,
    Charts,
    drawn,
    earlier,
    summed,
)
from gpu_iforest.pipeline.pace import DROPOUT_TIME
from gpu_iforest.pipeline.prepare import Runs
from gpu_iforest.pipeline.scorer import LOOKBACK, Scored, Scorer
from gpu_iforest.review.severity import MOST, reference_range
from gpu_iforest.tables import Batch, texts
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.names import Names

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
        *((name, np.int64) for name in ("since", "time", "until")),
        *((name, np.float64) for name in ("severity", "reading", "expected", "rounding")),
        *((name, np.bool_) for name in ("jump", "beyond", "resumed")),
    ]
)
"""The trouble began at `since`, was plain at `time`, and lasted `until`. For a limit, `sensor` is its number.

`jump` is a new one. `beyond` is outside the reference's range. `rounding` is a digit that explains it, or 0.
`resumed` is just after a stop, so that there is no telling whether it has jumped.
"""


def together(step: np.ndarray) -> np.ndarray:
    """The time within which troubles are one: 32 rows, or six hours if that is less."""
    return np.maximum(np.minimum(LONG * step, DROPOUT_TIME), step)


class Blamer:
    """Finds a block's blames, in time order within each group."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._steps = scorer, scorer.paces.step
        each = zip(scorer.detectors, scorer.model.references, self._steps.tolist(), strict=True)
        self._charts = [Charts(*parts) for parts in each]
        first, states = scorer.detectors[0], scorer.schema.state_features
        fenced = first.splits_readings and first.forest.envelope is not None
        self._gross_alerts = fenced and scorer.thresholds.max() < FENCED_SCORE
        self._sensors = (
            states.credited(np.eye(states.width)).argmax(axis=1) if states else np.arange(states.width)
        )

    def blames(self, block: Scored) -> np.ndarray:
        streaks = np.zeros(len(block.alerts), np.int64)
        streaks[block.alerting] = block.streaks
        with np.errstate(all="ignore"):
            at = block.alerting if self._gross_alerts else np.flatnonzero(block.alerts | self._gross(block))
            rows = np.cumsum(np.minimum(np.diff(at, prepend=0), LOOKBACK))
            chunks = np.flatnonzero(np.diff(rows // max(CHUNK_CELLS // len(self._sensors), 8 * LOOKBACK))) + 1
            screened = [
                self._screened(block, part, streaks[part]) for part in np.split(at, chunks) if len(at)
            ]
            found = [np.empty(0, BLAME)]
            if screened:
                at, *evidence = (np.concatenate(each, axis=-1) for each in zip(*screened, strict=True))
                for group, span in Runs.of(block.runs.groups[block.runs.run_at(at)]).slices():
                    own = (each[..., span] for each in evidence)
                    found.append(self._blamed(block, self._charts[group], at[span], streaks[at[span]], *own))
        return np.concatenate(found)

    def _gross(self, block: Scored) -> np.ndarray:
        """The places with a gross reading. Trees alone score one like a reading at the edge of the data."""
        found = np.empty(len(block.alerts), bool)
        for run in block.series(0):
            far, whole = self._charts[run.group].gross
            found[run.span] = (far.outside(run.rows) | whole.outside(run.rows)).any(axis=1)
        return found

    def _screened(self, block: Scored, at: np.ndarray, streaks: np.ndarray) -> tuple[np.ndarray, ...]:
        """Of some places, those that need a closer look, with their charts, gross readings and new jumps.

        In a long run of alerts, that is every 32nd row and each at which a chart newly passes its limit,
        or a miss slips that far from its recent mean.
        """
        rows, places, groups = block.with_pasts(at, LOOKBACK)
        readings = rows_at(block.features, rows)
        readings[rows < 0] = np.nan
        spans = [(self._charts[group], span) for group, span in Runs.of(groups).slices()]
        pairs = [charts.scaled(readings[span]) for charts, span in spans]
        scaled, filled = pairs[0] if len(pairs) == 1 else map(np.hstack, zip(*pairs, strict=True))
        values = drawn(scaled, filled, block.fresh[rows] & (rows >= 0))
        over = np.empty((len(values) + 1, *scaled.shape), bool)
        unalerted, slips, further = np.zeros(len(rows), bool), np.empty_like(over[:2]), over[SINGLE]
        unalerted[places] = streaks == 0
        for charts, span in spans:
            own, (far, whole) = values[..., span], charts.gross
            charts.misses(own[LEVELS], own[MISSES])
            if charts.reference.movement is not None:
                own[MOVEMENT] -= charts.reference.movement[:, None]
            over[:-1, :, span] = _outside(own, charts.limits)
            further[..., span] = [_outside(own[c], charts.lone_limits[:, k]) for k, c in enumerate(SINGLE)]
            slip = own[3] - earlier(own[5], 1, np.nan)  # A related sensor's drift makes no difference to it.
            slips[..., span] = _outside(slip, np.stack([charts.limits[:, 3], charts.lone_limits[:, 1]], 1))
            over[-1, :, span] = far.outside(readings[span]).T
            if not self._gross_alerts:
                over[-1, :, span] |= whole.outside(readings[span]).T & unalerted[span]
        again = earlier(summed(np.logical_or.reduce(over[SINGLE]), 1, 2), 1, False)  # two rows in three
        over[SINGLE] &= again | further
        steps = self._steps[groups[places]]
        lasting = streaks >= LASTING
        if not (lasting.any() or over.any()):
            return at[:0], values[..., :0], *over[:3, :, :0]
        new, changing = np.zeros_like(over), over.any(axis=-1) & ~over.all(axis=-1)
        new[changing] = over[changing] & ~earlier(summed(over[changing], 1, LONG), 1, False)
        since = block.steps[at]  # It is negative if unknown, or if the clock went back.
        due = (streaks <= LASTING) | (since < 0) | (block.times[at] % (LONG * steps) < since)
        within = (together(self._steps) // self._steps)[groups[places]]
        jumped = _without_echoes(values, over) | slips[1] & over[3]
        beats = np.where(block.fresh[rows], np.abs(block.apart[rows]) // self._steps[groups], 1)
        calm = places, within, np.cumsum(np.clip(beats, 1, LONG))
        jumps = _new_jumps(jumped, *calm) | _new_jumps(jumped | over[-1], *calm) | _new_jumps(slips[1], *calm)
        new[3] |= slips[0]
        due |= np.take(new.any(axis=(0, 1)), places) | jumps.any(axis=0)
        due &= lasting | np.take(over.any(axis=(0, 1)), places)
        kept = places[due]
        return at[due], values[..., kept], over[-1][:, kept], jumps[:, due], again[:, kept]

    def _blamed(
        self,
        block: Scored,
        charts: Charts,
        at: np.ndarray,
        streaks: np.ndarray,
        values: np.ndarray,
        gross: np.ndarray,
        jumps: np.ndarray,
        again: np.ndarray,
    ) -> np.ndarray:
        """The blames of some of one group's places, from their (CHARTS, features, places) charts."""
        readings = block.features[at + block.shifts[block.runs.run_at(at)]].T
        charts.misses(values[LEVELS].astype(np.float64), values[MISSES])  # Float32 sums vary with the batch.
        values[:, np.isnan(readings)] = np.nan
        slips = np.zeros_like(values[MISSES])
        slips[0] = values[3] - values[5]
        values[MISSES], slips = _own_misses(charts, values[MISSES]), _own_misses(charts, slips)[0]
        agreed = ~_outside(values[5] - values[3] / LONG, charts.records[:, 5])  # with the others, until now
        # A sensor that has long been off is no witness of another's level, but still is of a sudden slip.
        slipped = _outside(slips, charts.lone_limits[:, 1]) & jumps & agreed & ~agreed.all(axis=0)
        values[3] = np.where(slipped, slips, values[3] * (~slipped.any(axis=0) | ~agreed))
        past, odd = (_ratios(values, bounds) for bounds in (charts.limits, charts.records))
        oddest = odd.max(axis=0)  # Just after a recovery, the alerts that go on are still that sensor's.
        for means in (LEVELS, MISSES):  # They only remember a trouble once the latest rows are within half.
            gone = values[means][:-1] / values[means][1:] < 0.5
            gone[1] |= gone[0]
            past[means][1:] *= ~gone
            odd[means][1:] *= ~gone
        past[SEVERAL] *= streaks >= SHORT
        past[SINGLE] *= again | (alone := _outside(values[SINGLE], charts.lone_limits))
        recent = values[0] - values[JUMP]
        was_odd = _ratios(recent[None], charts.records[:, 2:3])[0] > 1
        recovers = was_odd & (np.abs(values[0]) < np.abs(recent)) & (past[0] <= 1) & ~gross
        past[JUMP, recovers] = odd[JUMP, recovers] = 0
        noisy = (odd[MOVEMENT] > 1) & (values[MOVEMENT] > 0)
        usual = np.zeros(len(gross)) if charts.reference.movement is None else charts.reference.movement
        moved = np.square(values[MOVEMENT] + usual[:, None])
        noise = noisy & (np.abs(values[JUMP]) < SUDDEN * moved)  # An earlier spike makes too little of it.
        jumps &= ((past[JUMP] > 1) | agreed & alone[1]) & ~noise | gross & ~was_odd
        noisy &= ~gross
        lasting = streaks >= max(LASTING, min(charts.detector.calibration.run, LASTING + SHORT))
        lasting = lasting & (odd[SEVERAL].max(axis=0) > (charts.reference.records is not None))
        leading = lasting & (oddest == oddest.max(axis=0))
        row, feature = np.nonzero((gross | (streaks > 0) & (past.max(axis=0) > 1) | leading).T)
        values, past, odd = (each[:, feature, row] for each in (values, past, odd))
        gross, jumps, noisy, moved = (each[feature, row] for each in (gross, jumps, noisy, moved))

        # Each blame is told by its miss if it has one, else by its level, unless it has only jumped.
        scale, sigmas = charts.scale[feature], (charts.deviations * charts.scale)[:, feature]
        level, miss = (
            _severity(values[chart][0], values[chart][1], sigma)
            for chart, sigma in zip((LEVELS, MISSES), sigmas, strict=True)
        )
        jumped = (past[JUMP] > 1) & (past[:MOVEMENT].max(axis=0) <= 1)
        off = np.where(jumped, values[JUMP], np.where(odd[MISSES].max(axis=0) > 1, values[3], values[0]))
        found, places = block.table(BLAME, at[row]), at[row]
        seen = readings[feature, row].astype(np.float64)
        low, high = reference_range(charts.detector)[:, feature]
        expected = charts.detector.usual[1, feature] + (values[0] - off) / scale
        known = np.clip(expected, low, high)  # Another sensor's fault may make a wild prediction.
        known = np.where((known != expected) & (odd[0] > 1), charts.detector.usual[1, feature], known)
        expected = np.where(jumped | (known == seen), expected, known)
        found["beyond"], found["resumed"] = (seen < low) | (seen > high), np.isnan(values[JUMP])
        leap = np.where(jumped, np.abs(off) / charts.records[2, JUMP, feature], 0)
        uncharted = np.abs(seen - charts.detector.usual[1, feature]) * scale / charts.furthest[feature]
        found["severity"] = np.fmax.reduce([level, miss, leap]) * np.fmax(uncharted, 1)
        found["sensor"], found["trouble"], found["jump"] = self._sensors[feature], seen < expected, jumps
        self._in_own_units(found, block, charts, places, feature, expected)
        if charts.reference.movement is not None:
            still = (odd[MOVEMENT] > 1) & (values[MOVEMENT] < 0) & ~gross
            moves = (still | noisy & (odd[[2, 5]].max(axis=0) < odd[MOVEMENT])) & ~jumps
            spread = (
                np.abs(found["reading"] - found["expected"]) / np.abs(seen - expected)
                if charts.detector.context
                else 1
            )
            found["trouble"][moves] = np.where(still, Trouble.STILL, Trouble.NOISY)[moves]
            found["expected"][moves] = (np.square(usual[feature]) / scale * spread)[moves]
            found["reading"][moves] = (moved / scale * spread)[moves]
            found["severity"][moves] = np.where(still, odd[MOVEMENT] * SUDDEN, moved / sigmas[0])[moves]
        found["severity"] = np.minimum(np.nan_to_num(found["severity"]), MOST)
        second = jumps & ~(gross | alone[:, feature, row].any(axis=0))
        ago = np.where(jumps | (streaks[row] > LASTING), 1 + second, np.maximum(streaks[row], 1))
        found["time"] = found["until"] = block.times[places]
        found["since"] = found["time"] - (ago - 1) * charts.step
        return found

    def _in_own_units(
        self,
        found: np.ndarray,
        block: Scored,
        charts: Charts,
        places: np.ndarray,
        feature: np.ndarray,
        expected: np.ndarray,
    ) -> None:
        """Fill in what each blamed sensor read, and what was expected of it, as its user knows it."""
        detector, rows, each = charts.detector, block.measured[places], np.arange(len(places))
        if detector.context:
            expected = detector.context.readings(rows, expected[:, None])[each, feature]
        found["reading"], found["expected"] = rows[each, self._sensors[feature]], expected
        if not detector.limits:
            return
        digits = 10.0 ** -np.arange(MOST_DECIMALS + 1)
        finest, off = detector.limits.resolution[feature], np.abs(found["reading"] - expected)
        run = block.runs.run_at(places)
        for digit in digits[(digits > 2 * finest.min(initial=1)) & (digits >= off.min(initial=2))][::-1]:
            near = np.flatnonzero((digit > 2 * finest) & (finest > 0) & (off <= digit))
            before = (places + block.shifts[run])[near, None] - np.arange(LONG)
            own = block.features[
                np.maximum(before, block.extended.bounds[run[near], None]), feature[near, None]
            ]
            # A sensor that is stuck on a round number isn't rounded, unless all the others are round too.
            rounded = _are_whole(rows[near] / digit) | _are_whole(own / digit) & (np.ptp(own, axis=1) > 0)
            found["rounding"][near[rounded]] = digit


def _are_whole(rows: np.ndarray) -> np.ndarray:
    return ~(np.abs(rows - np.rint(rows)) > 1e-6 * np.abs(rows)).any(axis=1)


def _ratios(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Each chart over its bound on that side, or 0."""
    return np.fmax(np.fmax(values / bounds[1, ..., None], values / -bounds[0, ..., None]), 0)


def _outside(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return (values > bounds[1, ..., None]) | (values < -bounds[0, ..., None])


def _without_echoes(values: np.ndarray, over: np.ndarray) -> np.ndarray:
    """The jumps, less the ordinary readings that lie far from their recent mean for 32 rows after a spike."""
    if not over[JUMP].any():
        return over[JUMP].copy()
    nearer = np.abs(values[0]) < np.abs(values[0] - values[JUMP])
    return over[JUMP] & ~(earlier(over[2], 1, False) & ~over[0] & nearer)


def _new_jumps(jumps: np.ndarray, places: np.ndarray, rows: np.ndarray, clock: np.ndarray) -> np.ndarray:
    """(features, places): the jumps that follow none of the same sensor within so many `rows`.

    The `clock` counts the rows, and those that a gap in time would have held.
    """
    edges = np.flatnonzero(jumps.ravel() != earlier(jumps.ravel(), 1, False))  # of runs, by turns
    feature, row = np.divmod(edges, jumps.shape[1])
    times = feature * clock[-1] + clock[row]
    found, calm = np.zeros((len(jumps), len(places)), bool), (times - earlier(times, 1, -LOOKBACK))[::2]
    feature, row = feature[::2], row[::2]
    at = np.minimum(np.searchsorted(places, row), len(places) - 1)
    new = (places[at] == row) & (calm >= rows[at])
    found[feature[new], at[new]] = True
    return found


def _own_misses(charts: Charts, misses: np.ndarray) -> np.ndarray:
    """(3, features, rows): each sensor's own misses, and 0 for those that another's fault causes.

    The sensor that misses most is put back where the others expect it, until none is past its record.
    Those put back before move with it, so that they stay where the rest expect them.
    """
    own, rows = np.zeros_like(misses), np.arange(misses.shape[-1])
    pulls: list[tuple[np.ndarray, np.ndarray]] = []
    sigmas, records = (charts.deviations[1] * charts.scale)[:, None], charts.records[:, MISSES]
    for _ in range(SHORT * bool(charts.relations)):
        odd = np.logical_or.reduce(_outside(misses, records))
        if not len(some := np.flatnonzero(odd.any(axis=0))):
            break
        rows, misses, odd = rows[some], misses[..., some], odd[:, some]
        weight = np.abs(misses) * np.sqrt(np.array([1, SHORT, LONG], np.float32))[:, None, None] / sigmas
        worst, each = np.where(odd, np.fmax.reduce(weight), 0).argmax(axis=0), np.arange(len(rows))
        own[:, worst, rows] = misses[:, worst, each]
        moved = np.zeros((2, *odd.shape), np.float32)
        moved[0, worst, each] = 1
        pull, pulls = (
            np.subtract(*charts.misses(moved, np.empty_like(moved))),
            [(at[some], old[:, some]) for at, old in pulls],
        )
        for at, old in pulls:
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
        self._sensors = Names(scorer.schema.sensors)
        self.columns = [self._sensors.get(each.column) or each.column for each in self.conditions]

    def blames(self, block: Scored) -> Iterator[np.ndarray]:
        """One for each spell of rows that meet a condition, with its most extreme reading."""
        for number, condition in enumerate(self.conditions if len(block.times) else ()):
            met, readings = np.hstack([self._met(condition, batch) for _, batch in block.readings.batches])
            at = np.flatnonzero((block.runs.gathered(met) > 0) & ~block.skipped)
            if not len(at):
                continue
            part, times, readings = block.parts.run_at(at), block.times[at], block.runs.gathered(readings)[at]
            apart = np.abs(np.diff(times)) > together(self._scorer.paces.step)[block.parts.groups[part[1:]]]
            starts = np.flatnonzero(np.r_[True, apart | (np.diff(part) > 0)])
            found = block.table(BLAME, at[starts])
            found["sensor"], found["trouble"], found["jump"] = number, Trouble.LIMIT, True
            found["since"] = found["time"] = times[starts]
            found["until"] = np.maximum.reduceat(times, starts)
            found["reading"] = (np.fmin if "<" in condition.sign else np.fmax).reduceat(readings, starts)
            found["expected"] = np.nan if condition.number is None else condition.number
            found["severity"] = np.nan_to_num(np.abs(found["reading"] - found["expected"]))
            yield found

    def _met(self, condition: Condition, batch: Batch) -> np.ndarray:
        """(2, rows): whether each row meets the condition, and its reading or NaN."""
        schema, unread = self._scorer.schema, np.full(len(batch), np.nan)
        if (sensor := self._sensors.get(condition.column)) is None:
            names = Names([*schema.sensors, *batch.table.column_names])
            cells = batch.table[names.find(condition.column, "--limit")]
            numbers = NumberFormat().settled_by([cells])
            return np.stack(
                [
                    condition.met_by(cells, numbers),
                    numbers.sampled(cells) if condition.number is not None else unread,
                ]
            )
        readings = batch.features[:, place := schema.sensors.index(sensor)]
        if sensor not in schema.states:
            return np.stack([condition.met_by_readings(readings), readings])
        states, indices = np.unique(readings, return_inverse=True)
        met = condition.met_by(
            texts(schema.state_features.name(place, each) for each in states), NumberFormat()
        )
        return np.stack([met[indices] & ~np.isnan(readings), unread])
