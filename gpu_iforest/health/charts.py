"""Each sensor's control charts, which say whose fault an alert is. The forest says that a row is odd.

A sensor has eight: its distance from its median, and from what the other sensors predict, each in one row
and as a mean of 8 and of 32; its movement from row to row; and its jump from its own last 32 rows.
A chart's limit is 1.3 to 2 times its record in the reference: as far as ten steady years would reach.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpu_iforest.detectors import Detector, Reference
from gpu_iforest.detectors.model import CHARTS
from gpu_iforest.forest import Relations
from gpu_iforest.forest.limits import ROUNDING, Bounds
from gpu_iforest.health.attribution import USUAL_WIDTH, deviations, reference_range, relates
from gpu_iforest.ticks import YEAR

LEVEL, SHORT_LEVEL, LONG_LEVEL, MISS, SHORT_MISS, LONG_MISS, MOVEMENT, JUMP = range(CHARTS)
LEVELS, MISSES = slice(LEVEL, MISS), slice(MISS, MOVEMENT)
SINGLE, MEANS = [LEVEL, MISS, JUMP], [SHORT_LEVEL, LONG_LEVEL, SHORT_MISS, LONG_MISS]
SEVERAL = [*MEANS, MOVEMENT]
SHORT, LONG = 8, 32  # rows
RECORD, MOST = 1.3, 2.0  # times a chart's record
YEARS = 10  # in which chance should pass a chart's limit about once, in any of a machine's sensors
TAIL_ROWS = 2000  # A shorter reference may not have shown that a tail is long.
BREAKS = 4  # gaps in time among a chart's rows, beyond which they show neither movement nor jumps
WILD = 6  # times the distance from the median to the 1st or 99th percentile, where only those are known
FURTHEST = 100  # of a sensor's ranges. Charts end there, or float32 would lose the other sensors beside it.
CHUNK_CELLS = 1 << 17
SLAB = 250_000  # multiplications. For more, BLAS starts threads, which spin while the forests need the cores.


@dataclass(frozen=True)
class Charts:
    """One machine's. Arrays of rows are (features, rows) float32, in the units of `scaled`."""

    detector: Detector
    reference: Reference
    step: int

    @cached_property
    def relations(self) -> Relations | None:
        return self.detector.forest.relations if relates(self.detector) else None

    @cached_property
    def scale(self) -> np.ndarray:
        return self.detector.forest.scaling.scale if self.relations else 1 / self.deviations[0]

    @cached_property
    def deviations(self) -> np.ndarray:
        """(2, features): the standard deviations of a level and of a miss, in the sensors' units."""
        return deviations(self.detector)

    @cached_property
    def median(self) -> np.ndarray:
        return np.nan_to_num(self.detector.usual[1])

    @cached_property
    def movement(self) -> np.ndarray:
        """The middle of that chart in the reference."""
        return np.zeros(len(self.median)) if self.reference.movement is None else self.reference.movement

    @cached_property
    def furthest(self) -> np.ndarray:
        return FURTHEST * np.fmax(np.ptp(reference_range(self.detector), axis=0) * self.scale, 1, dtype="f")

    def scaled(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each reading's distance from its median, and the same with gaps filled as the forest fills them."""
        scaled = np.subtract(rows.T, self.median[:, None], dtype=np.float64)
        scaled *= self.scale[:, None]
        scaled = np.clip(scaled.astype(np.float32), -self.furthest[:, None], self.furthest[:, None])
        if not (missing := np.isnan(scaled)).any():
            return scaled, scaled
        filled = np.where(missing, np.float32(0), scaled)
        if self.relations and len(at := np.flatnonzero(missing.any(axis=0) & ~missing.all(axis=0))):
            offset = self._offset.astype(np.float32)
            low, high = ((reference_range(self.detector) - self.median) * self.scale).astype(np.float32)
            known = np.clip(scaled[:, at].T, low, high)  # A fault must not spread to the gaps.
            filled[:, at] += np.where(missing[:, at], (self.relations.filled(known + offset) - offset).T, 0)
        return scaled, filled

    def of(self, rows: np.ndarray, fresh: np.ndarray) -> np.ndarray:
        """(CHARTS, features, rows) for consecutive rows, whose past starts anew where they are `fresh`."""
        found = drawn(*self.scaled(rows), fresh)
        self.misses(found[LEVELS], found[MISSES])
        found[MOVEMENT] -= self.movement[:, None]
        return found

    @cached_property
    def _offset(self) -> np.ndarray:
        """From these units to the forest's."""
        return (self.median - self.detector.forest.scaling.center) * self.scale

    @cached_property
    def _regressions(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """By block: its features, the weights that give their misses, and those at the medians."""
        if (relations := self.relations) is None:
            return []
        found = []
        for block, members in enumerate(relations.members):
            precision, own = relations.precision[block][members >= 0][:, members >= 0], members[members >= 0]
            centred = precision @ self._offset[own] - relations.target[block, members >= 0]
            weights = (np.c_[precision, centred] / precision.diagonal()[:, None]).astype(np.float32)
            found.append((own, weights[:, :-1].copy(), weights[:, -1:]))
        return found

    def misses(self, levels: np.ndarray, out: np.ndarray) -> np.ndarray:
        """How far each of (..., features, rows) levels lies from what the other sensors predict."""
        out[...] = 0
        for own, weights, at_medians in self._regressions:
            for start in range(0, levels.shape[-1], step := SLAB // weights.size + 1):
                part = ..., own if self._regressions[1:] else slice(None), slice(start, start + step)
                np.add(product := weights @ levels[part], at_medians, out=product)
                out[part] = product
        return out

    @cached_property
    def records(self) -> np.ndarray:
        """(3, CHARTS, features), as in `Reference`. Where that has none, they follow from the ranges."""
        if self.reference.records is not None:
            return self.reference.records
        level, miss = self.deviations * self.scale
        ends = np.abs(np.nan_to_num(reference_range(self.detector) - self.median)) * self.scale
        ends = np.maximum(ends, self._least[LEVEL] if self.detector.limits else 2 * USUAL_WIDTH * level)
        widest_miss = np.maximum(miss * np.maximum(ends.max(0) / level, USUAL_WIDTH), self._least[LEVEL])
        found = np.full((3, CHARTS, len(level)), np.inf, np.float32)
        found[:2, LEVELS], found[2, LEVELS] = ends[:, None], level
        found[:2, MISSES], found[2, MISSES] = RECORD * widest_miss, miss
        found[:2, JUMP], found[2, JUMP] = ends.max(0), level
        return found

    @cached_property
    def _least(self) -> np.ndarray:
        """(CHARTS, features): no record is smaller, as two of a sensor's last digit are no evidence."""
        digit = self.detector.limits.resolution if self.detector.limits else 0
        least = np.maximum(2 * digit, ROUNDING * np.abs(self.median)) * self.scale
        least = np.tile(np.clip(least, 1e-20, self.furthest), (CHARTS, 1))
        least[MOVEMENT] = np.sqrt(least[MOVEMENT] / 4)
        return least

    @cached_property
    def _chance(self) -> np.ndarray:
        """(CHARTS, features): how far each chart would go in YEARS, were it Gaussian."""
        trials = max(YEARS * YEAR / self.step, 100) * len(self.scale)
        return self.records[2] * float(2 * np.log(trials)) ** 0.5

    @cached_property
    def limits(self) -> np.ndarray:
        """(2, CHARTS, features): how far each chart may go below 0, and above it."""
        return np.clip(self._chance, RECORD * self.records[:2], MOST * self.records[:2])

    @cached_property
    def lone_limits(self) -> np.ndarray:
        """The same for a row that is alone in passing them, as chance ones are.

        They reach halfway to a gross reading, and twice the record of a miss or of what may be a long tail.
        """
        records, (low, high, _), limits = self.records[:2], self.gross[0], self.detector.limits
        tail = np.fmin(records / self._chance, 1)
        tail[:, MISS if limits and limits.rows >= TAIL_ROWS else slice(None)] = 1
        times = np.abs([low, high] - self.median) * self.scale / records[:, LEVEL] / 2
        return np.fmax(self.limits, np.fmax(times[:, None], MOST * tail) * records, dtype="f")

    @cached_property
    def gross(self) -> tuple[Bounds, Bounds]:
        """Outside the first a reading is far out, and outside the second a whole range out."""
        if limits := self.detector.limits:
            return limits.gross, limits.whole_range
        low, middle, high = self.detector.usual
        sides = np.stack([middle - low, high - middle])  # A skewed sensor goes much further on its long side.
        below, above = WILD * sides.max(axis=0) * np.clip(np.nan_to_num(sides / sides[::-1]), 1, 100)
        varies = np.where(low < high, 1, np.nan)
        guess = Bounds((low - below) * varies, (high + above) * varies, np.empty((0, 2, len(low))))
        return guess, guess

    def learnt(
        self, *series: tuple[np.ndarray, np.ndarray | None], consecutive: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """A reference's `records` and `movement`, from some of its rows and where their past starts afresh.

        Only the first of the `series` shows movement, and only if it is `consecutive`.
        """
        measured = [self._measured(*each) for each in series]
        low, high, mean, spread = measured[0]
        for other in measured[1:]:
            still = np.arange(CHARTS) != MOVEMENT
            low[still], high[still] = np.fmin(low, other[0])[still], np.fmax(high, other[1])[still]
        if not consecutive:  # Nor would means of far-flung rows reach as far as those of neighbours.
            for ends, none in ((low, -np.inf), (high, np.inf)):
                ends[LEVELS], ends[MISSES], ends[MOVEMENT] = ends[LEVEL], ends[MISS], none
        middle = np.nan_to_num(mean[MOVEMENT])
        low[MOVEMENT], high[MOVEMENT] = low[MOVEMENT] - middle, high[MOVEMENT] - middle
        spread[MOVEMENT] = np.sqrt(np.maximum(spread[MOVEMENT] ** 2 - middle**2, 0))
        records = np.maximum([-low, high], self._least)
        if limits := self.detector.limits:  # Its extremes are those of every row, sampled or not.
            beyond = np.fmax(np.abs(limits.extremes - self.median) * self.scale - records[:, LEVEL], 0)
            records[:, SINGLE] += beyond[:, None]
        if measured[1:]:  # Means went further in the rows that weren't sampled.
            records[:, MEANS] *= RECORD
        records[:, JUMP] = records[:, JUMP].max(axis=0)
        found = np.concatenate([records, spread[None]])
        return np.where(np.isnan(found), np.inf, found).astype(np.float32), middle.astype(np.float32)

    def _measured(self, rows: np.ndarray, starts: np.ndarray | None) -> np.ndarray:
        """(4, CHARTS, features): each chart's lowest, highest, mean and root mean square."""
        fresh, step = np.zeros(len(rows), bool), max(CHUNK_CELLS // rows.shape[1], 8 * LONG)
        fresh[[] if starts is None else starts] = True
        low, high = np.full((2, CHARTS, rows.shape[1]), np.nan)
        moments = np.zeros((3, *low.shape))
        trusted = self.detector.limits.trusted if self.detector.limits else np.array([-np.inf, np.inf])
        for start in range(0, len(rows), step):
            part = rows[span := slice(max(start - LONG - 1, 0), start + step)]
            part = np.where((part >= trusted[0]) & (part <= trusted[1]) & np.isfinite(part), part, np.nan)
            found = self.of(part, fresh[span])
            found[:, np.isnan(part.T)] = np.nan
            if self.detector.limits and len(rows) > 4 * LONG:  # These show no jump; the extremes stand in.
                found[LEVEL, :, :LONG] = np.nan
            found = found[..., (LONG + 1) * bool(start) :]
            low, high = np.fmin(low, np.fmin.reduce(found, -1)), np.fmax(high, np.fmax.reduce(found, -1))
            some = found[..., ::SHORT].astype(np.float64)
            moments += (~np.isnan(some)).sum(-1), np.nansum(some, -1), np.nansum(some * some, -1)
        mean, square = moments[1:] / np.where(moments[0], moments[0], np.nan)
        return np.stack([low, high, mean, np.sqrt(square)])


def drawn(scaled: np.ndarray, filled: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """(CHARTS, features, rows) for consecutive rows, but for the MISSES. NaN where too few rows were read.

    Sums go in one order, so a row's charts don't depend on where the rows begin, once LONG lie before it.
    """
    found = np.empty((CHARTS, *scaled.shape), np.float32)
    read = np.ones(len(fresh), "f") if scaled is filled else (~np.isnan(scaled).all(axis=0)).astype("f")
    short, few = (summed(each, 1, SHORT) for each in (filled, read))
    long, many = (summed(each, SHORT, LONG) for each in (short, few))
    found[LEVEL] = filled
    np.divide(short, np.where(few > SHORT / 2, few, np.nan), out=found[SHORT_LEVEL])
    np.divide(long, np.where(many > LONG / 2, many, np.nan), out=found[LONG_LEVEL])
    # Both look back from the row before, so that a spike is a jump and not yet movement.
    found[MOVEMENT:, :, : LONG + 1] = np.nan
    steps = summed(np.abs(np.diff(scaled)), 1, LONG)[:, LONG - 1 : -1]
    np.sqrt(steps / LONG, out=found[MOVEMENT, :, LONG + 1 :])
    np.subtract(filled[:, 1:], found[LONG_LEVEL, :, :-1], out=found[JUMP, :, 1:])
    # A sensor with gaps must jump from its own readings too, and not just from what filled them.
    if scaled is not filled and len(at := np.flatnonzero((np.isnan(scaled) & (read > 0)).any(axis=1))):
        own, jumps = ~np.isnan(scaled[at]), found[JUMP, at]
        total, count = (summed(each, 1, LONG) for each in (np.where(own, scaled[at], 0), own.astype("f")))
        own_jumps = filled[at] - earlier(total / np.where(count, count, np.nan), 1, np.nan)
        found[JUMP, at] = np.where(np.isnan(jumps) | (np.abs(jumps) < np.abs(own_jumps)), jumps, own_jumps)
    found[MOVEMENT:, :, summed(fresh.astype(np.int8), 1, LONG) > BREAKS] = np.nan
    return found


def earlier(values: np.ndarray, lag: int, otherwise: float) -> np.ndarray:
    """What `values` were `lag` rows before."""
    shifted = np.empty_like(values)
    shifted[..., lag:], shifted[..., :lag] = values[..., :-lag], otherwise
    return shifted


def summed(values: np.ndarray, rows: int, to: int) -> np.ndarray:
    """From sums over the last `rows` rows to those over the last `to`. For masks, a sum is "any"."""
    while rows < to:
        values, halves = np.empty_like(values), values
        np.add(halves[..., rows:], halves[..., :-rows], out=values[..., rows:])
        values[..., :rows], rows = halves[..., :rows], 2 * rows
    return values
