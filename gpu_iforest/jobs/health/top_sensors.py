"""Which sensors are behind alerts: for chosen rows, and for an input as a whole."""

from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import pyarrow as pa

from gpu_iforest.detectors import Detector
from gpu_iforest.detectors.kinds.temporal import TemporalDetector
from gpu_iforest.jobs.batches import BatchScorer, ScoredBatch
from gpu_iforest.jobs.groups import Runs
from gpu_iforest.review.readings import expected
from gpu_iforest.review.shares import leaders
from gpu_iforest.tables import texts, to_arrow

EVENT_SENSORS = 3  # without --explain
SENSOR, SHARE, VIEW = "top_sensor_{}", "top_share_{}", "top_view_{}"
SAMPLED_ALERTS = 128
EXPLAINED_CELLS = 1 << 25  # Explaining a row scores it again for each column, so wide rows are fewer.
WAITING_CELLS = 1 << 22
GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly between whole numbers.
ORDINARY = 0.99  # of the reference. Just under the threshold isn't ordinary: any nudge can get there.
MOST_DECIMALS = 8
TRIED_READINGS = 33  # across one step of a rounding; the middle one is the reading itself


@dataclass(frozen=True)
class TopSensors:
    """Names up to `count` sensors for a row, by the forest of its group."""

    scorer: BatchScorer
    count: int

    def columns(
        self, rows: np.ndarray, groups: np.ndarray, among: np.ndarray | None = None
    ) -> dict[str, pa.Array]:
        """Result columns for stand-alone `rows`. A cell is null for a share of 0.

        With the mask `among`, the rows are those that it marks, and the others get null cells.
        """
        count = min(self.count, len(self.scorer.schema.sensors))
        places = np.arange(len(rows)) if among is None else np.flatnonzero(among)
        shape = (count, len(rows if among is None else among))
        sensors, shares, runs = np.zeros(shape, np.int32), np.zeros(shape), Runs.of(groups)
        order, views = runs.gathered(np.arange(len(rows))), np.zeros(shape, np.int32)
        for group, span in runs.slices():
            (found, ways), at = self.scorer.shares_and_views(group, rows[order[span]]), places[order[span]]
            sensors[:, at], shares[:, at] = (array.T for array in leaders(found, count))
            views[:, at] = np.take_along_axis(ways.T, sensors[:, at], axis=0)
        names, columns = texts(self.scorer.schema.sensors), {}
        for rank, (sensor, share) in enumerate(zip(sensors, shares.round(4), strict=True), 1):
            columns[SENSOR.format(rank)] = names.take(to_arrow(sensor, share == 0))
            columns[SHARE.format(rank)] = to_arrow(share, share == 0)
            if known := self.scorer.detectors[0].views:
                columns[VIEW.format(rank)] = texts(known).take(to_arrow(views[rank - 1], share == 0))
        return columns


class AlertSample:
    """A few of an input's alerts.

    A key follows from the row's number and the lowest are kept, so batches and workers change no sample.
    Most are pushed out by later ones, so an alert with a short past waits with it to be made stand-alone.
    """

    def __init__(self, scorer: BatchScorer) -> None:
        self._scorer, self._room = scorer, _room(scorer.width)
        self._history = scorer.detectors[0].history
        self._waits = 0 < self._history * scorer.model.features * self._room <= WAITING_CELLS
        self._done = np.empty(0)
        self._waiting: list[tuple[float, int, np.ndarray]] = []  # key, group, and the row below its past

    def add(self, scored: ScoredBatch) -> None:
        rows = np.flatnonzero(scored.alerts)
        keys = scored.batch.rows[rows] * GOLDEN
        keys -= np.floor(keys)
        kept = _lowest(keys, scored.width)
        held = self._waiting if self._waits else self._done
        if len(held) == self._room > 0:
            kept = kept[keys[kept] < held[-1][0]]
        rows, keys, groups = rows[kept], keys[kept], scored.groups[rows[kept]]
        if self._waits:
            self._waiting += zip(keys.tolist(), groups.tolist(), scored.pasts(rows), strict=True)
            self._waiting = sorted(self._waiting, key=itemgetter(0))[: self._room]
        else:
            self._done = merged_samples(self._done, np.column_stack([keys, groups, scored.standalone(rows)]))

    def take(self) -> np.ndarray:
        """(alerts, 2 + width) float64: each one's key, group and stand-alone row, by rising key."""
        if not self._waiting:
            return self._done
        keys, groups, pasts = zip(*self._waiting, strict=True)
        sample = np.column_stack([keys, groups, np.empty((len(keys), self._scorer.width))])
        for group in set(groups):
            own = [pasts[at] for at in np.flatnonzero(sample[:, 1] == group)]
            ends, detector = np.cumsum(list(map(len, own))), self._scorer.detectors[group]
            sample[sample[:, 1] == group, 2:] = detector.standalone(np.concatenate(own), ends - 1, ends[:-1])
        return sample


def merged_samples(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    if not (len(earlier) and len(later)):
        return earlier if len(earlier) else later
    both = np.concatenate([earlier, later])
    return both[_lowest(both[:, 0], both.shape[1] - 2)]


def _room(width: int) -> int:
    return min(SAMPLED_ALERTS, EXPLAINED_CELLS // width**2)


def _lowest(keys: np.ndarray, width: int) -> np.ndarray:
    count = _room(width)
    near = np.flatnonzero(keys <= (np.partition(keys, count)[count] if len(keys) > count else 1))
    return near[np.argsort(keys[near], kind="stable")[:count]]


@dataclass(frozen=True)
class LeadingSensors:
    """Sampled alerts, each with its group and the sensor that has the largest share in its score."""

    scorer: BatchScorer
    groups: np.ndarray
    columns: np.ndarray
    sensors: np.ndarray

    @classmethod
    def of(cls, scorer: BatchScorer, sample: np.ndarray) -> "LeadingSensors":
        """`sample` must have an alert."""
        sample = sample[np.argsort(sample[:, 1], kind="stable")]
        groups, columns = sample[:, 1].astype(np.int16), sample[:, 2:]
        shares = [scorer.shares(group, columns[at]) for group, at in Runs.of(groups).slices()]
        return cls(scorer, groups, columns, np.concatenate(shares).argmax(axis=1))

    @property
    def shares(self) -> np.ndarray:
        """(sensors,): the share of the alerts that each sensor leads."""
        return np.bincount(self.sensors, minlength=len(self.scorer.schema.sensors)) / len(self.sensors)

    def rounding(self, sensor: int) -> float | None:
        """The step that a sensor is rounded to, if that is why it leads its alerts.

        It is why if the reference was finer, and most of those alerts would be ordinary rows for some
        reading that rounds to the same. To a forest that sees time, a step that is larger than the sensor's
        usual surprise makes an ordinary row odd.
        """
        led, readings = self.sensors == sensor, self.columns[:, : len(self.shares)]
        steps = np.array([_last_digit(column) for column in readings[led].T])
        varies = np.fmin.reduce(readings[led]) < np.fmax.reduce(readings[led])
        cleared = 0
        for group in np.unique(self.groups[led]):
            whole = self.scorer.detectors[group]
            detector = whole.alone
            if detector.limits is None:
                continue
            coarser = steps > 2 * detector.limits.resolution[: len(steps)]
            # A sensor that has dropped to a round number shows no step. One that varies does.
            if not (coarser[sensor] and (coarser & varies & (steps == steps[sensor])).any()):
                continue
            rows = self.columns[led & (self.groups == group), : detector.features]
            slack = np.zeros(rows.shape[1])
            slack[: len(steps)] = np.where(coarser & (steps <= steps[sensor]), steps / 2, 0)
            could_be, already = self._ordinary(detector, rows, slack, sensor)
            cleared += int(np.sum(could_be & (~already | _surprises(whole, sensor, steps[sensor]))))
        return float(steps[sensor]) if 2 * cleared > led.sum() else None

    def _ordinary(
        self, detector: Detector, rows: np.ndarray, slack: np.ndarray, sensor: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which rows become ordinary as their readings move within `slack`, and which if `sensor` stays."""
        usual = np.clip(detector.usual[1], rows - slack, rows + slack)
        readings = [rows[:, sensor] + part * slack[sensor] for part in np.linspace(-1, 1, TRIED_READINGS)]
        readings.append(usual[:, sensor])
        if detector.splits_readings and detector.forest.relations is not None:
            predicted = expected(detector.forest, rows)[:, sensor]
            readings.append(np.clip(predicted, readings[0], readings[TRIED_READINGS - 1]))
        tried = np.tile(usual, (len(readings), 1))
        tried[:, sensor] = np.concatenate(readings)
        scores = detector.evaluate(tried, "score", self.scorer.backend).reshape(len(readings), -1)
        ordinary = scores <= min(detector.threshold, np.quantile(detector.calibration.scores, ORDINARY))
        return ordinary.any(axis=0), ordinary[TRIED_READINGS // 2]


def _surprises(detector: Detector, sensor: int, step: float) -> bool:
    """Whether a step is more than the usual error of the detector's forecast for a sensor."""
    if not isinstance(detector, TemporalDetector):
        return False
    return bool(step * detector.forest.scaling.scale[sensor] * detector.forecast.reach[sensor] > 1)


def _last_digit(readings: np.ndarray) -> float:
    """1 for whole numbers, 0.1 for one decimal and so on, also as float32 holds them; else 0."""
    readings = readings[np.abs(readings) < 2.0**53]
    for decimals in range(MOST_DECIMALS + 1):
        rounded = readings.round(decimals)
        if ((rounded == readings) | (rounded.astype(np.float32) == readings)).all():
            return 1 / 10**decimals
    return 0.0
