"""A forest that follows a stream: a few generations of robust trees, the oldest replaced in turn.

The window is cut into blocks: one for each generation, and the one being collected. Everything
happens at fixed row counts and each generation's random numbers follow from its number, so neither
the size of the batches nor a save and a load changes a result.

Rows clearly above the threshold are not learnt, nor are the four on each side, unless those cover half of a
block: then they are the new normal. A threshold set by hand lasts until the next renewal. Each renewal is a
small fit, so short windows cost throughput. A window is at least 96, and times the columns at most
805,306,368.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Annotated, Any, ClassVar

import numpy as np

from gpu_iforest.arrays import dense, empty_rows
from gpu_iforest.backends import Output, on_device
from gpu_iforest.detectors import threshold as thresholds
from gpu_iforest.detectors.detector import AUTO_SAMPLES, Detector, Settings, require_count, share_or_count
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.detectors.kinds.robust import RobustFit
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest
from gpu_iforest.forest.forest import check_size
from gpu_iforest.forest.record import Within

WINDOW = 4500  # short, to follow a level that moves, yet a block holds a day of one-minute readings
LEAST_WINDOW = 96
GENERATIONS = 2  # each costs a call per batch, and a fit per window
WARM_UP = 512  # rows before the first trees are trusted
GROWTH = 8  # until a block is full, the first generation is regrown each time the rows grow this much
MAX_BLOCK_CELLS = 1 << 28
AROUND = 4  # rows on each side of an alert that count as part of it
LASTING = 0.5  # alerts that cover this share of a block are the new normal
MARGIN = 0.5  # of the spread of the reference's top 1% of scores: healthy alerts seldom pass by more


@dataclass(frozen=True, eq=False)
class StreamingDetector(Detector):
    """A score is the mean of the generations' scores. `forest` and `usual` are the newest one's.

    generations  oldest first
    held         (rows, features) float64: the block being collected
    grown        how many generations there have been, not counting those from before the warm-up's end
    settled      whether the newest was grown on a full block or by a fit, and so is worth keeping
    """

    generations: list[Detector] = field(default_factory=list)
    held: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    grown: Annotated[int, Within(0, 1 << 62)] = 0
    settled: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("window" in self.settings.options, "it must have a window")
        alike = [type(each) is Detector and each.features == self.features for each in self.generations]
        self.require(0 < len(alike) <= GENERATIONS and all(alike), "its generations must be of one width")
        count, _ = self.require_array("held", np.float64, None, self.features)
        self.require(count < block_rows(self.settings), "it holds more rows than its window allows")

    @property
    def forests(self) -> list[Forest]:
        return [each.forest for each in self.generations]

    def of_floats(self, rows: Any, output: Output, backend: str, threads: int | None, starts: Any) -> Any:
        parts = [each.of_floats(rows, output, backend, threads, None) for each in self.generations]
        if output == "trees":
            return (import_module("cupy") if on_device(rows) else np).concatenate(parts, axis=1)
        return _mean(parts)


def _mean(parts: Sequence[Any]) -> Any:
    """The same operations for scores and for thresholds, so a row tied in every generation stays tied."""
    return sum(parts[1:], parts[0]) * (1 / len(parts))


def block_rows(settings: Settings) -> int:
    window = settings.options.get("window", WINDOW)
    require_count("window", window, LEAST_WINDOW)
    return int(window) // (GENERATIONS + 1)


def check_limits(settings: Settings, features: int = 1) -> None:
    """Refuse now what would otherwise stop a stream only when its first block is full."""
    block, samples = block_rows(settings), settings.max_samples
    if block * features > MAX_BLOCK_CELLS:
        most = MAX_BLOCK_CELLS // features * (GENERATIONS + 1)
        width = f"with {features:,} columns, " if features > 1 else ""
        raise InputError(f"{width}the limit for window is {most:,} rows: lower it")
    samples = AUTO_SAMPLES if samples == "auto" else share_or_count("max_samples", samples, block)
    check_size(settings.n_estimators, min(max(samples, 1), block))


def warm_up_rows(settings: Settings) -> int:
    return min(WARM_UP, block_rows(settings))


def _complete(settings: Settings) -> Settings:
    """With a seed and a window, so that a saved state goes on as it would have."""
    seed = settings.random_state
    seed = int(np.random.default_rng().integers(1 << 32)) if seed is None else seed
    return replace(settings, random_state=seed, options={"window": WINDOW} | settings.options)


def _generation(rows: Any, settings: Settings, number: int, **how: Any) -> Detector:
    """Generation `number`, counted from 0. Together, any GENERATIONS in a row have `n_estimators` trees."""
    places, count, samples = min(GENERATIONS, settings.n_estimators), rows.shape[0], settings.max_samples
    trees = (settings.n_estimators + number % places) // places
    if samples != "auto":
        samples = int(np.clip(share_or_count("max_samples", samples, count), 1, count))
    robust = replace(settings, method="robust", n_estimators=trees, max_samples=samples, options={})
    how.setdefault("quiet", number > 0)
    return RobustFit(rows, robust, skip=number, **how).run()


def _joined(settings: Settings, generations: list[Detector], grown: int, settled: bool) -> StreamingDetector:
    generations = generations[-min(GENERATIONS, settings.n_estimators) :]
    newest, names = generations[-1], ("threshold", "expected", "flagged", "scores")
    means = {name: _mean([getattr(each.calibration, name) for each in generations]) for name in names}
    return StreamingDetector(
        settings,
        newest.forest,
        replace(newest.calibration, **means),
        newest.usual,
        limits=newest.limits,
        generations=generations,
        held=np.empty((0, newest.features)),
        grown=grown,
        settled=settled,
    )


class StreamingFit(Fit):
    options: ClassVar = {"window": WINDOW}
    detector_type = StreamingDetector
    remark = "It judges each row alone, and under `stream` forgets a row after {window:,} more (--window)."

    def run(self) -> StreamingDetector:
        """Start from a reference: every generation is grown on all of it."""
        settings = _complete(self.settings)
        check_limits(settings, self.rows.shape[1])
        how = {name: getattr(self, name) for name in ("weights", "names", "backend", "threads")}
        numbers = range(min(GENERATIONS, settings.n_estimators))
        generations = [_generation(self.rows, settings, number, **how) for number in numbers]
        detector = _joined(settings, generations, len(generations), settled=True)
        share, few = settings.contamination, self.rows.shape[0] < 1 / thresholds.FALSE_ALARMS
        if share == "auto" and not (few and all(each.calibration.flagged for each in generations)):
            return detector
        scores = dense(detector.evaluate(self.rows, "score", self.backend, self.threads))
        if not isinstance(share, str):
            return replace(detector, calibration=thresholds.at_share(scores, share))
        # Each generation flags its own oddest row, and their mean would flag none.
        threshold = thresholds.alerting_on_oddest(detector.threshold, scores)
        return replace(detector, calibration=replace(detector.calibration, threshold=threshold))

    @classmethod
    def sampled_map(cls, settings: Settings, features: int) -> None:
        check_limits(settings, features)


class Stream:
    """A streaming forest at work. `detector` is None until there are trees, and its `held` is not kept up."""

    def __init__(self, settings: Settings, features: int, names: Sequence[str] | None = None) -> None:
        self.settings, self.features, self.names = _complete(settings), features, names
        self.block = block_rows(settings)
        check_limits(settings, features)
        self.detector: StreamingDetector | None = None
        self._parts: list[np.ndarray] = []
        self._count = 0

    @staticmethod
    def resumed(detector: StreamingDetector, names: Sequence[str] | None = None) -> "Stream":
        stream = Stream(detector.settings, detector.features, names)
        stream.detector, stream._parts, stream._count = detector, [detector.held], len(detector.held)
        return stream

    @property
    def ready(self) -> bool:
        """Whether the warm-up is over."""
        return self.detector is not None and self.detector.grown > 0

    @property
    def empty(self) -> bool:
        return self.detector is None and not self._count

    def learn(self, rows: Any, backend: str = "auto", threads: int | None = None) -> None:
        """Take the next (rows, features), dense or CSR. Rows with no reading are passed over."""
        for _, piece in self._pieces(rows):
            self._take(piece, backend, threads)

    def score_and_learn(
        self, rows: Any, backend: str = "auto", threads: int | None = None, faulty: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's score and alert, by what came before it. In the warm-up they are NaN and False.

        The rows that the mask `faulty` marks are scored and not learnt.
        """
        scores, alerts = np.full(rows.shape[0], np.nan), np.zeros(rows.shape[0], bool)
        for at, piece in self._pieces(rows):
            if self.detector is not None and self.ready:
                scores[at] = self.detector.evaluate(piece, "score", backend, threads)
                alerts[at] = scores[at] > self.detector.threshold
            self._take(piece if faulty is None else piece[~faulty[at]], backend, threads)
        return scores, alerts

    def current(self, backend: str = "auto", threads: int | None = None) -> StreamingDetector:
        """The detector to score with. In the warm-up it is a draft, which leaves no trace on what follows."""
        last = self.detector
        if last is None or (not self.ready and self._count >= GROWTH * last.calibration.rows):
            if not self._count:
                raise InputError("no row to fit to: every one has only missing values")
            draft = _generation(self._held(), self.settings, 0, backend=backend, threads=threads, quiet=True)
            self.detector = last = _joined(self.settings, [draft], 0, settled=False)
        return last

    def state(self) -> StreamingDetector:
        """All that `resumed` needs."""
        return replace(self.detector or self.current(), held=self._held())

    def _held(self) -> np.ndarray:
        return np.concatenate([np.empty((0, self.features)), *self._parts])

    def _due(self) -> int:
        """How many rows are held when the next generation is grown."""
        if self.detector is not None and self.detector.settled:
            return self.block
        due = WARM_UP
        while due <= self._count:
            due *= GROWTH
        return due if due == WARM_UP < self.block or 2 * due < self.block else self.block

    def _pieces(self, rows: Any) -> Iterator[tuple[slice, np.ndarray]]:
        """Float64 copies of runs of rows, none of which passes the next renewal."""
        start = 0
        while start < rows.shape[0]:
            at = slice(start, min(start + self._due() - self._count, rows.shape[0]))
            yield at, np.array(dense(rows[at]), np.float64, order="C")
            start = at.stop

    def _take(self, piece: np.ndarray, backend: str, threads: int | None) -> None:
        if np.isnan(piece[:, 0]).any():
            piece = piece[~empty_rows(piece)]
        if self._count + len(piece) == self._due():
            self._renew(np.concatenate([*self._parts, piece]), backend, threads)
        elif len(piece):
            self._parts.append(piece)
            self._count += len(piece)

    def _renew(self, rows: np.ndarray, backend: str, threads: int | None) -> None:
        last, full = self.detector if self.ready else None, len(rows) == self.block
        training = (
            rows if last is None else rows[~_brief_faults(last.generations[-1], rows, backend, threads)]
        )
        number = 0 if last is None else last.grown
        new = _generation(training, self.settings, number, names=self.names, backend=backend, threads=threads)
        kept = last.generations if last is not None and last.settled else []
        self.detector = _joined(self.settings, [*kept, new], number + 1, settled=full)
        self._parts, self._count = ([], 0) if full else ([rows], len(rows))


def _brief_faults(newest: Detector, rows: np.ndarray, backend: str, threads: int | None) -> np.ndarray:
    """(rows,) bool: the rows of faults too brief to be learnt.

    Alerts by a narrow margin are learnt. They are healthy rows' own tail, and without them every
    generation would set a lower threshold than the last.
    """
    scores, reference = newest.evaluate(rows, "score", backend, threads), newest.calibration.scores
    high, top = np.quantile(reference, [0.99, 1 - thresholds.FALSE_ALARMS])
    edge = newest.threshold if newest.settings.contamination == "auto" else max(newest.threshold, top)
    if _widened(scores > edge).mean() >= LASTING:
        return np.zeros(len(rows), bool)
    return _widened(scores > max(edge, min(edge + MARGIN * (top - high), thresholds.ceiling(newest.forest))))


def _widened(alerts: np.ndarray) -> np.ndarray:
    return np.convolve(alerts, np.ones(2 * AROUND + 1), "same") > 0
